"""The scan on the hard rows of `verify`, at each width where a kernel changes method."""

import pytest

from socrates_fast.verification import Engine, check_loss_meter, check_metrics, hard_case
from socrates_fast.verification.cases import WIDTHS
from socrates_kernels.interface import DTYPES


def assert_passed(findings):
    findings = list(findings)
    assert {"figures", "counts"} <= {finding.quantity for finding in findings}
    assert not [finding for finding in findings if not finding.passed]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", WIDTHS)
def test_scores_report_and_meter(backend, device, width, dtype):
    engine, turn = Engine(backend, device), WIDTHS.index(width) + DTYPES.index(dtype)
    if engine.interpreted and turn % 3:
        pytest.skip("one dtype at each width is enough for the interpreter")
    case = hard_case(27 if width <= 129 else 9, width, dtype, seed=turn)
    assert_passed(
        check_metrics(case, [engine], idk=turn % 2 == 0, temperature=(1.0, 0.6, 1.0, 1.0, 7.0)[turn % 5])
    )


@pytest.mark.parametrize("idk", [True, False])
@pytest.mark.parametrize(("rows", "width"), [(27, 2), (3001, 11), (131, 101)])
def test_rows_shared_among_programs_and_threads(backend, device, rows, width, idk):
    assert_passed(check_metrics(hard_case(rows, width), [Engine(backend, device)], idk=idk))


@pytest.mark.parametrize(
    ("rows", "width"), [(27, 2), (128, 11), (3001, 11), (131, 101), (9, 1001), (9, 9001)]
)
def test_a_meter_filled_by_a_loss(backend, device, rows, width):
    assert_passed(check_loss_meter(hard_case(rows, width), [Engine(backend, device)]))
