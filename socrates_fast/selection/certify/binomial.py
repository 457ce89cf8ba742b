"""Exact binomial tests on independent rows that stay valid however many thresholds are tried."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import signal, special, stats

# Corners lie at every error count up to 50, then 2% apart, so their number grows with ln(rows).
_GROWTH = 1.02
_BISECTIONS = 8


@dataclass(frozen=True)
class Boundary:
    """The counts of right and wrong rows that certify a risk at any threshold.

    As a threshold falls, the counts (right, wrong) of the accepted rows walk across a lattice. The walk
    reaches corner j when it has at least `right[j]` right rows and at most `wrong[j]` wrong ones. The corners
    are those that pass an exact binomial test at `level`, which is the largest level at which a coin with
    error probability `risk` reaches any corner with probability at most delta.

    That coin is the worst case for every model. Place each wrong row on [0, P(wrong)] and each right row on
    [0, P(right)] by its rank, so that the rows are uniform on the two segments and a threshold accepts their
    prefixes x and y. Its true risk is x / (x + y). If that exceeds `risk`, shorten x until they are equal:
    this only drops wrong rows, so a corner that was reached is still reached. But along the ray
    x / (x + y) = risk, rows arrive as tosses of the coin. So the bound holds for all thresholds at once, with
    ties, with thresholds chosen from the data, and whether or not risk falls as the threshold rises.
    """

    level: float
    right: np.ndarray
    wrong: np.ndarray

    def certifies(self, right: np.ndarray, wrong: np.ndarray) -> np.ndarray:
        """Whether each pair of counts reaches a corner."""
        needed = np.append(self.right, np.inf)
        return right >= needed[np.searchsorted(self.wrong, wrong)]


def upper_bound(errors: int, rows: int, level: float) -> float:
    """The exact (Clopper-Pearson) upper limit of an error rate, too low with probability `level`."""
    return 1.0 if errors == rows else float(special.betainccinv(errors + 1, rows - errors, level))


def fewest_rows(rate: float, level: float) -> int:
    """The rows that it takes to certify `rate` even if none of them is wrong."""
    # The margin keeps a whole number, such as 2 at a rate of 0.5 and a level of 0.25, from rounding up.
    return math.ceil(math.log(level) / math.log1p(-rate) - 1e-9)


def corners(rows: int, risk: float, level: float) -> Boundary:
    """The corners within `rows` rows whose binomial p-value is at most `level`."""
    steps = math.ceil(math.log(rows + 1, _GROWTH))
    wrong = np.unique(np.floor(_GROWTH ** np.arange(steps + 1))).astype(np.int64) - 1
    wrong = wrong[wrong <= risk * rows]
    right = stats.nbinom.isf(level, wrong + 1, risk) + 1
    fits = right + wrong <= rows
    return Boundary(level, right[fits].astype(np.int64), wrong[fits])


def crossing_probability(boundary: Boundary, risk: float, negligible: float = 1e-18) -> float:
    """The chance that a coin with error probability `risk` reaches a corner.

    Tails of mass `negligible` are not followed, and count as having reached one.
    """
    # Of corners that need equally many right rows, the last contains the others.
    distinct = np.diff(boundary.right, append=np.inf) > 0
    right = boundary.right[distinct]
    wrong = boundary.wrong[distinct]
    if not len(right):
        return 0.0
    strides = np.diff(right, prepend=0)
    fewest = stats.nbinom.ppf(negligible, strides, 1 - risk).astype(np.int64)
    most = stats.nbinom.isf(negligible, strides, 1 - risk).astype(np.int64)
    ceilings = stats.nbinom.isf(negligible, right, 1 - risk).astype(np.int64)
    widths = most - fewest + 1
    errors = np.concatenate([np.arange(low, high + 1) for low, high in zip(fewest, most, strict=True)])
    steps = np.split(stats.nbinom.pmf(errors, np.repeat(strides, widths), 1 - risk), np.cumsum(widths)[:-1])

    # alive[i] is the chance of `first + i` errors so far, with no corner reached yet.
    alive = np.ones(1)
    first = 0
    reached = 3 * negligible * len(right)
    for step, low, allowed, ceiling in zip(steps, fewest, wrong, ceilings, strict=True):
        first += low
        alive = signal.convolve(alive, step)[: max(ceiling - first + 1, 0)]
        inside = max(allowed - first + 1, 0)
        reached += alive[:inside].sum()
        alive = alive[inside:]
        first += inside
        if not len(alive):
            break
    return float(reached)


@lru_cache(maxsize=1024)
def boundary(rows: int, risk: float, delta: float) -> Boundary:
    """The most generous corners that a coin at `risk` reaches in `rows` tosses with probability ≤ `delta`."""
    loosest = corners(rows, risk, delta)
    if len(loosest.right) <= 1:
        return loosest
    # Bonferroni's level is always valid, and the uncorrected one is the limit.
    valid = corners(rows, risk, delta / len(loosest.right))
    invalid = loosest
    for _ in range(_BISECTIONS):
        middle = corners(rows, risk, math.sqrt(valid.level * invalid.level))
        if crossing_probability(middle, risk, delta * 1e-7) <= delta:
            valid = middle
        else:
            invalid = middle
    return valid


def passing_rows(key: np.ndarray, correct: np.ndarray, start: int, risk: float, level: float) -> int:
    """The most rows k such that the top `start`, `start` + 1, …, k all pass, or 0. `key` is falling.

    This is fixed-sequence testing (Angelopoulos et al., 2021), whose level needs no correction. Ties are
    broken at random, so that true risk is continuous in the threshold. If it is too high at the start, the
    first test passes with probability at most `level`. If not, a false certificate must first pass the next
    threshold whose true risk equals the target, and the errors above that one are binomial at the target.
    """
    tie = np.cumsum(np.r_[False, key[1:] != key[:-1]])
    # Ties are shuffled from one fixed order, so that the order of the rows does not matter.
    correct = correct[np.argsort(2 * tie + correct, kind="stable")]
    shuffled = np.argsort(tie + np.random.default_rng(0).random(len(key)) / 2, kind="stable")
    wrong = np.flatnonzero(~correct[shuffled]) + 1

    # Only a wrong row can end the walk, so past the start only those are tested.
    rows = np.r_[start, wrong[wrong > start]]
    failed = rows[special.bdtr(np.searchsorted(wrong, rows, side="right"), rows, risk) > level]
    passed = int(failed[0]) - 1 if len(failed) else len(key)
    # The argument starts from the key of the row below the first test, so that row must pass too.
    return passed if passed > start else 0
