"""`overwrite=True` gives the right gradient or an error, and never a wrong number."""

from contextlib import suppress
from functools import partial

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import socrates_fast as sf


def loss_of(logits, backend, **options):
    labels = torch.zeros_like(logits[:, 0], dtype=torch.int64)
    return sf.gamblers_loss(logits, labels, backend=backend, **options)


@pytest.mark.parametrize("shape", [(19, 3), (19, 11), (3, 37), (3, 301), (2, 5, 21)], ids=str)
def test_the_gradient_takes_the_logits_memory(backend, device, shape):
    leaf = torch.randn(shape, device=device, requires_grad=True)
    logits = leaf.clone()
    loss = loss_of(logits, backend, overwrite=True)
    assert torch.equal(logits, leaf)
    (gradient,) = torch.autograd.grad(loss, logits)
    assert gradient.data_ptr() == logits.data_ptr()
    assert_close(gradient, torch.autograd.grad(loss_of(leaf, backend), leaf)[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda z: z,
        lambda z: z.view(3, 4),
        lambda z: (z * 1)[:1].expand(4, 3),
        lambda z: (z * 1).as_strided((4, 3), (1, 1)),
    ],
    ids=["leaf", "view of a leaf", "expanded", "overlapping"],
)
def test_what_cannot_be_overwritten_is_left_intact(backend, device, make):
    leaf = torch.randn(4, 3, device=device, requires_grad=True)
    logits = make(leaf)
    before = logits.clone()
    (gradient,) = torch.autograd.grad(loss_of(logits, backend, overwrite=True), leaf)
    assert torch.equal(logits, before)
    assert_close(gradient, torch.autograd.grad(loss_of(make(leaf), backend), leaf)[0])


@pytest.mark.parametrize("use", ["saved by another loss", "again", "afterwards"])
def test_a_later_use_is_an_error(backend, row_a, use):
    logits = row_a + 1
    other = logits.square().sum() if use == "saved by another loss" else 0
    loss = other + loss_of(logits, backend, overwrite=True)
    if use in ("again", "afterwards"):
        loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (logits.square().sum() if use == "afterwards" else loss).backward()


def test_logits_that_their_maker_saved_are_left_intact(backend, row_a):
    gradients = [
        torch.autograd.grad(loss_of(row_a.tanh(), backend, overwrite=overwrite), row_a)
        for overwrite in (True, False)
    ]
    assert_close(*gradients)


def with_a_z_loss(logits):
    return logits, logits.logsumexp(-1).square().mean()


def under_hooks(hooks):
    def compute(layer, inputs):
        with hooks():
            return with_a_z_loss(layer(inputs).log_softmax(-1))

    return compute


def in_a_checkpoint(layer, inputs):
    logits = layer(inputs)
    return logits, checkpoint(lambda: with_a_z_loss(logits)[1], use_reentrant=False)


@pytest.mark.parametrize(
    "compute",
    [
        torch.compile(lambda layer, inputs: with_a_z_loss(layer(inputs)), backend="aot_eager"),
        under_hooks(partial(saved_tensors_hooks, torch.detach, torch.detach)),
        under_hooks(save_on_cpu),
        in_a_checkpoint,
    ],
    ids=["compiled", "detached", "saved on the CPU", "checkpoint"],
)
def test_a_holder_that_checks_no_version_gets_an_error_or_the_right_gradient(compute):
    layer = torch.nn.Linear(8, 11)
    inputs = torch.randn(2, 6, 8)
    labels = torch.randint(10, (2, 6))

    def gradient(overwrite):
        logits, z_loss = compute(layer, inputs)
        loss = sf.focal_loss(logits, labels, class_dim=-1, overwrite=overwrite)
        return torch.autograd.grad(loss + z_loss, layer.weight)

    right = gradient(False)
    with suppress(RuntimeError):
        torch.testing.assert_close(gradient(True), right)


def test_where_autograd_would_not_notice_nothing_is_overwritten(backend, row_a):
    with torch.autograd.graph.save_on_cpu():
        gradients = [
            torch.autograd.grad(loss_of(row_a.tanh(), backend, overwrite=overwrite), row_a)
            for overwrite in (True, False)
        ]
    assert_close(*gradients)
