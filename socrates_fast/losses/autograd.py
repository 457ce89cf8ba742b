"""The kernels behind autograd in eager mode, where the registered ops would add 15 µs to a step."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function


class _Attach(Function):
    """Gives a loss that a kernel has already computed its place in the graph."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, computed: tuple) -> Tensor:
        ctx.save_for_backward(logits)
        loss, ctx.rest = computed
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (logits,), (kernels, saved, idk) = ctx.saved_tensors, ctx.rest
        plain = upstream.resolve_neg() if upstream.is_neg() else upstream
        gradient = kernels.loss_backward(logits, saved, plain, idk)
        return final(gradient, logits, upstream), None


class _Final(Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise RuntimeError("the fused functions have no second derivative; socrates_fast.reference has")


class OnceDifferentiable(Function):
    """The identity, with no second derivative: the reference backend refuses what the others refuse."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        return logits.view_as(logits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return final(gradient, *ctx.saved_tensors)


def final(gradient: Tensor, *sources: Tensor) -> Tensor:
    """Under `create_graph`, make differentiating `gradient` an error and not a silent zero."""
    return _Final.apply(gradient, *sources) if torch.is_grad_enabled() else gradient


# `Function.apply` spends 2 µs in Python on functorch, whose tensors never get as far as this.
attach = super(Function, _Attach).apply
