"""Where a threshold may lie among ranked keys."""

import math

import numpy as np

# Keys this close, relative to their size, differ only by float32 rounding. No threshold parts them.
_ROUNDING = 4e-6


def possible_cuts(key: np.ndarray) -> np.ndarray:
    """The numbers of rows that a threshold may accept, given falling float64 keys."""
    # asinh is linear near 0 and logarithmic beyond, so its steps are absolute and then relative.
    place = np.arcsinh(key).clip(-1e3, 1e3) / _ROUNDING
    apart = place[:-1] - place[1:] > 1
    # Among millions of rows nearly all neighbours are that close, so a long run of them is cut now and then.
    run_start = np.minimum.accumulate(np.where(np.r_[True, apart], place, np.inf))
    apart |= np.diff((run_start - place) // 25) > 0
    return np.append(np.flatnonzero(apart) + 1, len(key))


def threshold_after(key: np.ndarray, rows: int) -> float:
    """The threshold that accepts the first `rows` of these falling keys: midway to the next one."""
    if rows == len(key):
        return -math.inf
    above = float(key[rows - 1])
    below = float(key[rows])
    if math.isinf(above):
        return 0.0 if math.isinf(below) else below + max(1.0, abs(below))
    return above - max(1.0, abs(above)) if math.isinf(below) else (above + below) / 2
