"""Small inputs whose results are known, chosen where fused losses tend to go wrong."""

import math

import pytest
import torch
from pytest import approx  # noqa: PT013
from torch.testing import assert_close

import socrates_fast as sf

A_LOSS = 0.173287
A_GRADIENT = [-0.5, 0.3, 0.2]
INF = math.inf


@pytest.mark.parametrize("variant", ["paper", "authors"])
def test_the_papers_examples(backend, tensor, variant):
    logits = tensor([[0.9, 0.02, 0.08], [0.5, 0.3, 0.2], [0.5, 0.2, 0.3]]).log()
    t = tensor([0.9, 0.5, 0.5])
    options = {"momentum": 1, "variant": variant, "reduction": "none", "backend": backend}
    loss = sf.socrates_loss(logits, tensor([0, 0, 0]), t, **options)
    assert loss.tolist() == approx([0.00094824, 0.10676137, 0.08664340], rel=1e-5)
    assert torch.equal(t, tensor([0.9, 0.5, 0.5]))


def test_cross_entropy_at_gamma_0(backend, tensor, row_a):
    loss = sf.socrates_loss(row_a, tensor([0]), None, gamma=0, backend=backend)
    loss.backward()
    assert loss.item() == approx(0.693147, abs=1e-6)
    assert row_a.grad[0].tolist() == approx(A_GRADIENT, abs=1e-6)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(backend, tensor, row_a, mode):
    with mode():
        logits = row_a.clone()
        labels = tensor([0])
        losses = [
            sf.socrates_loss(logits, labels, None, backend=backend),
            sf.socrates_loss(logits, labels, tensor([1.0]), momentum=1, backend=backend),
            sf.SocratesLoss(1, backend=backend)(logits, labels),
            sf.FocalLoss(backend=backend)(row_a, labels),
        ]
    assert [loss.item() for loss in losses] == approx([A_LOSS] * 4, abs=1e-6)
    assert not any(loss.requires_grad for loss in losses)


def test_a_row_spread_among_masked_columns(backend, device, tensor, row_a):
    logits = torch.full((1, 100_001), -INF, device=device)
    columns = [70_000, 1, 100_000]
    logits[0, columns] = row_a.detach()[0]
    labels = tensor(columns[:1])
    loss = sf.socrates_loss(logits.requires_grad_(), labels, tensor([1.0]), momentum=1, backend=backend)
    loss.backward()
    sf.reference.focal_loss(row_a, tensor([0])).backward()
    assert loss.item() == approx(A_LOSS, abs=1e-6)
    assert_close(logits.grad[0, columns], row_a.grad[0])
    assert logits.grad.count_nonzero() == 3


@pytest.mark.parametrize("variant", ["paper", "authors"])
def test_a_masked_idk_column_with_no_weight_on_it(backend, tensor, variant):
    logits = tensor([[0.0, 0.0, -INF]], requires_grad=True)
    loss = sf.socrates_loss(logits, tensor([0]), tensor([1.0]), momentum=1, variant=variant, backend=backend)
    loss.backward()
    assert loss.item() == approx(A_LOSS, abs=1e-6)
    assert logits.grad.isfinite().all()
    assert logits.grad[0, 2] == 0


def test_other_zero_weights_on_ln_0(backend, tensor):
    def run(function, row, *state, **options):
        logits = tensor([row], requires_grad=True)
        loss = function(logits, tensor([0]), *state, backend=backend, **options)
        return [loss.item(), *torch.autograd.grad(loss, logits)[0][0].tolist()]

    ln2 = math.log(2)
    assert run(sf.sat_loss, [0, 0, -INF], tensor([1.0]), momentum=1) == approx([ln2, -0.5, 0.5, 0])
    assert run(sf.sat_loss, [-INF, 0, 0], tensor([0.0]), momentum=1) == approx([ln2, 0, 0.5, -0.5])
    assert run(sf.gamblers_loss, [0, 0, -INF]) == approx([ln2, -0.5, 0.5, 0])
    assert run(sf.gamblers_loss, [-INF, 0, 0], reward=2) == approx([2 * ln2, 0, 0.5, -0.5])
    assert run(sf.focal_loss, [-INF, 0], weight=tensor([0.0, 1.0]), reduction="sum") == [0, 0, 0]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_label_ignored(any_loss, tensor, reduction):
    logits = tensor([[1.0, 2.0, 3.0], [math.nan, INF, -INF]], requires_grad=True)
    loss = any_loss(logits, tensor([-100, -100]), reduction=reduction)
    loss.sum().backward()
    assert not loss.any()
    assert not logits.grad.any()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_rows(any_loss, device, reduction):
    logits = torch.zeros(0, 3, dtype=torch.bfloat16, device=device, requires_grad=True)
    loss = any_loss(logits, torch.zeros(0, dtype=torch.int64, device=device), reduction=reduction)
    loss.sum().backward()
    assert loss.dtype == torch.float32
    assert loss.tolist() == ([] if reduction == "none" else 0)
    assert logits.grad.shape == (0, 3)


