"""The loss kernels as registered ops, for `torch.compile`.

An op that mutates an input cannot have an autograd formula. So `loss_forward` moves the targets, outside
autograd, and `attach_loss` joins its result to the logits.

An op takes no named tuple, so a `Call` is flattened after its own arguments, and named again at once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from socrates_fast.backends import kernels
from socrates_fast.locks import lock_of
from socrates_fast.losses.values import range_error, with_peaks
from socrates_fast.torch_private import is_tracing
from socrates_kernels.interface import NONE, Batch, LossSpec, OutOfRange, Tally, count_rows, fresh_like

SPEC_SCHEMA = ", ".join(f"{kind.__name__} {name}" for name, kind in LossSpec.__annotations__.items())
CALL_SCHEMA = (
    "str backend, Tensor labels, Tensor? class_weight, Tensor(a!)? targets, Tensor? index, SymInt span, "
    f"SymInt[]? positions, Tensor(b!)? words, SymInt bins, SymInt resolution, {SPEC_SCHEMA}"
)


class Call(NamedTuple):
    """What a forward pass takes beside the logits. `positions` is the labels' shape, for messages."""

    backend: str
    batch: Batch
    positions: Sequence[int]
    tally: Tally | None
    spec: LossSpec


def flattened(call: Call) -> tuple:
    batch = call.batch
    tally = (None, 0, 0) if call.tally is None else (call.tally.words, call.tally.bins, call.tally.resolution)
    tensors = (batch.labels, batch.weight, batch.targets, batch.index)
    # `torch.jit.trace` takes no list of sizes, and a single dimension is not worth naming.
    worth_naming = len(call.positions) > 1 and (is_compiling() or not is_tracing())
    positions = list(call.positions) if worth_naming else None
    return (call.backend, *tensors, batch.span, positions, *tally, *call.spec)


def named(flat: Sequence[Any]) -> Call:
    backend, labels, weight, targets, index, span, positions, words, bins, resolution, *spec = flat
    tally = None if words is None else Tally(words, bins, resolution, True, 0.0)
    return Call(backend, Batch(labels, weight, targets, index, span), positions or (), tally, LossSpec(*spec))


def traced_loss(
    backend: str, logits: Tensor, batch: Batch, spec: LossSpec, tally: Tally | None, positions: Sequence[int]
) -> Tensor:
    loss, saved = loss_forward(logits.detach(), *flattened(Call(backend, batch, positions, tally, spec)))
    return attach_loss(logits, loss, saved, backend, *spec)


@torch.library.custom_op(
    "socrates_fast::loss_forward",
    mutates_args=("targets", "words"),
    schema=f"(Tensor logits, {CALL_SCHEMA}) -> (Tensor, Tensor)",
)
def loss_forward(logits: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    backend, batch, positions, tally, spec = named(flat)
    classes = logits.shape[1] - spec.idk
    if spec.mixed:
        batch = with_peaks(kernels(backend), batch, classes)
    try:
        with lock_of(tally):
            return kernels(backend).loss_forward(logits, batch, spec, tally)
    except OutOfRange:
        raise range_error(batch, spec, classes, positions) from None


@loss_forward.register_fake
def _(logits: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    call = named(flat)
    rows = count_rows(logits)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    loss = logits.new_empty((rows,) if call.spec.reduction == NONE else (), dtype=dtype)
    return loss, logits.new_empty(kernels(call.backend).saved_size(rows, call.spec), dtype=torch.int32)


@torch.library.custom_op(
    "socrates_fast::loss_backward",
    mutates_args=(),
    schema=f"(Tensor logits, Tensor saved, Tensor upstream, str backend, {SPEC_SCHEMA}) -> Tensor",
)
def loss_backward(logits: Tensor, saved: Tensor, upstream: Tensor, backend: str, *spec: Any) -> Tensor:
    gradient = fresh_like(logits)
    kernels(backend).loss_backward(logits, saved, upstream, LossSpec(*spec), gradient)
    return gradient


@loss_backward.register_fake
def _(logits: Tensor, *others: Any) -> Tensor:
    return fresh_like(logits)


@torch.library.custom_op(
    "socrates_fast::attach_loss",
    mutates_args=(),
    schema=f"(Tensor logits, Tensor loss, Tensor saved, str backend, {SPEC_SCHEMA}) -> Tensor",
)
def attach_loss(logits: Tensor, loss: Tensor, *others: Any) -> Tensor:
    return loss.clone()


@attach_loss.register_fake
def _(logits: Tensor, loss: Tensor, *others: Any) -> Tensor:
    return torch.empty_like(loss)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    logits, _, saved, *ctx.settings = inputs
    ctx.save_for_backward(logits, saved)


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    gradient = loss_backward(*ctx.saved_tensors, upstream, *ctx.settings)
    return gradient, None, None, *[None] * len(ctx.settings)


attach_loss.register_autograd(_differentiate, setup_context=_save)
