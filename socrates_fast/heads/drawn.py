"""The backward pass of a linear head whose gradient was drawn: two sparse products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from socrates_fast.heads.head import Gradients, sum_dtype
from socrates_fast.heads.linear import Linear
from socrates_fast.heads.sparse import Sparse
from socrates_kernels.interface import Drawn


def drawn_gradients(
    head: Linear, drawn: Drawn, upstream: Tensor, smoothed: int, wanted: Sequence[bool]
) -> Gradients:
    """The sources' gradients for an upstream of each row, or of all.

    The first `smoothed` classes also get the floor.
    """
    dtype = sum_dtype(head)
    weight = head.weight.detach()
    columns, values, floor = drawn
    rows = len(columns)
    factor = (upstream.to(dtype) * head.scale).expand(rows)[:, None]
    for_source, for_weight, for_bias = wanted
    gradients = Gradients(*(factor.new_empty(0) for _ in wanted))
    # A product may be in half precision, where only entries near 1 are safe from underflow.
    size = values.abs().amax(1, keepdim=True).clamp(min=torch.finfo(values.dtype).tiny)
    entries = Sparse.of(columns, values / size)

    if for_source:
        source = entries.times(weight.contiguous()).to(dtype).mul_(size)
        if smoothed:
            source.addr_(floor.to(dtype), weight[:smoothed].sum(0, dtype=dtype))
        gradients = gradients._replace(source=source.mul_(factor).view(head.hidden.shape))
    if not (for_weight or for_bias):
        return gradients
    if not weight.is_cpu:
        # Unused entries share a column, and a GPU sums a column in turn. Dropping them would be a host sync.
        entries = entries.with_zeros_spread(len(weight))
    by_class = entries.transposed(len(weight))

    def summed_by_class(table: Tensor) -> Tensor:
        total = by_class.times(table * size)
        if smoothed:
            total[:smoothed] += (floor[:, None] * table).sum(0)
        return total

    if for_weight:
        ignored = ~values.any(1) & (floor == 0)  # Such a row may hold anything.
        hidden = head.hidden.detach().reshape(rows, weight.shape[1]) * factor
        gradients = gradients._replace(weight=summed_by_class(hidden.masked_fill_(ignored[:, None], 0)))
    if for_bias:
        gradients = gradients._replace(bias=summed_by_class(factor)[:, 0])
    return gradients
