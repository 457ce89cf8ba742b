"""The Triton kernels, and the launches that make up each function of `interface.Kernels`."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from socrates_kernels.gpu import shapes
from socrates_kernels.gpu.forward import INDEX, TARGETS, WEIGHT, finish_loss, loss_rows
from socrates_kernels.gpu.gradient import loss_gradient
from socrates_kernels.gpu.planes import PREDICTION, SCANNED_PER_ROW
from socrates_kernels.gpu.scores import CHECKED, FLOAT_FIELDS, LENIENT, UNLABELLED, scan_logits, tally_rows
from socrates_kernels.gpu.shapes import shape_for
from socrates_kernels.gpu.softmax import softmax_rows
from socrates_kernels.interface import NONE, SAVED_PER_ROW, Field, LossSpec, Tally, fresh_like

_FINISH_BLOCK, _FINISH_PROGRAMS, _TALLY_ROWS, _WARPS = 1024, 128, 1024, 8


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _packed(tensor: Tensor) -> bool:
    """Whether each row is aligned like the same row of a fresh tensor."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


class GpuKernels:
    """In place of an absent tensor, a kernel gets another of the same dtype, and a flag not to touch it."""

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
        (rows, columns), (row_stride, stride), device = logits.shape, logits.stride(), logits.device
        alone = columns <= shapes.ALONE[-1].widest and rows <= shapes.ALONE[-1].rows and stride == 1
        shape = shape_for(shapes.ALONE if alone else shapes.LOSS, columns, stride == 1)
        programs, classes = _blocks(rows, shape.rows), columns - spec.idk
        loss = torch.empty(rows if spec.reduction == NONE else (), dtype=torch.float32, device=device)
        saved = torch.empty(SAVED_PER_ROW * rows + 1, dtype=torch.int32, device=device)
        pending = loss if alone else torch.empty(rows + 2 * programs, dtype=torch.float64, device=device)
        scanned = saved if tally is None else saved.new_empty(SCANNED_PER_ROW, rows)

        given = TARGETS.value * (targets is not None) + INDEX.value * (index is not None)
        given += WEIGHT.value * (weight is not None)
        num_targets, momentum = (0, 1.0) if targets is None else (targets.numel(), spec.momentum)
        index, targets = labels if index is None else index, loss if targets is None else targets
        weight = loss if weight is None else weight
        sizes = (rows, row_stride, stride, num_targets, spec.ignore_index, classes, given)
        rule = (spec.rule, int(spec.idk), spec.reduction, spec.gamma, momentum, 1 - momentum)
        loss_rows.launch(
            programs,
            shape.warps,
            (logits, labels, index, targets, weight, loss, saved, pending, scanned),
            (*sizes, *rule, math.log(spec.reward)),
            (*shape.constants(logits.itemsize), alone, tally is not None),
        )
        if not alone:
            finish_loss.launch(
                min(_blocks(rows, _FINISH_BLOCK), _FINISH_PROGRAMS) if num_targets else 1,
                _WARPS,
                (pending, index, targets, loss, saved),
                (rows, programs, num_targets, given, spec.reduction),
                (_FINISH_BLOCK,),
            )
        if tally is not None:
            numbers = (0, spec.ignore_index, classes, int(spec.idk), LENIENT.value, 0)
            _tally(scanned, labels, tally, loss, numbers, 1.0)
        return loss, saved

    def loss_backward(self, logits: Tensor, saved: Tensor, upstream: Tensor, idk: bool) -> Tensor:
        (rows, columns), gradient = logits.shape, fresh_like(logits)
        shape = shape_for(shapes.GRADIENT, columns, _packed(logits))
        constants = shape.constants(logits.itemsize)
        blocks = _blocks(columns - idk, constants[2]) if shape.groups else 1
        upstream_stride = upstream.stride(0) if upstream.ndim else 0
        loss_gradient.launch(
            _blocks(rows, shape.rows) * blocks,
            shape.warps,
            (logits, gradient, saved, upstream),
            (rows, *logits.stride(), upstream_stride, columns, columns - idk, blocks),
            constants,
        )
        return gradient

    def softmax_forward(self, logits: Tensor, temperature: float) -> Tensor:
        return _softmax(logits, None, temperature)

    def softmax_backward(self, logits: Tensor, upstream: Tensor, temperature: float) -> Tensor:
        return _softmax(logits, upstream, temperature)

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
        (rows, columns), (row_stride, stride) = logits.shape, logits.stride()
        shape = shape_for(shapes.SCORES, columns, stride == 1)
        scanned = logits.new_empty(SCANNED_PER_ROW, rows, dtype=torch.int32)
        mode, given = (UNLABELLED.value, tally.words) if labels is None else (CHECKED.value, labels)
        scan_logits.launch(
            _blocks(rows, shape.rows),
            shape.warps,
            (logits, given, scanned),
            (rows, row_stride, stride, columns - idk, int(idk), mode, 1 / temperature),
            shape.constants(logits.itemsize),
        )
        names = [name for name in FLOAT_FIELDS if name in keep]
        floats = logits.new_empty(len(names), rows, dtype=torch.float32)
        wanted = sum(1 << FLOAT_FIELDS.index(name) for name in names)
        _tally(
            scanned, given, tally, floats, (first_row, 0, columns - idk, int(idk), mode, wanted), temperature
        )

        fields: dict[Field, Tensor] = {name: floats[place] for place, name in enumerate(names)}
        if "prediction" in keep:
            fields["prediction"] = scanned[PREDICTION.value].long()
        if "correct" in keep:
            fields["correct"] = scanned[PREDICTION.value] == (-1 if labels is None else labels)
        return fields


def _tally(
    scanned: Tensor,
    labels: Tensor,
    tally: Tally,
    fields: Tensor,
    numbers: tuple[int, ...],
    temperature: float,
) -> None:
    rows = scanned.shape[1]
    tally_rows.launch(
        _blocks(rows, _TALLY_ROWS),
        _WARPS,
        (scanned, labels, tally.words, fields),
        (rows, *numbers, tally.bins, tally.resolution, int(tally.full), 1 + tally.slack, 1 / temperature),
        (_TALLY_ROWS,),
    )


def _softmax(logits: Tensor, upstream: Tensor | None, temperature: float) -> Tensor:
    (rows, columns), result = logits.shape, fresh_like(logits)
    given = logits if upstream is None else upstream
    shape = shape_for(shapes.SOFTMAX, columns, _packed(logits) and _packed(given))
    softmax_rows.launch(
        _blocks(rows, shape.rows),
        shape.warps,
        (logits, given, result),
        (rows, *logits.stride(), columns, 1 / temperature),
        (*shape.constants(logits.itemsize), upstream is not None),
    )
    return result
