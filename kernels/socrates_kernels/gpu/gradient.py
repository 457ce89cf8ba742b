"""The backward pass that all the losses share: one sweep, with no reduction."""

from typing import NamedTuple

import triton
import triton.language as tl

from socrates_kernels.gpu.arithmetic import exp
from socrates_kernels.gpu.launch import Kernel
from socrates_kernels.gpu.planes import (
    FACTOR,
    IDK_GRADIENT,
    LABEL,
    LABEL_GRADIENT,
    PEAK,
    RIVAL,
    RIVAL_GRADIENT,
    SCALE,
    get,
)
from socrates_kernels.gpu.rows import body_address, body_of, edge_column, load, program_rows, store


class Saved(NamedTuple):
    """Each row's planes, times its upstream gradient, as columns."""

    peak: tl.tensor
    scale: tl.tensor
    label: tl.tensor
    at_label: tl.tensor
    rival: tl.tensor
    at_rival: tl.tensor


@triton.jit
def _real_classes(z: tl.tensor, column: tl.tensor, row: Saved) -> tl.tensor:
    plain = tl.where(column == row.rival, row.at_rival, row.scale * exp(z - row.peak))
    return tl.where(column == row.label, row.at_label, plain)


@Kernel
def loss_gradient(
    logits: tl.tensor,
    gradient: tl.tensor,
    saved: tl.tensor,
    upstream: tl.tensor,
    rows: tl.int64,
    row_stride: tl.int64,
    stride: tl.int64,
    upstream_stride: tl.int64,
    columns: tl.int32,
    classes: tl.int32,
    blocks: tl.int32,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A program writes one of the `blocks` of its rows' bodies, and with the first their edges."""
    # The rows that the forward pass read last may still be in cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    row, live = program_rows(program // blocks, rows, ROWS)
    source, out, at = logits + row * row_stride, gradient + row * columns, saved + row
    body = body_of(out, classes, GROUP, BLOCK)

    factor = tl.load(upstream + row * upstream_stride) * get(saved, rows, FACTOR)
    scale = factor * get(at, rows, SCALE)
    # An ignored row may hold anything, so it is not read.
    read = (scale != 0)[:, None]
    each = Saved(
        tl.where(read, get(at, rows, PEAK)[:, None], 0.0),
        scale[:, None],
        tl.load(at + LABEL * rows)[:, None],
        (factor * get(at, rows, LABEL_GRADIENT))[:, None],
        tl.load(at + RIVAL * rows)[:, None],
        (factor * get(at, rows, RIVAL_GRADIENT))[:, None],
    )

    if BLOCK > 0:
        offset = program % blocks * BLOCK + tl.arange(0, BLOCK)
        inside = live[:, None] & (offset[None, :] < body.length[:, None])
        z = load(body_address(source, body, offset, stride, ALIGNED), inside & read)
        values = _real_classes(z, body.start[:, None] + offset[None, :], each)
        store(body_address(out, body, offset, 1, True), values, inside)
    if program % blocks == 0:
        column = edge_column(tl.arange(0, SLOTS)[None, :], body.start[:, None], body.length[:, None])
        on_edge = live[:, None] & (column < columns)
        edge = _real_classes(
            load(source[:, None] + column.to(tl.int64) * stride, on_edge & read), column, each
        )
        at_idk = (factor * get(at, rows, IDK_GRADIENT))[:, None]
        store(out[:, None] + column, tl.where(column == classes, at_idk, edge), on_edge)
