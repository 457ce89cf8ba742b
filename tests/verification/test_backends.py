"""Every backend against the float64 oracle, on the hard rows of `verify`."""

from typing import NamedTuple

import pytest
import torch

from socrates_fast.loss_table import LOSSES
from socrates_fast.verification import Case, Engine, hard_case
from socrates_fast.verification.cases import KINDS, WIDTHS
from socrates_fast.verification.heads import check_head
from socrates_fast.verification.losses import check_loss, check_softmax
from socrates_fast.verification.metrics import (
    check_loss_meter,
    check_metrics,
    check_planar_metrics,
    check_requested_scores,
)
from socrates_kernels.interface import DTYPES

REDUCTIONS = ("mean", "sum", "none")
# The interpreter takes about 10 ms for each block of a row, so it gets one program's rows at these widths.
INTERPRETED_KINDS = {4099: KINDS[1:7:2], 32001: ("rising",), 250_001: ("masked",)}


class Sweep(NamedTuple):
    case: Case
    engines: list[Engine]
    turn: int  # picks the options, so that each meets several widths and dtypes


@pytest.fixture
def engines(backend, device):
    return [Engine(backend, device)]


@pytest.fixture(
    params=[(width, dtype) for width in WIDTHS for dtype in DTYPES], ids=lambda pair: "{}-{}".format(*pair)
)
def sweep(request, engines):
    width, dtype = request.param
    (engine,) = engines
    turn = WIDTHS.index(width) + 2 * DTYPES.index(dtype)
    rows = 27 if width <= 129 else 10
    kinds = KINDS
    if engine.backend != "triton" and width > 5000:
        pytest.skip("the test of `socrates-fast verify` runs these widths")
    if engine.interpreted:
        if dtype != DTYPES[WIDTHS.index(width) % 3]:
            pytest.skip("in the interpreter the dtypes take turns")
        if width in INTERPRETED_KINDS:
            rows = len(kinds := INTERPRETED_KINDS[width])
    return Sweep(hard_case(rows, width, dtype, turn, kinds), engines, turn)


def misses(findings):
    findings = list(findings)
    assert findings
    return [finding for finding in findings if not finding.passed]


