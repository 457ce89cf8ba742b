"""The fused head behind autograd and `torch.compile`.

A reduced loss gets its gradients in the forward pass, in three products, and the backward pass scales them.
With `reduction="none"` the upstream differs by row, and in float16 a gradient underflows until a loss scale
lifts it. Those two compute the logits again in the backward pass, which is a fourth product.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from socrates_fast.backends.call import CALL_SCHEMA, Call, flattened, unflattened
from socrates_fast.gradients import scaled, without_second_derivative
from socrates_fast.heads import loop
from socrates_fast.heads.linear import Head
from socrates_fast.torch_private import is_tracing
from socrates_kernels.interface import NONE, Batch

_HEAD_SCHEMA = "Tensor hidden, Tensor weight, Tensor? bias, ScalarType dtype, bool[] wanted"
_READ_ONLY_CALL = CALL_SCHEMA.replace("(a!)", "").replace("(b!)", "")


def loss(head: Head, call: Call) -> Tensor:
    name, batch, positions, tally, spec = call
    sources = (head.hidden, head.weight, head.bias)
    wanted = [torch.is_grad_enabled() and source is not None and source.requires_grad for source in sources]
    at_once = spec.reduction != NONE and head.dtype != torch.float16
    run: Any = head_forward if is_compiling() or is_tracing() else _forward
    loss, factor, before, *gradients = run(
        *(None if source is None else source.detach() for source in sources),
        head.dtype,
        [each and at_once for each in wanted],
        *flattened(Call(name, batch, positions, tally, spec)),
    )
    if at_once:
        return _AttachGradients.apply(*sources, (loss, factor, wanted, gradients))
    read = (batch.labels, batch.weight, None if batch.targets is None else before)
    loss = _AttachRecomputed.apply(*sources, (loss, factor, wanted, read, head.dtype, name, spec))
    return loss.view(positions) if spec.reduction == NONE else loss


class _AttachGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, computed: tuple) -> Tensor:
        loss, ctx.factor, ctx.wanted, ctx.gradients = computed
        ctx.save_for_backward(hidden, weight, bias)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        sources = ctx.saved_tensors
        factor = upstream * ctx.factor
        if is_compiling():
            return _handed_over([gradient * factor for gradient in ctx.gradients], ctx.wanted, sources)
        gradients = [scaled(gradient, factor) for gradient in ctx.gradients]
        if gradients[0] is ctx.gradients[0]:
            del ctx.gradients  # Autograd copies a gradient that something else still holds.
        return _handed_over(gradients, ctx.wanted, sources)


class _AttachRecomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, computed: tuple) -> Tensor:
        loss, ctx.factor, ctx.wanted, read, ctx.dtype, ctx.backend, ctx.spec = computed
        ctx.save_for_backward(hidden, weight, bias, *read)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, class_weight, before = ctx.saved_tensors
        call = Call(ctx.backend, Batch(labels, class_weight, before), [], None, ctx.spec)
        gradients = (head_backward if is_compiling() else _backward)(
            upstream.detach() * ctx.factor, hidden, weight, bias, ctx.dtype, ctx.wanted, *flattened(call)
        )
        return _handed_over(gradients, ctx.wanted, (hidden, weight, bias))


def _handed_over(
    gradients: Sequence[Tensor], wanted: Sequence[bool], sources: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """What a backward pass returns. Each gradient is rounded to its source's dtype here, once."""
    results = [
        without_second_derivative(gradient.to(source.dtype), *sources)
        if needed and source is not None
        else None
        for gradient, needed, source in zip(gradients, wanted, sources, strict=True)
    ]
    return (*results, None)


def _forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, wanted: list[bool], *flat: Any
) -> tuple[Tensor, ...]:
    loss, factor, before, gradients = loop.forward(
        Head(hidden, weight, bias, dtype), unflattened(flat), wanted
    )
    # An op's results may not share memory, as the loss and the factor of a backend might.
    return loss.clone(), factor.clone(), before, *gradients


def _backward(
    upstream: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    wanted: list[bool],
    *flat: Any,
) -> tuple[Tensor, ...]:
    return tuple(loop.backward(Head(hidden, weight, bias, dtype), unflattened(flat), upstream, wanted))


head_forward = torch.library.custom_op(
    "socrates_fast::head_forward",
    _forward,
    mutates_args=("targets", "words"),
    schema=f"({_HEAD_SCHEMA}, {CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
head_backward = torch.library.custom_op(
    "socrates_fast::head_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor upstream, {_HEAD_SCHEMA}, {_READ_ONLY_CALL}) -> (Tensor, Tensor, Tensor)",
)


@head_forward.register_fake
def _(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, wanted: list[bool], *flat: Any
) -> tuple[Tensor, ...]:
    _, batch, _, _, spec = unflattened(flat)
    rows = hidden.shape[0]
    factor = hidden.new_empty((), dtype=torch.promote_types(dtype, torch.float32))
    loss = factor.new_empty((rows,) if spec.reduction == NONE else ())
    before = (
        hidden.new_empty(0, dtype=torch.float32) if batch.targets is None else batch.targets.new_empty(rows)
    )
    return loss, factor, before, *loop.room_for_gradients(Head(hidden, weight, bias, dtype), wanted)


@head_backward.register_fake
def _(
    upstream: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    wanted: list[bool],
    *flat: Any,
) -> tuple[Tensor, ...]:
    return tuple(loop.room_for_gradients(Head(hidden, weight, bias, dtype), wanted))
