"""The drawn gradient: a few exact entries of each row, and a systematic sample of the others.

A column's mass is exp(z - peak). One pass over a row sums the masses by segment. Each draw then finds its
segment by bisection, and reads only that one again. Segment 0 is the row's edges; the rest are its body.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from socrates_kernels import interface
from socrates_kernels.gpu.arithmetic import exp
from socrates_kernels.gpu.gradient import read_saved
from socrates_kernels.gpu.launch import Float32s, Float64s, Int32, Int32s, Kernel
from socrates_kernels.gpu.rows import Body, Layout, body_of, edge_column, load
from socrates_kernels.gpu.scan import NO_COLUMN
from socrates_kernels.gpu.words import OptionalLines

EXACT_ENTRIES = tl.constexpr(interface.EXACT_ENTRIES)
SEGMENT = tl.constexpr(64)  # columns
_SEGMENTS_AT_A_TIME = tl.constexpr(1024)
_DRAWS_AT_A_TIME = tl.constexpr(64)


class DrawnTensors(NamedTuple):
    """The types of an `interface.Drawn`."""

    columns: Int32s
    entries: Float32s  # Its `values`, a name that Triton's tuples have for themselves.
    floor: Float32s


class Sampling(NamedTuple):
    """What the draws need besides the logits and the saved words."""

    uniform: Float32s
    sums: Float64s  # Scratch memory, (rows, segments).
    segments: Int32
    draws: Int32


class Row(NamedTuple):
    """A program's row. Its label and `rival` have no mass, because their entries are exact."""

    address: tl.tensor
    classes: tl.tensor  # 0 if the row has no gradient, since an ignored row may hold anything.
    body: Body
    peak: tl.tensor
    label: tl.tensor
    rival: tl.tensor


