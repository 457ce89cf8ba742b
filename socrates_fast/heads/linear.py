"""The logits of a linear head, a chunk of rows at a time: for the loss and the meter alike."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from socrates_fast.torch_private import has_own_memory

# At 50,000 classes this is 512 float32 rows. Half as many make the products up to a third slower.
CHUNK_BYTES = 100 << 20


class Head(NamedTuple):
    """F.linear(hidden, weight, bias), with its products in `dtype`."""

    hidden: Tensor  # (rows, width)
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype


class Chunk(NamedTuple):
    rows: slice | Tensor
    hidden: Tensor
    logits: Tensor  # The next chunk reuses their memory.


def checked_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Head:
    """The head as `F.linear` would compute it here, under autocast or not."""
    parts = {"hidden": hidden, "weight": weight} | ({} if bias is None else {"bias": bias})
    for name, part in parts.items():
        if not isinstance(part, Tensor) or not part.is_floating_point():
            kind = part.dtype if isinstance(part, Tensor) else type(part).__name__
            raise TypeError(f"{name} must be a floating-point tensor, not {kind}")
        if part.device != hidden.device:
            raise ValueError(
                f"hidden is on device {hidden.device}, but {name} on {part.device}; use .to(device)"
            )
        if not torch.compiler.is_compiling() and not has_own_memory(part):
            raise TypeError(f"{name} is a {type(part).__name__}; the fused head needs a plain local tensor")
    if weight.ndim != 2 or not hidden.ndim or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"hidden has shape {tuple(hidden.shape)} and weight {tuple(weight.shape)}; they must be (..., D) "
            "and (C, D), as for F.linear"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}; expected ({len(weight)},), one for each output"
        )

    dtypes = [part.dtype for part in parts.values()]
    device = hidden.device.type
    if torch.is_autocast_enabled(device) and torch.float64 not in dtypes:
        dtypes = [torch.get_autocast_dtype(device)]
    if any(dtype != dtypes[0] for dtype in dtypes):
        found = ", ".join(f"{name} is {part.dtype}" for name, part in parts.items())
        raise ValueError(f"{found}; give them one dtype, or use autocast")
    return Head(hidden.reshape(hidden.shape[:-1].numel(), weight.shape[1]), weight, bias, dtypes[0])


def cast(head: Head) -> Head:
    """With the weight and the bias in the products' dtype, and all out of autograd's sight."""
    bias = None if head.bias is None else head.bias.detach().to(head.dtype)
    return Head(head.hidden.detach(), head.weight.detach().to(head.dtype), bias, head.dtype)


def counted_rows(labels: Tensor, ignore_index: int | None) -> Tensor | None:
    """The rows that need a product, or None for all. Off the CPU, finding them would be a host sync."""
    if ignore_index is None or not labels.is_cpu or (counted := labels != ignore_index).all():
        return None
    return counted.nonzero()[:, 0]


def logits_in_chunks(head: Head, kept: Tensor | None) -> Iterator[Chunk]:
    """The `kept` rows of a `cast` head, in chunks of equal size."""
    hidden, weight, bias, dtype = head
    total = len(hidden if kept is None else kept)
    if not total:
        return
    # Each chunk passes over the weight and its gradient, so a large weight earns a quarter of the latter.
    budget = max(CHUNK_BYTES, weight.numel())
    count = -(-total // max(1, budget // (len(weight) * dtype.itemsize)))
    size = -(-total // count)
    room = weight.new_empty(size, len(weight))
    for start in range(0, total, size):
        rows = slice(start, start + size) if kept is None else kept[start : start + size]
        inputs = hidden[rows].to(dtype)
        logits = room[: len(inputs)]
        if bias is None:
            torch.mm(inputs, weight.T, out=logits)
        else:
            torch.addmm(bias, inputs, weight.T, out=logits)
        yield Chunk(rows, inputs, logits)