@pytest.mark.parametrize("ignore_index", [-100, -1, 1, 2, 255])
def test_an_ignored_row_counts_for_nothing(backend, tensor, row_a, ignore_index):
    logits = torch.cat([tensor([[math.nan, 0.0, 0.0]]), row_a])
    t = tensor([0.5, 1.0])
    index = tensor([10**9, 1])
    options = {"momentum": 1, "ignore_index": ignore_index, "backend": backend}
    loss = sf.socrates_loss(logits, tensor([ignore_index, 0]), t, index, **options)
    assert loss.item() == approx(A_LOSS, abs=1e-6)
    assert not torch.autograd.grad(loss, logits)[0][0].any()


@pytest.mark.parametrize("gamma", [0, 0.5, 1, 2])
@pytest.mark.parametrize("variant", ["paper", "authors"])
def test_saturated_rows(backend, tensor, gamma, variant):
    logits = tensor([[100.0, 0, 0], [1e4, 0, 0], [0, -INF, -INF], [100, 0, 0]], requires_grad=True)
    options = {"gamma": gamma, "momentum": 1, "variant": variant, "reduction": "none", "backend": backend}
    loss = sf.socrates_loss(logits, tensor([0, 0, 0, 1]), tensor([1.0] * 4), **options)
    loss.sum().backward()
    assert loss.tolist() == approx([0, 0, 0, 100], rel=1e-6, abs=1e-30)
    assert logits.grad.flatten().tolist() == approx([0] * 9 + [1, -1, 0], rel=1e-6, abs=1e-30)


def test_class_weights(backend, tensor, row_a):
    def loss(logits, labels, weight, **options):
        return sf.socrates_loss(
            logits, tensor(labels), None, weight=weight, backend=backend, **options
        ).item()

    assert loss(row_a, [0], tensor([2.0, 1.0]), reduction="sum") == approx(0.346574, abs=1e-6)
    assert loss(row_a, [0], tensor([2, 1])) == approx(A_LOSS, abs=1e-6)
    assert loss(row_a, [0], tensor([0.0, 1.0])) == 0
    other = 0.7**2 * -math.log(0.3)
    strided = tensor([2.0, 9.0, 1.0], dtype=torch.float64)[::2]
    assert loss(row_a.expand(2, 3), [0, 1], strided) == approx((2 * A_LOSS + other) / 3, abs=1e-6)


def test_class_weights_do_not_reach_the_targets(backend, tensor, step_s):
    t = tensor([1.0])
    sf.socrates_loss(*step_s[:2], t, weight=tensor([0.0, 1.0]), backend=backend)
    assert t.item() == approx(0.95)


def test_a_float16_gradient_is_rounded_after_scaling(backend, device, tensor):
    logits = tensor([0.9, 1e-4, 0.0999]).log().half().repeat(4096, 1).requires_grad_()
    loss = sf.socrates_loss(logits, tensor([0] * 4096), None, gamma=0, backend=backend)
    (loss * 65536).backward()
    assert (loss.dtype, logits.grad.dtype) == (torch.float32, torch.float16)
    assert logits.grad[:, 1].tolist() == approx([0.0016] * 4096, rel=5e-3)


def test_a_mean_of_huge_losses_does_not_overflow(backend, tensor):
    loss = sf.focal_loss(tensor([[-1e38, 1e38]] * 20), tensor([0] * 20), backend=backend)
    assert loss.item() == approx(2e38, rel=1e-5)


def test_tied_rivals_give_the_gradient_to_the_first(backend, device, tensor):
    for width, first, second in [(5, 1, 3), (101, 17, 80), (4201, 1100, 4197)]:
        logits = torch.zeros(1, width, device=device)
        logits[0, [0, first, second]] = 9.0
        loss = sf.socrates_loss(
            logits.requires_grad_(), tensor([0]), tensor([0.5]), variant="authors", backend=backend
        )
        gradient = torch.autograd.grad(loss, logits)[0][0]
        assert gradient[first] > gradient[second] + 0.1


@pytest.mark.parametrize("low", [-1e3, -1e9])
def test_gamblers_with_the_label_and_idk_both_far_behind(backend, tensor, low):
    logits = tensor([[low, 0.0, low]], requires_grad=True)
    sf.gamblers_loss(logits, tensor([0]), reward=3, backend=backend).backward()
    assert logits.grad[0].tolist() == approx([-0.75, 1, -0.25], rel=1e-6)
