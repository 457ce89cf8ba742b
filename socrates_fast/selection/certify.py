"""Choose a threshold on ranking keys for a target risk or coverage."""

import math
from dataclasses import dataclass

import numpy as np

from socrates_fast.metrics import rows_for

MIN_DELTA, MIN_RISK, MAX_RISK = 1e-6, 1e-7, 0.99
# Keys this close, relative to their size, differ only by float32 rounding. No threshold parts them.
_ROUNDING = 4e-6
# The share of delta that stays with the boundary when the fixed sequence runs too.
_BOUNDARY_SHARE = 0.1


class UnreachableTarget(ValueError):
    """No threshold can be certified for the target risk on these rows."""


@dataclass(frozen=True)
class Fit:
    """What a threshold was asked for, and what it reached on the rows that it was fitted to.

    `bound` is the exact binomial upper limit of the risk at `level`. For a risk target, that is the level of
    the test that certified the threshold; for a coverage target it is `delta` itself.
    """

    target_risk: float | None
    target_coverage: float | None
    delta: float
    level: float
    n: int
    accepted: int
    errors: int
    coverage: float
    risk: float
    bound: float


def check_target(risk: float | None, coverage: float | None, delta: float) -> None:
    """Refuse anything but one target, in range."""
    if (risk is None) == (coverage is None):
        raise ValueError("give exactly one target: risk or coverage")
    if risk is not None and not MIN_RISK <= risk <= MAX_RISK:
        raise ValueError(
            f"risk is {risk}; it must be a fraction in [{MIN_RISK}, {MAX_RISK}], such as 0.02 for 2%"
        )
    if coverage is not None and not 0 < coverage <= 1:
        raise ValueError(f"coverage is {coverage}; it must be a fraction in (0, 1], such as 0.8 for 80%")
    if not MIN_DELTA <= delta <= 0.5:
        raise ValueError(f"delta is {delta}; it must be in [{MIN_DELTA}, 0.5], such as 0.05 for 95%")


def fit_threshold(
    key: np.ndarray, correct: np.ndarray, *, risk: float | None, coverage: float | None, delta: float
) -> tuple[float, Fit]:
    """Return the threshold key, which accepts `key >= threshold`, and what it reaches. No key is NaN."""
    # SciPy's statistics take a second to import, which a selector in production should not pay.
    from socrates_fast.selection.boundary import upper_bound

    check_target(risk, coverage, delta)
    # A NumPy or torch scalar would not go into JSON.
    risk, coverage, delta = risk and float(risk), coverage and float(coverage), float(delta)
    n, order = len(key), np.argsort(-key)
    key, correct = key[order], correct[order]
    cuts = _cuts(key)
    if risk is not None:
        rows, level = _certify(key, correct, cuts, risk, delta)
    elif coverage is not None:
        rows, level = int(cuts[np.searchsorted(cuts, rows_for(n, coverage))]), delta

    wrong = int((~correct[:rows]).sum())
    bound = upper_bound(wrong, rows, level)
    fit = Fit(risk, coverage, delta, level, n, rows, wrong, rows / n, wrong / rows, bound)
    return (-math.inf if rows == n else _between(float(key[rows - 1]), float(key[rows]))), fit


def _cuts(key: np.ndarray) -> np.ndarray:
    """The numbers of rows that a threshold may accept, given falling keys."""
    # asinh is linear near 0 and logarithmic beyond, so its steps are absolute and then relative.
    place = np.arcsinh(key).clip(-1e3, 1e3) / _ROUNDING
    apart = place[:-1] - place[1:] > 1
    # Among millions of rows nearly all neighbours are that close, so a long run of them is cut now and then.
    run_start = np.minimum.accumulate(np.where(np.r_[True, apart], place, np.inf))
    apart |= np.diff((run_start - place) // 25) > 0
    return np.append(np.flatnonzero(apart) + 1, len(key))


def _certify(
    key: np.ndarray, correct: np.ndarray, cuts: np.ndarray, risk: float, delta: float
) -> tuple[int, float]:
    """The largest certified cut, and the level of the test that certified it.

    Two tests share delta. The fixed sequence pays nothing for the search, but finds nothing if its first rows
    fail. The boundary tries every threshold, at a lower level.
    """
    from socrates_fast.selection.boundary import boundary
    from socrates_fast.selection.sequence import passing_rows

    n, errors = len(key), np.cumsum(~correct)[cuts - 1]
    # With fewer than 15 errors expected at the target, one unlucky row would end the sequence.
    start = max(n / 10, 15 / risk)
    rows, level = 0, (1 - _BOUNDARY_SHARE) * delta if start <= n / 4 else 0.0
    if level:
        passed = passing_rows(key, correct, math.ceil(start), risk, level)
        rows = int(cuts[(cuts > math.ceil(start)) & (cuts <= passed)].max(initial=0))
    corners = boundary(n, risk, delta - level)
    if (reached := int(cuts[corners.certifies(cuts - errors, errors)].max(initial=0))) > rows:
        return reached, corners.level
    if not rows:
        raise UnreachableTarget(_why_unreachable(cuts, errors, risk, delta, corners.level))
    return rows, level


def _between(above: float, below: float) -> float:
    if math.isinf(above):
        return 0.0 if math.isinf(below) else below + max(1.0, abs(below))
    return above - max(1.0, abs(above)) if math.isinf(below) else (above + below) / 2


def _why_unreachable(
    accepted: np.ndarray, errors: np.ndarray, risk: float, delta: float, level: float
) -> str:
    from socrates_fast.selection.boundary import upper_bound

    n = int(accepted[-1])
    head = f"a risk of {risk:g} at delta {delta:g} is unreachable with {n} rows"
    fewest = math.ceil(math.log(delta) / math.log1p(-risk))
    if n < fewest:
        return (
            f"{head}: even with no errors it takes about {fewest} accepted rows. "
            "Use more rows, or raise the risk or delta"
        )
    # Wilson's limit finds the most promising threshold without a beta quantile for every row.
    z2 = -2 * math.log(level)
    wilson = (errors + z2 / 2 + np.sqrt(z2 * (errors * (1 - errors / accepted) + z2 / 4))) / (accepted + z2)
    rows, wrong = int(accepted[wilson.argmin()]), int(errors[wilson.argmin()])
    rate = wrong / rows
    best = (
        f"{head}: the best threshold accepts {rows} rows with {wrong} wrong ({rate:.2%}), "
        f"which bounds the risk only by {upper_bound(wrong, rows, level):.3g}"
    )
    if rate >= risk:
        return f"{best}. Raise the risk, or use a better model or score"
    needed = rows + 1
    while needed < 1e12 and upper_bound(round(rate * needed), needed, level) > risk:
        needed = math.ceil(needed * 1.05)
    total = math.ceil(n * needed / rows)
    return f"{best}. At that error rate it takes about {total} rows in all; use more rows, or raise the risk"
