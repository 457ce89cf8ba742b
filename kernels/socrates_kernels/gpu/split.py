"""A few very wide rows: `scan_parts` gives each part of a row a program, and the next kernel merges them."""

from typing import NamedTuple

import triton
import triton.language as tl

from socrates_kernels.gpu.arithmetic import INF, LOG2_E, finite, weighted
from socrates_kernels.gpu.labels import BatchTensors, order_labels
from socrates_kernels.gpu.launch import Int32, Int32s, Kernel
from socrates_kernels.gpu.rows import Layout, is_given, load_tile, row_address
from socrates_kernels.gpu.scan import NO_COLUMN, Scan, scan_rows

WORDS_PER_PART = len(Scan._fields)
TOP, SECOND, REST, SQUARES, PREDICTION, RIVAL, MEAN_GAP = map(tl.constexpr, range(WORDS_PER_PART))


class Parts(NamedTuple):
    """How each row is split, and the scans of its parts."""

    scans: Int32s  # By (field of a `Scan`, part, row).
    per_row: Int32
    width: Int32  # Of each but the last.


@Kernel
def scan_parts(
    first_program: tl.int32,
    logits: tl.tensor,
    layout: Layout,
    batch: BatchTensors,
    parts: Parts,
    inverse_temperature: tl.float32,
    TILE: tl.constexpr,
    WITH_MEAN_GAP: tl.constexpr,
) -> None:
    """Scan one part of one row. The batch's label, if it has any, is the column that cannot be the rival."""
    program = first_program + tl.program_id(0)
    part = program % parts.per_row
    row = (program // parts.per_row).to(tl.int64) + tl.arange(0, 1)
    address = row_address(logits, layout, row)
    avoid = tl.full((1,), -1, tl.int32)
    if is_given(batch.labels):
        label = tl.load(batch.labels + row)
        if is_given(batch.other):
            label, _ = order_labels(address, layout, label, tl.load(batch.other + row))
        avoid = tl.where((label >= 0) & (label < layout.classes), label, -1).to(tl.int32)

    first = part * parts.width
    width = tl.minimum(parts.width, layout.classes - first)
    s = scan_rows(address + first, width, 1, avoid - first, inverse_temperature, TILE, WITH_MEAN_GAP)
    at = parts.scans + part * layout.rows + row
    size = parts.per_row * layout.rows
    tl.store(at + size * TOP, s.top.to(tl.int32, bitcast=True))
    tl.store(at + size * SECOND, s.second.to(tl.int32, bitcast=True))
    tl.store(at + size * REST, s.rest.to(tl.int32, bitcast=True))
    tl.store(at + size * SQUARES, s.squares.to(tl.int32, bitcast=True))
    tl.store(at + size * PREDICTION, tl.where(s.prediction == NO_COLUMN, NO_COLUMN, s.prediction + first))
    tl.store(at + size * RIVAL, tl.where(s.rival == NO_COLUMN, NO_COLUMN, s.rival + first))
    tl.store(at + size * MEAN_GAP, s.mean_gap.to(tl.int32, bitcast=True))


@triton.jit
def merge_parts(
    parts: Parts,
    layout: Layout,
    row: tl.tensor,
    avoid: tl.tensor,
    inverse_temperature: tl.tensor,
    TILE: tl.constexpr,
    WITH_MEAN_GAP: tl.constexpr,
) -> Scan:
    """Combine the scans of each row's parts into the scan of the row."""
    scale = inverse_temperature * LOG2_E
    part = tl.arange(0, TILE.slots)[:, None] + tl.full(row.shape, 0, tl.int32)[None, :]
    exists = part < parts.per_row
    at = parts.scans.to(tl.pointer_type(tl.float32)) + part * layout.rows + row[None, :]
    size = parts.per_row * layout.rows

    tops = load_tile(at + size * TOP, exists)
    top = tl.max(tops, 0)
    winner = tl.min(tl.where(tops == top[None, :], part, parts.per_row - 1), 0)
    of_winner = parts.scans + winner * layout.rows + row
    prediction = tl.load(of_winner + size * PREDICTION)
    seconds = load_tile(at + size * SECOND, exists)
    candidates = tl.where(part == winner[None, :], seconds, tops)
    second = tl.max(candidates, 0)
    # In the part that holds the second logit, that is the first largest column other than the prediction.
    holder = tl.min(tl.where(candidates == second[None, :], part, parts.per_row - 1), 0)
    runner_up = tl.load(parts.scans + holder * layout.rows + row + size * RIVAL)
    rival = tl.where(prediction == avoid, tl.where(second > -INF, runner_up, NO_COLUMN), prediction)

    base = finite(second)[None, :]
    e = tl.where(part == winner[None, :], 0.0, tl.exp2((tops - base) * scale))
    carried = tl.exp2((seconds - base) * scale)
    rest = tl.sum(tl.where(exists, e + load_tile(at + size * REST, exists) * carried, 0.0), 0)
    squares = e * e + load_tile(at + size * SQUARES, exists) * carried * carried
    mean_gap = tl.full(row.shape, 0, tl.float32)
    if WITH_MEAN_GAP:
        width = tl.where(exists, tl.minimum(parts.width, layout.classes - part * parts.width), 0)
        gaps = load_tile(at + size * MEAN_GAP, exists) + (finite(top)[None, :] - tops)
        mean_gap = tl.sum(weighted(width / layout.classes, gaps), 0)
    return Scan(top, second, rest, tl.sum(tl.where(exists, squares, 0.0), 0), prediction, rival, mean_gap)
