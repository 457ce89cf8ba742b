"""Adding a program's rows to a tally.

Values are rounded to multiples of 2^-24 first. Float64 adds those exactly, up to a total of 2^29, so the
order in which the programs' atomics arrive changes no bit. A program has at most 2048 rows, so that a count
fits 12 bits.
"""

import triton
import triton.language as tl

from socrates_kernels.interface import KEY_RANGE

KEY_LOW, KEY_HIGH = map(tl.constexpr, KEY_RANGE)
UNITS = tl.constexpr(2.0**24)


@triton.jit
def _in_units(values: tl.tensor) -> tl.tensor:
    return tl.floor(values.to(tl.float64) * UNITS + 0.5)


@triton.jit
def add_total(total: tl.tensor, values: tl.tensor, counted: tl.tensor) -> None:
    """Add the values of the rows that count to one float64 total."""
    tl.atomic_add(total, tl.sum(_in_units(tl.where(counted, values, 0.0))) / UNITS, sem="relaxed")


@triton.jit
def add_confidence(
    totals: tl.tensor,
    counts: tl.tensor,
    bins: tl.tensor,
    edge_factor: tl.tensor,
    confidence: tl.tensor,
    correct: tl.tensor,
    counted: tl.tensor,
) -> None:
    """Add rows to the calibration bins, with one reduction and three atomics for each bin that has any."""
    confidence = tl.where(counted, confidence, 0.0)
    size = tl.zeros_like(confidence) + bins
    edge = tl.floor(confidence * size + 0.5)
    place = edge.to(tl.int32) - tl.where(confidence > tl.div_rn(edge, size) * edge_factor, 0, 1)
    place = tl.where(counted, tl.minimum(tl.maximum(place, 0), bins - 1), bins)
    # One int64 sums three things: the confidence in 36 bits, then the wrong and the right rows in 12 each.
    packed = _in_units(confidence).to(tl.int64) + (tl.where(correct, 1 << 12, 1).to(tl.int64) << 36)

    current = tl.min(place)
    while current < bins:
        sums = tl.sum(tl.where(place == current, packed, 0))
        tl.atomic_add(totals + current, (sums & (2**36 - 1)).to(tl.float64) / UNITS, sem="relaxed")
        tl.atomic_add(counts + current, sums >> 36 & 4095, sem="relaxed")
        tl.atomic_add(counts + bins + current, sums >> 48, sem="relaxed")
        current = tl.min(tl.where(place > current, place, bins))


@triton.jit
def add_key(
    counts: tl.tensor, resolution: tl.tensor, key: tl.tensor, correct: tl.tensor, counted: tl.tensor
) -> None:
    """Add rows to the ranking bins. Rows seldom share one, so only the two open ends are summed first."""
    last = resolution - 1
    place = (tl.where(counted, key, 0.0).to(tl.float64) - KEY_LOW) * resolution / (KEY_HIGH - KEY_LOW)
    place = tl.minimum(tl.maximum(place, 0.0), last.to(tl.float64)).to(tl.int32)
    inner = (place > 0) & (place < last)
    one = tl.full(key.shape, 1, tl.int64)
    tl.atomic_add(counts + tl.where(correct, resolution, 0) + place, one, counted & inner, sem="relaxed")

    shift = tl.where(correct, 24, 0) + tl.where(place > 0, 12, 0)
    ends = tl.sum(tl.where(counted & ~inner, one << shift.to(tl.int64), 0))
    end = tl.arange(0, 4)
    rows = ends >> (12 * end).to(tl.int64) & 4095
    tl.atomic_add(counts + end // 2 * resolution + end % 2 * last, rows, rows > 0, sem="relaxed")
