"""The C++ kernels. Importing this raises ImportError if the extension was not built."""

from collections.abc import Collection
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from socrates_kernels.interface import (
    DTYPES,
    FIELDS,
    NONE,
    SAVED_PER_ROW,
    Field,
    LossSpec,
    OutOfRange,
    Tally,
    fresh_like,
)

# "baseline" is SSE2 on x86-64 and NEON on 64-bit Arm.
_RUNNABLE = import_module(f"{__name__}._baseline").instruction_sets()
INSTRUCTION_SETS: tuple[str, ...] = tuple(name for name in _RUNNABLE if find_spec(f"{__name__}._{name}"))

_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_NO_TALLY = (None, 0, 0, False, 0.0)
# At batch 128 the host is the whole cost, and copying a dtype and a device is cheaper than naming them.
_FLOAT, _WORD = (torch.empty((), dtype=dtype, device="cpu") for dtype in (torch.float32, torch.int32))


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _describe(logits: Tensor) -> tuple[int, ...]:
    dtype = _DTYPE_CODES[logits.dtype]
    return (dtype, torch.get_num_threads(), logits.data_ptr(), *logits.shape, *logits.stride())


class CpuKernels:
    """`interface.Kernels` for one instruction set, by default the best that this processor has."""

    def __init__(self, instruction_set: str = INSTRUCTION_SETS[0]) -> None:
        if instruction_set not in INSTRUCTION_SETS:
            raise ValueError(f"this processor runs {', '.join(INSTRUCTION_SETS)}, not {instruction_set!r}")
        self.native: Any = import_module(f"{__name__}._{instruction_set}")

    def loss_forward(
        self,
        logits: Tensor,
        labels: Tensor,
        targets: Tensor | None,
        index: Tensor | None,
        weight: Tensor | None,
        spec: LossSpec,
        tally: Tally | None,
    ) -> tuple[Tensor, Tensor]:
        rows = labels.numel()
        loss = _FLOAT.new_empty(rows) if spec.reduction == NONE else torch.empty_like(_FLOAT)
        saved = _WORD.new_empty(SAVED_PER_ROW * rows + 1)
        in_range = self.native.loss_forward(
            *_describe(logits),
            labels.data_ptr(),
            None if index is None else index.data_ptr(),
            None if weight is None else weight.data_ptr(),
            *((None, 0) if targets is None else (targets.data_ptr(), targets.numel())),
            loss.data_ptr(),
            saved.data_ptr(),
            *spec,
            *(_NO_TALLY if tally is None else (tally.words.data_ptr(), *tally[1:])),
        )
        if not in_range:
            raise OutOfRange("a label or an index is out of range")
        return loss, saved

    def loss_backward(self, logits: Tensor, saved: Tensor, upstream: Tensor, idk: bool) -> Tensor:
        gradient = fresh_like(logits)
        stride = upstream.stride(0) if upstream.ndim else 0
        self.native.loss_backward(
            *_describe(logits), saved.data_ptr(), upstream.data_ptr(), stride, idk, gradient.data_ptr()
        )
        return gradient

    def softmax_forward(self, logits: Tensor, temperature: float) -> Tensor:
        probabilities = fresh_like(logits)
        self.native.softmax_forward(*_describe(logits), temperature, probabilities.data_ptr())
        return probabilities

    def softmax_backward(self, logits: Tensor, upstream: Tensor, temperature: float) -> Tensor:
        gradient = fresh_like(logits)
        self.native.softmax_backward(
            *_describe(logits), temperature, upstream.data_ptr(), gradient.data_ptr()
        )
        return gradient

    def score_rows(
        self,
        logits: Tensor,
        labels: Tensor | None,
        idk: bool,
        temperature: float,
        tally: Tally,
        first_row: int,
        keep: Collection[Field],
    ) -> dict[Field, Tensor]:
        fields = {name: logits.new_empty(len(logits), dtype=FIELDS[name]) for name in keep}
        self.native.score_rows(
            *_describe(logits),
            _address(labels),
            idk,
            first_row,
            temperature,
            tally.words.data_ptr(),
            *tally[1:],
            *(_address(fields.get(name)) for name in FIELDS),
        )
        return fields

    def curve_points(self, key: Tensor, correct: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each distinct float32 key, highest first, the rows at or above it, and their errors."""
        key, correct, rows = key.contiguous(), correct.contiguous(), len(key)
        packed, keys, accepted = (
            np.empty(rows, np.int64),
            np.empty(rows, np.float32),
            np.empty(rows, np.int64),
        )
        self.native.pack(key.data_ptr(), correct.data_ptr(), rows, packed.ctypes.data)
        packed.view(np.float64).sort()
        points = self.native.unpack(packed.ctypes.data, rows, keys.ctypes.data, accepted.ctypes.data)
        return keys[:points], accepted[:points], packed[:points]
