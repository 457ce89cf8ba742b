"""A fused loss behaves as any other node of the graph does."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import socrates_fast as sf


@pytest.mark.parametrize("width", [3, 131])
def test_logits_shared_with_another_loss_and_two_backwards(backend, device, tensor, width):
    logits = torch.randn(3, width, device=device)
    labels = tensor([0, 1, 0])
    t = tensor([1.0] * 3)
    original = logits.clone()
    exact = logits.double().requires_grad_()
    exact_t = t.double()
    (sf.reference.socrates_loss(exact, labels, exact_t) + exact.square().mean()).backward()

    loss = logits.requires_grad_().square().mean() + sf.socrates_loss(logits, labels, t, backend=backend)
    loss.backward(retain_graph=True)
    once = logits.grad.clone()
    loss.backward()
    assert torch.equal(logits, original)
    assert_close(once, exact.grad.float())
    assert_close(logits.grad, 2 * once)
    assert_close(t, exact_t.float())


def test_two_forwards_then_both_backwards(stateful, device, tensor):
    def gradients(backward_at_once):
        criterion = stateful(2)
        found = []
        for logits in torch.linspace(-2, 3, 12, device=device).cos().view(2, 2, 3):
            loss = criterion(logits.requires_grad_(), tensor([0, 1]), tensor([1, 0]))
            found.append(torch.autograd.grad(loss, logits) if backward_at_once else (loss, logits))
        return found if backward_at_once else [torch.autograd.grad(*pair) for pair in found]

    assert_close(gradients(False), gradients(True), rtol=0, atol=0)


def test_each_row_takes_its_own_upstream(backend, tensor, row_a):
    logits = row_a.detach().repeat(3, 1).requires_grad_()
    loss = sf.socrates_loss(logits, tensor([0, 0, 0]), None, gamma=0, reduction="none", backend=backend)
    row = tensor([-0.5, 0.3, 0.2])
    for upstream in tensor([0.0, 1, 2]), tensor([0.0, 9, 1, 9, -2])[::2], tensor(3.0).expand(3):
        (gradient,) = torch.autograd.grad(loss, logits, upstream, retain_graph=True)
        assert_close(gradient, upstream[:, None] * row)
    assert_close(torch.autograd.grad(loss.sum(), logits)[0], row.expand(3, 3))


def test_the_loss_can_be_changed_in_place(any_loss, tensor, row_a):
    (whole,) = torch.autograd.grad(any_loss(row_a, tensor([0])), row_a)
    loss = any_loss(row_a, tensor([0]))
    loss /= 4
    assert_close(torch.autograd.grad(loss, row_a)[0], whole / 4)


def test_reusing_the_label_and_index_buffers_is_harmless_or_an_error(backend, tensor, row_a):
    def gradient(reuse):
        labels = tensor([0])
        index = tensor([0])
        t = tensor([0.5, 0.5])
        weight = tensor([2.0, 1.0])
        loss = sf.socrates_loss(row_a, labels, t, index, weight=weight, reduction="sum", backend=backend)
        for buffer in (labels, index, t, weight) if reuse else ():
            buffer.fill_(10**6)
        return torch.autograd.grad(loss, row_a)[0]

    assert torch.equal(gradient(True), gradient(False))


def test_logits_changed_before_the_backward_are_an_error(backend, tensor, row_a):
    logits = row_a * 1
    loss = sf.focal_loss(logits, tensor([0]), backend=backend)
    logits.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_second_derivative_is_an_error(any_loss, tensor, row_a):
    (gradient,) = torch.autograd.grad(any_loss(row_a, tensor([0])), row_a, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        (gradient.square().sum() + row_a.sum()).backward()


def test_moving_the_targets_is_seen_by_autograd(backend, tensor, row_a):
    t = tensor([1.0])
    penalty = (row_a[:, 0] * t).sum()
    sf.socrates_loss(row_a, tensor([0]), t, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


def test_a_checkpointed_model_moves_the_targets_once(stateful, step_s):
    criterion = stateful(1)
    logits, labels, index = step_s
    criterion(
        checkpoint(torch.mul, logits, logits.new_ones(3), use_reentrant=False), labels, index
    ).backward()
    assert criterion.targets.item() == pytest.approx(0.95)