@triton.jit
def _masses(row: Row, address: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    masses = exp(load(address, mask) - row.peak)
    return tl.where((column == row.label) | (column == row.rival), 0.0, masses)


@triton.jit
def _load_segment(row: Row, segment: tl.tensor, place: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The columns at these places of these segments, and their masses."""
    offset = (segment - 1) * SEGMENT + place
    column = tl.where(offset < row.body.length, row.body.start + offset, row.classes)
    column = tl.where(segment == 0, edge_column(place, row.body.start, row.body.length), column)
    return column, _masses(row, row.address + column, column, column < row.classes)


@triton.jit
def _sum_body(row: Row, sums: tl.tensor, segments: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Store the mass of each segment of the body. Returns the segment that holds the heaviest column."""
    LANES: tl.constexpr = TILE.block // SEGMENT
    most = tl.full((LANES,), 0, tl.float32)
    holder = tl.full((LANES,), 0, tl.int32)
    step = 0
    while step * LANES + 1 < segments:
        offset = step * TILE.block + tl.arange(0, TILE.block)
        address = tl.multiple_of(row.address + row.body.start + offset, 16)
        masses = _masses(row, address, row.body.start + offset, offset < row.body.length)
        masses = tl.reshape(masses, (LANES, SEGMENT))
        segment = step * LANES + 1 + tl.arange(0, LANES)
        tl.store(sums + segment, tl.sum(masses, 1).to(tl.float64), segment < segments)
        largest = tl.max(masses, 1)
        holder = tl.where(largest > most, segment, holder)
        most = tl.where(largest > most, largest, most)
        step += 1
    return tl.min(tl.where(most == tl.max(most), holder, NO_COLUMN))


@triton.jit
def _heaviest(row: Row, holder: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The heaviest column of the edges and of the segment `holder`, or NO_COLUMN, and its mass."""
    place = tl.arange(0, 2 * SEGMENT)
    column, masses = _load_segment(row, place // SEGMENT * holder, place % SEGMENT)
    most = tl.max(masses)
    return tl.min(tl.where((masses == most) & (masses > 0), column, NO_COLUMN)), most


@triton.jit
def _accumulate(row: Row, sums: tl.tensor, segments: tl.tensor, holder: tl.tensor) -> tl.tensor:
    """Turn the sums into running sums, and return the total. The edges and `holder` are summed anew."""
    place = tl.arange(0, SEGMENT)
    of_edges = tl.sum(_load_segment(row, 0 * holder, place)[1]).to(tl.float64)
    of_holder = tl.sum(_load_segment(row, holder, place)[1]).to(tl.float64)
    total = tl.full((), 0, tl.float64)
    first = 0
    while first < segments:
        segment = first + tl.arange(0, _SEGMENTS_AT_A_TIME)
        masses = tl.load(sums + segment, (segment > 0) & (segment < segments), other=0.0)
        masses = tl.where(segment == 0, of_edges, tl.where(segment == holder, of_holder, masses))
        tl.store(sums + segment, total + tl.cumsum(masses, 0), segment < segments)
        total += tl.sum(masses)
        first += _SEGMENTS_AT_A_TIME
    return total


@triton.jit
def _find_columns(row: Row, sums: tl.tensor, segments: tl.tensor, point: tl.tensor) -> tl.tensor:
    """The column in which each point of the running sum falls, or -1 if its segment has no mass."""
    segment = tl.full(point.shape, 0, tl.int32)
    span = segments
    while span > 1:
        half = span // 2
        segment += tl.where(tl.load(sums + segment + half - 1) <= point, half, 0)
        span -= half
    within = (point - tl.load(sums + segment - 1, segment > 0, other=0.0)).to(tl.float32)
    column, masses = _load_segment(row, segment[:, None], tl.arange(0, SEGMENT)[None, :])
    # Taking the last column that has begun keeps rounding from ever giving a masked one.
    begun = (masses > 0) & (tl.cumsum(masses, 1) - masses <= within[:, None])
    return tl.max(tl.where(begun, column, -1), 1)


@triton.jit
def _store_entry(
    out: DrawnTensors, slot: tl.tensor, column: tl.tensor, value: tl.tensor, is_used: tl.tensor
) -> None:
    tl.store(out.columns + slot, tl.where(is_used, column, 0))
    tl.store(out.entries + slot, tl.where(is_used, value, 0.0))


@Kernel
def draw_rows(
    first_program: tl.int32,
    logits: tl.tensor,
    layout: Layout,
    saved: tl.tensor,
    lines: OptionalLines,
    sampling: Sampling,
    out: DrawnTensors,
    TILE: tl.constexpr,
    SOFT: tl.constexpr,
) -> None:
    """Draw the gradient of one contiguous row. Its slots are the label, the rival, idk and then the draws."""
    number = (first_program + tl.program_id(0)).to(tl.int64)
    each = read_saved(saved, 1.0, layout.rows, lines, number, TILE, SOFT)
    address = logits + number * layout.row_stride
    classes = tl.where(each.scale != 0, layout.classes, 0)
    body = body_of(address, classes, TILE)
    sums = sampling.sums + number * sampling.segments

    row = Row(address, classes, body, each.peak, each.label, each.rival)
    holder = _sum_body(row, sums, sampling.segments, TILE)
    heaviest, mass = _heaviest(row, holder)
    # Few rules save a rival, and a shard may not hold it. The heaviest column then takes its place.
    has_rival = (each.rival >= 0) & (each.rival < layout.classes) & (each.rival != each.label)
    rival = tl.where(has_rival, each.rival, heaviest)
    row = Row(address, classes, body, each.peak, each.label, rival)
    tl.debug_barrier()
    spacing = _accumulate(row, sums, sampling.segments, holder) / sampling.draws
    tl.debug_barrier()

    # The caller adds the floor to every real column, so the exact entries come without it.
    slot = number * (sampling.draws + EXACT_ENTRIES)
    has_label = (each.label >= 0) & (each.label < layout.classes)
    at_rival = tl.where(has_rival, each.at_rival + each.floor, each.scale * mass)
    _store_entry(out, slot, each.label, each.at_label + each.floor, has_label)
    _store_entry(out, slot + 1, rival, at_rival, rival < layout.classes)
    _store_entry(out, slot + 2, layout.classes, each.at_idk, layout.idk != 0)
    tl.store(out.floor + number, 0 - each.floor)

    offset = tl.load(sampling.uniform + number).to(tl.float64)
    first = 0
    while first < sampling.draws:
        draw = first + tl.arange(0, _DRAWS_AT_A_TIME)
        column = _find_columns(row, sums, sampling.segments, (draw.to(tl.float64) + offset) * spacing)
        value = each.scale * tl.where(column >= 0, spacing.to(tl.float32), 0.0)
        tl.store(out.columns + slot + EXACT_ENTRIES + draw, tl.maximum(column, 0), draw < sampling.draws)
        tl.store(out.entries + slot + EXACT_ENTRIES + draw, value, draw < sampling.draws)
        first += _DRAWS_AT_A_TIME
