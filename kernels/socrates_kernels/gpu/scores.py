"""The metrics: `scan_logits` reads the logits, and `tally_rows` applies the per-row rule and fills the bins.

The two are apart because a scan wants few rows in a program, and the bins want many. A loss with a meter does
the scan itself.
"""

import triton
import triton.language as tl

from socrates_kernels import interface
from socrates_kernels.gpu.arithmetic import INF, exp, log1p, one_minus_exp, only_if
from socrates_kernels.gpu.bins import add_confidence, add_key, add_total
from socrates_kernels.gpu.launch import Kernel
from socrates_kernels.gpu.planes import (
    IDK_LOGIT,
    LABEL_LOGIT,
    PREDICTION,
    REST,
    SECOND,
    SQUARES,
    TOP,
    get,
    put_scan,
)
from socrates_kernels.gpu.rows import load, program_rows
from socrates_kernels.gpu.scan import scan_rows

LAST_ROW = tl.constexpr(interface.LAST_ROW)
# What `labels` is: absent, to be checked, or a loss's, whose ignored and faulty rows are left out.
UNLABELLED, CHECKED, LENIENT = map(tl.constexpr, range(3))
# Bit i of `keep` asks for the i-th of these.
FLOAT_FIELDS: tuple[interface.Field, ...] = (
    "confidence",
    "confidence_key",
    "gap_key",
    "idk_key",
    "nll",
    "brier",
)


@Kernel
def scan_logits(
    logits: tl.tensor,
    labels: tl.tensor,
    scanned: tl.tensor,
    rows: tl.int64,
    row_stride: tl.int64,
    stride: tl.int64,
    classes: tl.int32,
    idk: tl.int32,
    mode: tl.int32,
    scale: tl.float32,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    row, live = program_rows(tl.program_id(0), rows, ROWS)
    address, label = (
        logits + row * row_stride,
        tl.load(labels + row, only_if(mode != UNLABELLED, live), other=-1),
    )
    s = scan_rows(
        address, classes, stride, tl.full((ROWS,), -1, tl.int32), scale, GROUP, BLOCK, SLOTS, ALIGNED
    )
    z_y = load(address + label * stride, (label >= 0) & (label < classes))
    z_u = load(address + classes.to(tl.int64) * stride, only_if(idk != 0, live))
    put_scan(scanned + row, rows, s, z_y, z_u, live)


@triton.jit
def _mark_first(fault: tl.tensor, row: tl.tensor, faulty: tl.tensor) -> None:
    mark = tl.max(tl.where(faulty, LAST_ROW - row, 0))
    tl.atomic_max(fault, mark, mark > 0, sem="relaxed")


@triton.jit
def _keep(at: tl.tensor, rows: tl.tensor, wanted: tl.tensor, values: tl.tensor, live: tl.tensor) -> tl.tensor:
    tl.store(at, values, only_if(wanted != 0, live))
    return at + tl.where(wanted != 0, rows, 0)


@Kernel
def tally_rows(
    scanned: tl.tensor,
    labels: tl.tensor,
    words: tl.tensor,
    fields: tl.tensor,
    rows: tl.int64,
    first_row: tl.int64,
    ignore_index: tl.int64,
    classes: tl.int32,
    idk: tl.int32,
    mode: tl.int32,
    keep: tl.int32,
    bins: tl.int32,
    resolution: tl.int32,
    full: tl.int32,
    widened: tl.float32,
    scale: tl.float32,
    ROWS: tl.constexpr,
) -> None:
    row, live = program_rows(tl.program_id(0), rows, ROWS)
    at, label = scanned + row, tl.load(labels + row, only_if(mode != UNLABELLED, live), other=0)
    top, rest = get(at, rows, TOP), get(at, rows, REST)
    z_y, z_u = get(at, rows, LABEL_LOGIT), get(at, rows, IDK_LOGIT)
    has_softmax = (tl.abs(top) < INF) & (rest == rest) & (z_u < INF)
    in_range = (label >= 0) & (label < classes)
    counted = live & has_softmax & in_range & ~only_if(mode == LENIENT, label == ignore_index)
    if mode != LENIENT:
        _mark_first(words, first_row + row, live & ~has_softmax)
        _mark_first(words + 1, first_row + row, live & ~in_range)

    correct = tl.load(at + PREDICTION * rows) == label
    margin = (top - get(at, rows, SECOND)) * scale
    e_second, one = exp(-margin), tl.full((ROWS,), 1.0, tl.float32)
    excess = rest * e_second
    confidence, log_sum = tl.div_rn(one, 1 + excess), log1p(excess)
    confidence_key = margin - tl.log(rest)
    gap_key = margin + tl.log(one_minus_exp(-margin) / (1 + rest))
    idk_key, nll = (top - z_u) * scale + log_sum, (top - z_y) * scale + log_sum
    others, q_y = get(at, rows, SQUARES) * e_second * e_second, exp((z_y - top) * scale) * confidence
    square = confidence * confidence
    brier = tl.where(z_y == top, (excess * excess + others) * square, (1 + others) * square + 1 - 2 * q_y)

    out = _keep(fields + row, rows, keep & 1, confidence, live)
    out = _keep(out, rows, keep & 2, confidence_key, live)
    out = _keep(out, rows, keep & 4, gap_key, live)
    out = _keep(out, rows, keep & 8, idk_key, live)
    out = _keep(out, rows, keep & 16, nll, live)
    _keep(out, rows, keep & 32, brier, live)

    totals, counts = (words + 2).to(tl.pointer_type(tl.float64)), words + 5 + 2 * bins
    if bins > 0:
        add_confidence(totals + 3, counts, bins, widened, confidence, correct, counted)
    if full != 0:
        add_total(totals, nll, counted)
        add_total(totals + 1, brier, counted)
        if idk != 0:
            lesser, idk_wins = exp(-tl.abs(top - z_u) * scale), z_u > top
            p_peak = tl.div_rn(one, 1 + lesser + tl.where(idk_wins, excess * lesser, excess))
            add_total(totals + 2, tl.where(idk_wins, p_peak, lesser * p_peak), counted)
            right = correct & ~idk_wins
            add_confidence(totals + 3 + bins, counts + 2 * bins, bins, widened, p_peak, right, counted)
    if resolution > 0:
        ranking = counts + 4 * bins
        add_key(ranking, resolution, confidence_key, correct, counted)
        add_key(ranking + 2 * resolution, resolution, gap_key, correct, counted)
        if idk != 0:
            add_key(ranking + 4 * resolution, resolution, idk_key, correct, counted)
