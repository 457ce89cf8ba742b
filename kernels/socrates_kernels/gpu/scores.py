"""The metrics: `scan_logits` reads the logits, and `bin_rows` applies the per-row rule and fills the bins.

The two are apart because a scan wants few rows in a program, and the bins want many. A loss with a meter does
the scan itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from socrates_kernels import interface
from socrates_kernels.gpu.any_scan import idk_logit, label_logit, scan
from socrates_kernels.gpu.arithmetic import INF, exp, log1p, one_minus_exp, only_if
from socrates_kernels.gpu.bins import add_confidence, add_key, add_total
from socrates_kernels.gpu.launch import Float32, Float32s, Int32, Int64, Int64s, Kernel
from socrates_kernels.gpu.rows import Layout, is_given, program_rows, row_address
from socrates_kernels.gpu.split import Parts
from socrates_kernels.gpu.words import (
    IDK_LOGIT,
    LABEL_LOGIT,
    PREDICTION,
    REST,
    SECOND,
    SQUARES,
    TOP,
    Words,
    load_floats,
    load_integers,
    store_scan,
)

LAST_ROW = tl.constexpr(interface.LAST_ROW)
FLOAT_FIELDS = ("confidence", "confidence_key", "gap_key", "idk_key", "nll", "brier")


class TrueLabels(NamedTuple):
    """The labels that predictions are judged by, if there are any."""

    labels: Int64s
    ignores: Int32
    ignore_index: Int64
    first_row: (
        Int64  # Added to the number of a faulty row. With -1, faulty rows are skipped and not recorded.
    )


class Bins(NamedTuple):
    """An `interface.Tally`, as the kernel takes it."""

    words: Int64s
    bins: Int32
    resolution: Int32
    full: Int32
    edge_factor: Float32  # 1 + slack


class KeptFields(NamedTuple):
    """Bit i of `wanted` asks for the i-th of FLOAT_FIELDS. Those fill the lines of `fields`, in order."""

    fields: Float32s
    wanted: Int32


@Kernel
def scan_logits(
    first_program: tl.int32,
    logits: tl.tensor,
    layout: Layout,
    parts: Parts,
    truth: TrueLabels,
    scale: tl.float32,
    scanned: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Scan each row, for `bin_rows`. `scale` is 1 / temperature."""
    row, live = program_rows(first_program + tl.program_id(0), layout.rows, TILE)
    address = row_address(logits, layout, row)
    label = tl.load(truth.labels + row, only_if(is_given(truth.labels), live), other=-1)
    s = scan(address, layout, parts, row, label.to(tl.int32), False, scale, TILE, False)
    z_y = label_logit(address, layout, label, TILE)
    store_scan(Words(scanned + row, layout.rows, live), s, z_y, idk_logit(address, layout, live, TILE), TILE)


@triton.jit
def _record_first_fault(fault: tl.tensor, row: tl.tensor, faulty: tl.tensor) -> None:
    mark = tl.max(tl.where(faulty, LAST_ROW - row, 0))
    tl.atomic_max(fault, mark, mark > 0, sem="relaxed")


@triton.jit
def _store_if_wanted(
    at: tl.tensor, rows: tl.tensor, wanted: tl.tensor, values: tl.tensor, live: tl.tensor
) -> tl.tensor:
    tl.store(at, values, only_if(wanted != 0, live))
    return at + tl.where(wanted != 0, rows, 0)


@Kernel
def bin_rows(
    first_program: tl.int32,
    scanned: tl.tensor,
    layout: Layout,
    truth: TrueLabels,
    scale: tl.float32,
    tally: Bins,
    kept: KeptFields,
    TILE: tl.constexpr,
) -> None:
    """Turn each row's scan into its scores, store those that are wanted, and add the row to the tally."""
    row, live = program_rows(first_program + tl.program_id(0), layout.rows, TILE)
    words = Words(scanned + row, layout.rows, live)
    label = tl.load(truth.labels + row, only_if(is_given(truth.labels), live), other=0)
    top = load_floats(words, TOP, TILE)
    rest = load_floats(words, REST, TILE)
    z_y = load_floats(words, LABEL_LOGIT, TILE)
    z_u = load_floats(words, IDK_LOGIT, TILE)
    has_softmax = (tl.abs(top) < INF) & (rest == rest) & (z_u < INF)
    in_range = (label >= 0) & (label < layout.classes)
    not_ignored = live & ~only_if(truth.ignores != 0, label == truth.ignore_index)
    counted = not_ignored & has_softmax & in_range
    if truth.first_row >= 0:
        _record_first_fault(tally.words, truth.first_row + row, not_ignored & ~has_softmax)
        _record_first_fault(tally.words + 1, truth.first_row + row, not_ignored & ~in_range)

    correct = load_integers(words, PREDICTION, TILE) == label
    margin = (top - load_floats(words, SECOND, TILE)) * scale
    e_second = exp(-margin)
    one = tl.full(row.shape, 1.0, tl.float32)
    excess = rest * e_second
    confidence = tl.div_rn(one, 1 + excess)
    log_sum = log1p(excess)
    confidence_key = margin - tl.log(rest)
    gap_key = margin + tl.log(one_minus_exp(-margin) / (1 + rest))
    idk_key = (top - z_u) * scale + log_sum
    nll = (top - z_y) * scale + log_sum
    others = load_floats(words, SQUARES, TILE) * e_second * e_second
    q_y = exp((z_y - top) * scale) * confidence
    square = confidence * confidence
    brier = tl.where(z_y == top, (excess * excess + others) * square, (1 + others) * square + 1 - 2 * q_y)

    out = _store_if_wanted(kept.fields + row, layout.rows, kept.wanted & 1, confidence, live)
    out = _store_if_wanted(out, layout.rows, kept.wanted & 2, confidence_key, live)
    out = _store_if_wanted(out, layout.rows, kept.wanted & 4, gap_key, live)
    out = _store_if_wanted(out, layout.rows, kept.wanted & 8, idk_key, live)
    out = _store_if_wanted(out, layout.rows, kept.wanted & 16, nll, live)
    _store_if_wanted(out, layout.rows, kept.wanted & 32, brier, live)

    bins = tally.bins
    totals = (tally.words + 2).to(tl.pointer_type(tl.float64))
    counts = tally.words + 5 + 2 * bins
    if bins > 0:
        add_confidence(totals + 3, counts, bins, tally.edge_factor, confidence, correct, counted)
    if tally.full != 0:
        add_total(totals, nll, counted)
        add_total(totals + 1, brier, counted)
        if layout.idk != 0:
            lesser = exp(-tl.abs(top - z_u) * scale)
            idk_wins = z_u > top
            p_peak = tl.div_rn(one, 1 + lesser + tl.where(idk_wins, excess * lesser, excess))
            add_total(totals + 2, tl.where(idk_wins, p_peak, lesser * p_peak), counted)
            right = correct & ~idk_wins
            add_confidence(
                totals + 3 + bins, counts + 2 * bins, bins, tally.edge_factor, p_peak, right, counted
            )
    resolution = tally.resolution
    if resolution > 0:
        ranking = counts + 4 * bins
        add_key(ranking, resolution, confidence_key, correct, counted)
        add_key(ranking + 2 * resolution, resolution, gap_key, correct, counted)
        if layout.idk != 0:
            add_key(ranking + 4 * resolution, resolution, idk_key, correct, counted)
