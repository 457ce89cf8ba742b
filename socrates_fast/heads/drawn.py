"""The backward pass of a linear head whose gradient was drawn: two sparse products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from socrates_fast.heads.head import Gradients, sum_dtype
from socrates_fast.heads.linear import Linear
from socrates_fast.heads.sparse import Sparse, transposed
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
    if not columns.is_cpu:
        # A GPU sums each class's entries one after another, so the unused ones must not share a class.
        spread = torch.arange(columns.numel(), dtype=columns.dtype, device=columns.device) % len(weight)
        columns = torch.where(values == 0, spread.view_as(columns), columns)

    with torch.autocast(weight.device.type, enabled=False):
        if for_source:
            # The product is in the weight's dtype, where only entries near 1 are safe from underflow.
            size = values.abs().amax(1, keepdim=True).clamp(min=torch.finfo(values.dtype).tiny)
            source = Sparse.of(columns, values / size).times(weight.contiguous()).to(dtype).mul_(size)
            if smoothed:
                source.addr_(floor.to(dtype), weight[:smoothed].sum(0, dtype=dtype))
            gradients = gradients._replace(source=source.mul_(factor).view(head.hidden.shape))
        if for_weight or for_bias:
            by_class = transposed(columns, values, len(weight))

            def summed_by_class(table: Tensor) -> Tensor:
                total = by_class.times(table)
                if smoothed:
                    total[:smoothed] += floor.to(dtype) @ table
                return total

            if for_weight:
                # An ignored row may hold anything.
                unused = ~values.any(1, keepdim=True) & (floor[:, None] == 0)
                hidden = (head.hidden.detach().reshape(rows, weight.shape[1]) * factor).masked_fill_(
                    unused, 0
                )
                gradients = gradients._replace(weight=summed_by_class(hidden))
            if for_bias:
                gradients = gradients._replace(bias=summed_by_class(factor.contiguous())[:, 0])
    return gradients
