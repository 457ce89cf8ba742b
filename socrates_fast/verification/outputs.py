"""Cases made from a model's own outputs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from socrates_fast.metrics.inputs import (
    Array,
    Kind,
    as_integers,
    as_logits,
    as_tensor,
    check_options,
    label_error,
)
from socrates_fast.verification.cases import CHUNK, Case
from socrates_kernels.interface import DTYPES

_FAR_BEHIND = -60_000.0  # A logit whose probability is 0, and that float16 can hold.
_ALIGNMENT = 64  # elements


class Outputs:
    """Logits or probabilities of any rank, seen as numbered rows. Only the rows in use are read."""

    def __init__(
        self,
        values: Array,
        labels: Array | None,
        *,
        idk: bool = False,
        kind: Kind = "logits",
        class_dim: int = 1,
        ignore_index: int | None = None,
    ) -> None:
        check_options(idk, kind)
        self.values = values.detach() if isinstance(values, Tensor) else np.asarray(values)
        shape = tuple(self.values.shape)
        if len(shape) < 2 or not -len(shape) <= class_dim < len(shape) or 0 in shape:
            raise ValueError(
                f"{kind} have shape {shape}; they need a row, and classes at class_dim={class_dim}"
            )
        self.class_dim = class_dim % len(shape)
        self.columns = shape[class_dim]
        self.positions = shape[: self.class_dim] + shape[self.class_dim + 1 :]
        self.rows = math.prod(self.positions)
        self.idk = idk
        self.kind = kind
        self.ignore_index = ignore_index
        self.labels = None if labels is None else as_tensor(labels, "labels").cpu()
        if self.labels is not None and self.labels.shape != self.positions:
            raise ValueError(
                f"{kind} of shape {shape} with class_dim={class_dim} need labels of shape {self.positions}, "
                f"not {tuple(self.labels.shape)}; tokens, with their classes last, take class_dim=-1"
            )

    @property
    def dtype(self) -> torch.dtype | None:
        """The outputs' dtype if they are a tensor that the kernels would read as it is, and else None."""
        if isinstance(self.values, Tensor) and self.kind == "logits" and self.values.dtype in DTYPES:
            return self.values.dtype
        return None

    def spaced(self, rows: int, dtypes: Sequence[torch.dtype]) -> Iterator[Case]:
        """Yield copies of `rows` evenly spaced rows, in each of `dtypes`."""
        chosen = np.linspace(0, self.rows - 1, rows).round().astype(np.int64)
        step = max(1, CHUNK // self.columns)
        for start in range(0, rows, step):
            logits, labels = self._gather(chosen[start : start + step])
            for dtype in dtypes:
                # A logit too large for the dtype must not become infinite. One of −inf stays masked.
                largest = min(torch.finfo(dtype).max, torch.finfo(logits.dtype).max)
                held = torch.where(logits.isinf(), logits, logits.clamp(-largest, largest))
                yield Case(held.to(dtype), labels, ("own",))

    def as_laid_out(self, rows: int) -> Iterator[Case]:
        """Yield a tensor's first `rows` rows with their strides and alignment, unless those are a copy's."""
        if self.dtype is None:
            return
        corner = torch.as_tensor(self.values)
        if corner.ndim == 2 == self.class_dim + 1 and corner.is_contiguous() and not corner.storage_offset():
            return
        sizes = list(self.positions)
        room = min(rows, max(1, CHUNK // self.columns))
        for dim in reversed(range(len(sizes))):
            sizes[dim] = min(sizes[dim], room)
            room //= sizes[dim]
        corner = corner.movedim(self.class_dim, -1)[tuple(map(slice, sizes))]
        numbers = np.ravel(np.ravel_multi_index(tuple(np.indices(sizes)), self.positions))
        labels = self._gather(numbers)[1]
        logits = _copy_with_layout(corner)
        last = logits[..., -1]
        if last.isneginf().any():
            last[last.isneginf()] = _FAR_BEHIND
        yield Case(
            logits.flatten(0, -2), labels, ("own",), logits.movedim(-1, self.class_dim), self.class_dim
        )

    def _gather(self, numbers: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return these rows as checked logits, and their labels. A missing or ignored label is made up."""
        places = np.unravel_index(numbers, self.positions)
        move: Any = torch.movedim if isinstance(self.values, Tensor) else np.moveaxis
        rows = move(self.values, self.class_dim, -1)[places]
        logits = as_logits(rows, idk=False, kind=self.kind, numbers=numbers).cpu().contiguous()
        # The row's own prediction is the usual label, and any other class the hard one.
        drawn = torch.randint(self.columns, (len(logits),), generator=torch.Generator().manual_seed(0))
        labels = torch.where(torch.arange(len(logits)) % 2 == 0, logits.argmax(1), drawn)
        if self.labels is not None:
            given = as_integers(self.labels[places], len(logits))
            known = torch.tensor(given.numpy() != self.ignore_index)
            classes = self.columns - self.idk
            if (outside := known & ((given < 0) | (given >= classes))).any():
                row = int(outside.nonzero()[0])
                raise label_error(int(given[row]), int(numbers[row]), classes)
            labels = torch.where(known, given, labels)
        # As idk, a last column of −inf makes a loss infinite or 0, depending on how its factor rounds.
        logits[:, -1].nan_to_num_(neginf=_FAR_BEHIND)
        return logits, labels


def _copy_with_layout(tensor: Tensor) -> Tensor:
    """Copy the memory that `tensor` spans to the CPU, keeping its strides and its alignment."""
    lead = tensor.storage_offset() % _ALIGNMENT
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.as_strided((lead + span,), (1,), tensor.storage_offset() - lead).to("cpu", copy=True)
    return memory.as_strided(tensor.shape, tensor.stride(), lead)
