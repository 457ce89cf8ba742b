"""The loss kernels as registered ops, for `torch.compile`.

An op that mutates an input cannot have an autograd formula. So `loss_forward` moves the targets, outside
autograd, and `attach_loss` joins its result to the logits.
"""

from typing import Any

import torch
from torch import Tensor

from socrates_fast.backends import kernels
from socrates_fast.losses.checks import check_ranges
from socrates_kernels.interface import NONE, SAVED_PER_ROW, LossSpec, OutOfRange, Tally


def run_forward(
    backend: str,
    logits: Tensor,
    labels: Tensor,
    targets: Tensor | None,
    index: Tensor | None,
    weight: Tensor | None,
    spec: LossSpec,
    tally: Tally | None,
) -> tuple[Tensor, Tensor]:
    """The forward kernel. On CPU tensors a label or an index out of range is an error that names it."""
    if backend == "triton" and logits.is_cpu:
        check_ranges(logits, labels, targets, index, spec)
    try:
        return kernels(backend).loss_forward(logits, labels, targets, index, weight, spec, tally)
    except OutOfRange as error:
        unexplained = error
    check_ranges(logits, labels, targets, index, spec)
    raise unexplained


@torch.library.custom_op("socrates_fast::loss_forward", mutates_args=("targets", "words"))
def loss_forward(
    logits: Tensor,
    labels: Tensor,
    targets: Tensor | None,
    index: Tensor | None,
    weight: Tensor | None,
    words: Tensor | None,
    backend: str,
    rule: int,
    idk: bool,
    reduction: int,
    ignore_index: int,
    gamma: float,
    momentum: float,
    reward: float,
    bins: int,
    resolution: int,
) -> tuple[Tensor, Tensor]:
    spec = LossSpec(rule, idk, reduction, ignore_index, gamma, momentum, reward)
    tally = None if words is None else Tally(words, bins, resolution, True, 0.0)
    return run_forward(backend, logits, labels, targets, index, weight, spec, tally)


@loss_forward.register_fake
def _(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    rows, reduction = logits.shape[0], arguments[8]
    loss = logits.new_empty((rows,) if reduction == NONE else (), dtype=torch.float32)
    return loss, logits.new_empty(SAVED_PER_ROW * rows + 1, dtype=torch.int32)


@torch.library.custom_op("socrates_fast::loss_backward", mutates_args=())
def loss_backward(logits: Tensor, saved: Tensor, upstream: Tensor, idk: bool, backend: str) -> Tensor:
    return kernels(backend).loss_backward(logits, saved, upstream, idk)


@loss_backward.register_fake
def _(logits: Tensor, *arguments: Any) -> Tensor:
    return logits.new_empty(logits.shape)


@torch.library.custom_op("socrates_fast::attach_loss", mutates_args=())
def attach_loss(logits: Tensor, loss: Tensor, saved: Tensor, idk: bool, backend: str) -> Tensor:
    return loss.clone()


@attach_loss.register_fake
def _(logits: Tensor, loss: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(loss)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    logits, _, saved, *ctx.options = inputs
    ctx.save_for_backward(logits, saved)


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return loss_backward(*ctx.saved_tensors, upstream, *ctx.options), None, None, None, None


attach_loss.register_autograd(_differentiate, setup_context=_save)
