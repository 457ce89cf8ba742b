"""Every loss and softmax on the hard rows of `verify`, at each width where a kernel changes method."""

import pytest

from socrates_fast.verification import LOSSES, Engine, check_loss, check_softmax, hard_case
from socrates_fast.verification.cases import WIDTHS
from socrates_kernels.interface import DTYPES

REDUCTIONS = ("mean", "sum", "none")
WIDE = (32001, 250_001)


def misses(findings):
    findings = list(findings)
    assert findings
    return [finding for finding in findings if not finding.passed]


def rows_at(width):
    return 27 if width <= 129 else 9


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("width", WIDTHS)
def test_losses(backend, device, width, dtype):
    engine, names = Engine(backend, device), list(LOSSES)
    turn = WIDTHS.index(width) + 2 * DTYPES.index(dtype)
    # The losses share the scan and the sweep, so where a run is slow they take turns.
    if engine.interpreted or width in WIDE:
        names = [names[turn % len(names)]]
    case = hard_case(rows_at(width), width, dtype, seed=turn)
    for n, name in enumerate(names, turn):
        options = {"reduction": REDUCTIONS[(n + turn // 6) % 3], "weighted": n % 2 == 0}
        assert not misses(check_loss(case, [engine], name, **options))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_with_each_reduction(backend, device, name, reduction):
    findings = check_loss(
        hard_case(45, 11), [Engine(backend, device)], name, reduction=reduction, weighted=True
    )
    assert not misses(findings)


@pytest.mark.parametrize(("rows", "width"), [(128, 11), (129, 11), (128, 101), (131, 101), (3001, 11)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_rows_shared_among_programs_and_threads(backend, device, rows, width, reduction):
    engines = [Engine(backend, device)]
    assert not misses(check_loss(hard_case(rows, width), engines, "socrates authors", reduction=reduction))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("socrates", {"gamma": 0.0, "momentum": 1.0}),
        ("socrates", {"gamma": 0.25, "momentum": 0.999}),
        ("socrates authors", {"gamma": 1.0, "momentum": 0.5}),
        ("socrates authors", {"gamma": 3.0, "momentum": 1e-6}),
        ("sat", {"momentum": 0.1, "ignore_index": 3}),
        ("gamblers", {"reward": 1.0}),
        ("gamblers", {"reward": 1000.0, "ignore_index": 2**40}),
        ("focal", {"gamma": 0.5, "ignore_index": 0}),
    ],
    ids=str,
)
def test_options(backend, device, name, options):
    assert not misses(
        check_loss(hard_case(45, 11), [Engine(backend, device)], name, reduction="none", **options)
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("width", WIDTHS)
def test_softmax(backend, device, width, dtype):
    engine, turn = Engine(backend, device), WIDTHS.index(width) + DTYPES.index(dtype)
    if engine.interpreted and width in WIDE and turn % 3:
        pytest.skip("one dtype at this width is enough for the interpreter")
    temperature = (1.0, 0.7, 1.0, 8.0)[turn % 4]
    assert not misses(
        check_softmax(hard_case(rows_at(width), width, dtype, seed=turn), [engine], temperature)
    )
