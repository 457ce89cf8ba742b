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

from socrates_fast.backends import Backend, resolve
from socrates_fast.chunks import Head, checked_head
from socrates_fast.losses import head_passes
from socrates_fast.losses.autograd import scaled, without_second_derivative
from socrates_fast.losses.dispatch import MeterSink
from socrates_fast.losses.ops import CALL_SCHEMA, Call, flattened, named
from socrates_fast.losses.prepare import Layout, prepare
from socrates_fast.rows import positions_of
from socrates_fast.torch_private import is_tracing
from socrates_kernels.interface import NONE, Batch, LossSpec

_HEAD_SCHEMA = "Tensor hidden, Tensor weight, Tensor? bias, ScalarType dtype, bool[] wanted"
_READ_ONLY_CALL = CALL_SCHEMA.replace("(a!)", "").replace("(b!)", "")


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    targets: Tensor | None,
    index: Tensor | None,
    class_weight: Tensor | None,
    spec: LossSpec,
    backend: Backend,
    meter: MeterSink | None,
) -> Tensor:
    """The loss of `F.linear(hidden, weight, bias)`, with the classes last."""
    head = checked_head(hidden, weight, bias)
    shape = (*hidden.shape[:-1], weight.shape[0])
    positions = positions_of(shape, -1)
    name = resolve(backend, hidden.new_empty(0, dtype=head.dtype)) if 0 not in positions else "reference"
    tally = None if meter is None else meter.tally_for_loss(hidden.device, spec.idk, spec.ignore_index)
    layout = Layout(shape, -1, positions, head.dtype, hidden.device)
    batch, spec = prepare(layout, labels, targets, index, class_weight, spec, name)

    sources = (head.hidden, weight, bias)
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
    loss, factor, before, gradients = head_passes.forward(
        Head(hidden, weight, bias, dtype), named(flat), wanted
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
    return tuple(head_passes.backward(Head(hidden, weight, bias, dtype), named(flat), upstream, wanted))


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
    _, batch, _, _, spec = named(flat)
    rows = hidden.shape[0]
    factor = hidden.new_empty((), dtype=torch.promote_types(dtype, torch.float32))
    loss = factor.new_empty((rows,) if spec.reduction == NONE else ())
    before = (
        hidden.new_empty(0, dtype=torch.float32) if batch.targets is None else batch.targets.new_empty(rows)
    )
    return loss, factor, before, *head_passes.room_for_gradients(Head(hidden, weight, bias, dtype), wanted)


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
    return tuple(head_passes.room_for_gradients(Head(hidden, weight, bias, dtype), wanted))
