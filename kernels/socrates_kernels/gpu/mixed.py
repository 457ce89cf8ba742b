"""Mixed labels: finding their floor and peaks, and blending the terms of a row that has soft labels."""

from typing import NamedTuple

import triton
import triton.language as tl

from socrates_kernels import interface
from socrates_kernels.gpu.arithmetic import INF, weighted
from socrates_kernels.gpu.labels import Labels
from socrates_kernels.gpu.launch import Float32s, Int64s, Kernel
from socrates_kernels.gpu.rows import Layout, load_block, load_column, load_idk, program_rows, row_address
from socrates_kernels.gpu.rules import Probabilities, Probability, Terms
from socrates_kernels.gpu.scan import NO_COLUMN, Scan

FLAT = tl.constexpr(interface.FLAT)
SUM_TOLERANCE = tl.constexpr(interface.SUM_TOLERANCE)


class MixedTensors(NamedTuple):
    """The types of an `interface.Mixed`."""

    labels: Int64s
    other: Int64s
    shares: Float32s


@Kernel
def find_peaks(
    first_program: tl.int32, weights: tl.tensor, layout: Layout, out: MixedTensors, TILE: tl.constexpr
) -> None:
    """Read mixed labels. One pass finds each row's least entry, and a second the entries above it."""
    row, live = program_rows(first_program + tl.program_id(0), layout.rows, TILE)
    address = row_address(weights, layout, row)
    lows = tl.full((TILE.rows, TILE.block), INF, tl.float32)
    sums = tl.full((TILE.rows, TILE.block), 0, tl.float32)
    first = 0
    while first < layout.classes:
        column, w = load_block(address, layout, first, TILE)
        lows = tl.where(column < layout.classes, tl.minimum(lows, w), lows)
        sums += tl.where(column < layout.classes, w, 0.0)
        first += TILE.block
    least = tl.min(lows, 1)
    floor = tl.where(layout.classes > 2, least, 0.0)

    counts = tl.full((TILE.rows, TILE.block), 0, tl.int32)
    lefts = counts + NO_COLUMN
    rights = counts - 1
    first = 0
    while first < layout.classes:
        column, w = load_block(address, layout, first, TILE)
        is_peak = w - floor[:, None] > floor[:, None] * FLAT
        counts += is_peak.to(tl.int32)
        lefts = tl.where(is_peak, tl.minimum(lefts, column), lefts)
        rights = tl.where(is_peak, column, rights)
        first += TILE.block
    peaks = tl.sum(counts, 1)
    left = tl.min(lefts, 1)
    right = tl.where(peaks == 2, tl.max(rights, 1), -1)

    w_left = load_column(address, layout, left)
    w_right = load_column(address, layout, right)
    highest = tl.maximum(w_left, w_right)
    w_idk = tl.where(layout.idk != 0, load_idk(address, layout, live), 0.0)
    valid = (peaks >= 1) & (peaks <= 2) & (tl.abs(tl.sum(sums, 1) + w_idk - 1) <= SUM_TOLERANCE)
    valid &= (w_idk >= 0) & (w_idk <= least * (1 + FLAT)) & (w_idk < highest)

    higher = highest - floor
    lower = tl.where(peaks == 2, tl.minimum(w_left, w_right) - floor, 0.0)
    epsilon = floor * layout.classes
    total = higher + lower + epsilon
    tl.store(out.labels + row, tl.where(valid, tl.where(w_right > w_left, right, left), -1), live)
    tl.store(out.other + row, tl.where(valid, tl.where(w_right > w_left, left, right), -1), live)
    tl.store(out.shares + 3 * row, tl.where(valid, tl.div_rn(higher, total), 0.0), live)
    tl.store(out.shares + 3 * row + 1, tl.where(valid, tl.div_rn(lower, total), 0.0), live)
    tl.store(out.shares + 3 * row + 2, tl.where(valid, tl.div_rn(epsilon, total), 0.0), live)


@triton.jit
def _smoothing_at(column: Probability, epsilon: tl.tensor, classes: tl.tensor) -> tl.tensor:
    """epsilon (p - 1/c), which with one class would cancel."""
    return epsilon * ((classes - 1) * column.p - column.complement) / classes


@triton.jit
def smooth(terms: Terms, p: Probabilities, s: Scan, labels: Labels, classes: tl.tensor) -> Terms:
    """share L(y) + epsilon S. Each real column's gradient then has -epsilon / c beside its multiple of p."""
    S = s.mean_gap + (p.peak - s.top) + p.log_sum
    return Terms(
        weighted(labels.share, terms.loss) + weighted(labels.epsilon, S),
        weighted(labels.share, terms.total) - labels.epsilon,
        weighted(labels.share, terms.at_y) + _smoothing_at(p.y, labels.epsilon, classes),
        weighted(labels.share, terms.at_u) + labels.epsilon * p.u.p,
        weighted(labels.share, terms.at_k) + _smoothing_at(p.k, labels.epsilon, classes),
    )


@triton.jit
def add_other(
    terms: Terms,
    other: Terms,
    p: Probabilities,
    p_other: Probability,
    s: Scan,
    labels: Labels,
    classes: tl.tensor,
) -> tuple[Terms, tl.tensor]:
    """Add other_share L(other) to smoothed terms. Also returns the gradient at the other label.

    The other's rival is y if that is the prediction, and else y's rival.
    """
    y_predicted = s.prediction == labels.y
    at_other = tl.where(
        s.rival == labels.other,
        terms.at_k,
        _smoothing_at(p_other, labels.epsilon, classes) - (terms.total + labels.epsilon) * p_other.p,
    )
    blend = Terms(
        terms.loss + weighted(labels.other_share, other.loss),
        terms.total + weighted(labels.other_share, other.total),
        terms.at_y + weighted(labels.other_share, tl.where(y_predicted, other.at_k, -other.total * p.y.p)),
        terms.at_u + weighted(labels.other_share, other.at_u),
        terms.at_k + weighted(labels.other_share, tl.where(y_predicted, -other.total * p.k.p, other.at_k)),
    )
    return blend, at_other + weighted(labels.other_share, other.at_y)
