"""Scan, merge and rule on a row's shards, in one process, against the float64 oracle on the whole row."""

import pytest
import torch

from socrates_fast.backends import kernels, oracle_shards
from socrates_fast.loss_table import LOSSES
from socrates_fast.verification.cases import KINDS, hard_case
from socrates_kernels.interface import (
    FIELDS,
    LAST_ROW,
    NONE,
    Batch,
    LossSpec,
    ScoreSpec,
    Shard,
    Tally,
    fresh_like,
)

ORACLE = kernels("reference")
ROWS = 2 * len(KINDS) + 1
# (columns, ranks): idk alone and an empty shard; one column each; narrow and uneven; several blocks.
SPLITS = [(5, 4), (3, 3), (50, 3), (4501, 2)]


@pytest.fixture
def steps(backend):
    return kernels(backend)


def cut(logits, ranks, idk):
    columns = logits.shape[1]
    width = -(-columns // ranks)
    shards = [Shard(rank * width, width, columns, idk) for rank in range(ranks)]
    return [(shard, logits[:, shard.first : shard.first + width]) for shard in shards]


def merged(steps, parts, labels, temperature=1.0, mean_gap=False):
    scans = [
        (steps if shard.size else oracle_shards).scan_shard(z, labels, shard, temperature, mean_gap)
        for shard, z in parts
    ]
    return steps.merge_scans(torch.stack(scans), parts[0][0], temperature)


def loss_and_gradient(steps, logits, ranks, batch, spec, tally=None):
    parts = cut(logits, ranks, spec.idk)
    scans = merged(steps, parts, batch.labels, mean_gap=spec.smoothing > 0)
    gradients = []
    for shard, z in parts:
        losses, saved, pending = steps.loss_rule(scans, batch, spec, None if shard.first else tally, shard)
        gradients.append(fresh_like(z))
        if shard.size:
            steps.loss_backward(
                z, saved, losses.new_ones(()), spec._replace(idk=shard.has_idk), gradients[-1]
            )
    return losses.cpu(), pending.moved.cpu(), torch.cat(gradients, 1).cpu()


def whole(logits, batch, spec, tally=None):
    z = logits.cpu().double()
    batch = batch._replace(**{name: x.cpu() for name, x in batch._asdict().items() if torch.is_tensor(x)})
    losses, saved, pending = ORACLE.loss_rows(z, batch, spec, tally)
    gradient = torch.empty_like(z)
    ORACLE.loss_backward(z, saved, z.new_ones(()), spec, gradient)
    return losses, pending.moved, gradient


def assert_each_kind_close(found, expected, tolerance=1e-5):
    assert torch.equal(found.isfinite(), expected.isfinite())
    error = (found - expected).nan_to_num(0, 0, 0)
    for number, kind in enumerate(KINDS):
        rows = slice(number, None, len(KINDS))
        assert error[rows].norm() <= tolerance * expected[rows].nan_to_num(0, 0, 0).norm() + 1e-36, kind


def assert_same_tally(found, expected):
    found = found.to("cpu")
    assert torch.equal(found.counts, expected.counts)
    torch.testing.assert_close(found.totals, expected.totals, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("number", "rule"), list(enumerate(LOSSES)))
def test_a_loss_equals_that_of_whole_rows(steps, backend, device, number, rule):
    idk = LOSSES[rule].idk
    momentum = 0.9 if LOSSES[rule].has_targets else 1.0
    for turn, (columns, ranks) in enumerate(SPLITS):
        if (backend, device) == ("triton", "cpu") and turn != (0, 3, 1, 2, 1, 0)[number % 6]:
            continue  # In the interpreter the splits take turns.
        case = hard_case(ROWS, columns, seed=number)
        labels = case.labels_for(idk)
        labels[-1] = -100
        case.logits[-1] = torch.nan
        spec = LossSpec(rule, idk, NONE, -100, 2.0, momentum, 2.2, smoothing=0.1 * ((number + turn) % 2))
        inputs = (
            labels,
            0.5 + torch.rand(columns - idk),
            torch.rand(ROWS) if momentum < 1 else torch.ones(ROWS),
        )
        batch = Batch(*(x.to(device) for x in inputs))
        tally, expected_tally = (Tally.zeros(torch.device(x), 7, 5, True) for x in (device, "cpu"))
        losses, moved, gradient = loss_and_gradient(steps, case.logits.to(device), ranks, batch, spec, tally)
        expected = whole(case.logits, batch, spec, expected_tally)
        assert_each_kind_close(losses, expected[0])
        assert_each_kind_close(moved, expected[1])
        finite = expected[0].isfinite()
        assert not gradient[~finite].isfinite().all(1).any()
        assert_each_kind_close(*(x.masked_fill(~finite[:, None], 0) for x in (gradient, expected[2])))
        assert_same_tally(tally, expected_tally)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 8e-3)])
def test_planes(steps, device, dtype, tolerance):
    case = hard_case(18, 7, dtype)
    batch = Batch(case.labels_for(True).to(device))
    spec = LossSpec("socrates authors", True, NONE, -100, 2.0, 0.5)
    losses, _, gradient = loss_and_gradient(steps, case.as_planes(device), 3, batch, spec)
    expected = whole(case.logits, batch, spec)
    assert_each_kind_close(losses, expected[0])
    assert_each_kind_close(gradient.transpose(1, 2).flatten(0, 1), expected[2], tolerance)


@pytest.mark.parametrize(("columns", "ranks"), SPLITS)
@pytest.mark.parametrize("idk", [False, True])
def test_scores_equal_those_of_whole_rows(steps, device, columns, ranks, idk):
    case = hard_case(ROWS, columns)
    labels = case.labels_for(idk)
    spec = ScoreSpec(idk, 1.7)
    keep = FIELDS.keys() - {"pnorm_key"}
    tally, expected_tally = (Tally.zeros(torch.device(x), 7, 5, True) for x in (device, "cpu"))
    parts = cut(case.logits.to(device), ranks, idk)
    scans = merged(steps, parts, labels.to(device), spec.temperature)
    fields = steps.score_rule(scans, labels.to(device), spec, tally, keep, parts[0][0])
    for name, expected in ORACLE.score_rows(case.logits, labels, spec, expected_tally, keep).items():
        torch.testing.assert_close(fields[name].cpu(), expected, rtol=1e-5, atol=1e-5, msg=name)
    assert_same_tally(tally, expected_tally)


@pytest.mark.parametrize(
    ("column", "value"), [(0, torch.nan), (3, torch.inf), (4, torch.nan), (slice(4), -torch.inf)]
)
def test_a_row_with_no_softmax_is_marked(steps, device, column, value):
    logits = torch.randn(3, 5, device=device)
    logits[1, column] = value
    labels = torch.tensor([2, 2, 2], device=device)
    parts = cut(logits, 4, True)
    tally = Tally.zeros(torch.device(device), 7, 5, True)
    steps.score_rule(merged(steps, parts, labels), labels, ScoreSpec(True), tally, (), parts[0][0])
    assert tally.faults.tolist() == [LAST_ROW - 1, 0]