def test_losses(sweep):
    names = list(LOSSES)
    # The losses share the scan and the sweep, so on wide rows they take turns.
    if sweep.engines[0].interpreted or sweep.case.logits.shape[1] > 5000:
        names = [names[sweep.turn % len(names)]]
    for n, name in enumerate(names, sweep.turn):
        options = {"reduction": REDUCTIONS[(n + sweep.turn // 6) % 3], "weighted": n % 2 == 0}
        assert not misses(check_loss(sweep.case, sweep.engines, name, **options))


def test_softmax(sweep):
    if sweep.engines[0].interpreted and sweep.case.logits.shape[1] > 100_000:
        pytest.skip("more blocks of the same kernel")
    assert not misses(check_softmax(sweep.case, sweep.engines, (1.0, 0.7, 1.0, 8.0)[sweep.turn % 4]))


def test_metrics(sweep):
    if sweep.engines[0].interpreted and sweep.case.logits.shape[1] > 100_000:
        pytest.skip("more blocks of the same kernel")
    settings = {"idk": sweep.turn % 2 == 0, "temperature": (1.0, 0.6, 1.0, 1.0, 7.0)[sweep.turn % 5]}
    findings = list(check_metrics(sweep.case, sweep.engines, **settings))
    assert {"prediction", "scores", "keys", "figures", "counts"} == {each.quantity for each in findings}
    assert not misses(findings)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_with_each_reduction(engines, name, reduction):
    assert not misses(check_loss(hard_case(45, 11), engines, name, reduction=reduction, weighted=True))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("socrates", {"gamma": 0.0, "momentum": 1.0}),
        ("socrates", {"gamma": 0.25, "momentum": 0.999}),
        ("socrates authors", {"gamma": 1.0, "momentum": 0.5}),
        ("socrates authors", {"gamma": 3.0, "momentum": 1e-6}),
        ("sat", {"momentum": 0.1, "ignore_index": 3}),
        ("gamblers", {"reward": 1.0}),
        ("gamblers", {"reward": 0.5}),
        ("gamblers", {"reward": 1000.0, "ignore_index": 2**40}),
        ("focal", {"gamma": 0.5, "ignore_index": 0}),
    ],
    ids=str,
)
def test_options(engines, name, options):
    assert not misses(check_loss(hard_case(45, 11), engines, name, reduction="none", **options))


@pytest.mark.parametrize(
    ("rows", "width", "reduction"),
    [(128, 11, "mean"), (129, 11, "none"), (1201, 11, "mean"), (128, 101, "none"), (131, 101, "mean")],
)
def test_a_loss_shared_among_programs_and_threads(engines, rows, width, reduction):
    case = hard_case(rows, width, torch.float32 if width == 11 else torch.bfloat16)
    assert not misses(check_loss(case, engines, "socrates authors", reduction=reduction))


@pytest.mark.parametrize(("rows", "width", "idk"), [(27, 2, True), (27, 2, False), (1201, 11, True)])
def test_metrics_of_one_real_class_and_of_many_rows(engines, rows, width, idk):
    assert not misses(check_metrics(hard_case(rows, width), engines, idk=idk))


@pytest.mark.parametrize(("rows", "width"), [(27, 2), (128, 11), (1201, 11), (131, 101), (10, 259)])
def test_a_meter_filled_by_a_loss(engines, rows, width):
    assert not misses(check_loss_meter(hard_case(rows, width), engines))


@pytest.mark.parametrize("reward", [1.0, 1.001])
def test_gamblers_at_a_reward_near_1(engines, reward):
    logits = torch.tensor([[0, -20, d] for d in torch.linspace(-4, 4, 9).tolist()])
    for row in logits[:: 4 if engines[0].interpreted else 1]:
        case = Case(row[None], torch.tensor([0]), ("own",))
        assert not misses(check_loss(case, engines, "gamblers", reward=reward, reduction="none"))


# Between them, each loss meets each option, and each option narrow and wide rows, every dtype and reduction.
SHAPED = [
    {"planar": True, "per_sample": True},
    {"planar": True, "label_smoothing": 0.2, "overwrite": True},
    {"label_smoothing": 0.1},
    {"mixed": True, "weighted": True},
    {"mixed": True, "planar": True},
]


@pytest.mark.parametrize("options", SHAPED, ids=lambda options: "-".join(options))
@pytest.mark.parametrize("name", LOSSES)
def test_planes_smoothing_and_mixing(engines, name, options):
    turn = list(LOSSES).index(name) + SHAPED.index(options)
    if engines[0].interpreted and turn % 3 != 1 and (name, options) != ("socrates authors", SHAPED[3]):
        pytest.skip("in the interpreter the losses take turns")
    width = (3, 4, 11, 37, 151, 2)[(turn + SHAPED.index(options)) % 6]
    case = hard_case(27 if engines[0].interpreted else 603, width, (*DTYPES, torch.float32)[turn % 4], turn)
    assert not misses(check_loss(case, engines, name, reduction=REDUCTIONS[turn % 5 % 3], **options))


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"mixed": True}], ids=str)
def test_soft_labels_over_several_blocks(engines, options):
    assert not misses(
        check_loss(hard_case(9, 2101), engines, "socrates authors", reduction="none", **options)
    )


@pytest.mark.parametrize(("width", "dtype"), [(5, torch.float32), (151, torch.bfloat16)], ids=str)
def test_planar_metrics_pnorm_and_the_head(engines, width, dtype):
    case = hard_case(27, width, dtype)
    assert not misses(check_planar_metrics(case, engines))
    assert not misses(check_requested_scores(case, engines, idk=width == 5))
    assert not misses(check_head(case, engines, "socrates"))
