"""The end of a forward pass: reducing the loss, and storing the targets once every row has read its own."""

from typing import NamedTuple

import triton
import triton.language as tl

from socrates_kernels import interface
from socrates_kernels.gpu.labels import BatchTensors, target_slot
from socrates_kernels.gpu.launch import Float32s, Float64s, Int32s, Int64, Kernel
from socrates_kernels.gpu.rows import is_given, program_rows
from socrates_kernels.gpu.words import store_factor

MEAN = tl.constexpr(interface.MEAN)
NONE = tl.constexpr(interface.NONE)


class Results(NamedTuple):
    """What a forward pass writes. `moved` and `sums` are those of an `interface.Pending`."""

    loss: Float32s
    saved: Int32s
    moved: Float32s
    sums: Float64s
    scanned: Int32s


class Counts(NamedTuple):
    """A sample has `span` partial means, each over `counts` positions. With no counts, each is of one."""

    counts: Float32s
    span: Int64


@triton.jit
def reduce_loss(out: Results, reduction: tl.tensor, total: tl.tensor, weight: tl.tensor) -> None:
    """Store the reduced loss and its factor. With NONE, a row out of range makes only its own loss NaN."""
    factor = tl.where(reduction == MEAN, tl.where(weight == 0, 0.0, 1 / weight), 1.0)
    factor = tl.where(reduction == NONE, 1.0, tl.where(weight == weight, factor, weight))
    store_factor(out.saved, factor.to(tl.float32))
    tl.store(out.loss, (total * factor).to(tl.float32), reduction != NONE)


@Kernel
def commit_loss(
    first_program: tl.int32,
    sums: tl.tensor,
    parts: tl.int64,
    batch: BatchTensors,
    samples: tl.int64,
    num_targets: tl.int64,
    reduction: tl.int32,
    out: Results,
    TILE: tl.constexpr,
) -> None:
    """Every program adds all the sums, in one fixed order, and stores its share of the samples' targets."""
    program = first_program + tl.program_id(0)
    totals = tl.full((TILE.rows,), 0, tl.float64)
    weights = tl.full((TILE.rows,), 0, tl.float64)
    first = tl.zeros((), tl.int64)
    while first < parts:
        part = first + tl.arange(0, TILE.rows)
        totals += tl.load(sums + 2 * part, part < parts, other=0.0)
        weights += tl.load(sums + 2 * part + 1, part < parts, other=0.0)
        first += TILE.rows
    total = tl.sum(totals)
    weight = tl.sum(weights)
    if program == 0:
        reduce_loss(out, reduction, total, weight)

    block = program
    while (block.to(tl.int64) * TILE.rows < samples) & (weight == weight):
        sample, live = program_rows(block, samples, TILE)
        t = tl.load(out.moved + sample)
        slot = target_slot(batch, sample)
        tl.store(batch.targets + slot, t, live & (t == t) & (slot >= 0) & (slot < num_targets))
        block += tl.num_programs(0)


@Kernel
def average_spans(
    first_program: tl.int32,
    values: tl.tensor,
    source: Counts,
    merged: tl.tensor,
    out: Counts,
    samples: tl.int64,
    TILE: tl.constexpr,
) -> None:
    """Merge each block of a sample's means into one. Repeated, that gives its mean in a fixed order."""
    piece, live = program_rows(first_program + tl.program_id(0), samples * out.span, TILE)
    position = (piece % out.span * TILE.block)[:, None] + tl.arange(0, TILE.block)[None, :]
    offset = (piece // out.span * source.span)[:, None] + position
    means = tl.load(values + offset, position < source.span, other=float("nan"))
    counts = tl.where(means == means, 1.0, 0.0)
    if is_given(source.counts):
        counts = tl.load(source.counts + offset, position < source.span, other=0.0)
    count = tl.sum(counts.to(tl.float64), 1)
    total = tl.sum(tl.where(means == means, means, 0.0).to(tl.float64) * counts, 1)
    tl.store(merged + piece, (total / count).to(tl.float32), live)
    tl.store(out.counts + piece, count.to(tl.float32), live)
