"""Choose thresholds for a target risk or coverage: one for all rows, or one for each class."""

import bisect
import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from socrates_fast.selection import limits
from socrates_fast.selection.fits import MAX_RISK, Cut, Fit, Target, UnreachableTarget
from socrates_fast.selection.outcomes import ACCEPTED, Outcomes
from socrates_fast.selection.positions import PositionSearch
from socrates_fast.selection.rows import RowSearch

Search = RowSearch | PositionSearch
_ROUND_DIGITS = (10, 12, 14, 16, 18, *range(20, 100, 5))
_ROUND_RISKS = [float(f"{digits}e{power}") for power in range(-8, -1) for digits in _ROUND_DIGITS] + [
    MAX_RISK
]


def fit_threshold(
    key: np.ndarray, correct: np.ndarray, *, risk: float | None, coverage: float | None, delta: float
) -> tuple[float, Fit]:
    """`fit_pooled` of independent rows. No key is NaN."""
    return fit_pooled(Outcomes(key, correct), Target.checked(risk, coverage, delta))


def fit_pooled(outcomes: Outcomes, target: Target) -> tuple[float, Fit]:
    """Return the threshold key, which accepts `key >= threshold`, and what it reaches."""
    search = search_for(outcomes)
    if (cut := _cut(search, target)) is None:
        raise _unreachable([search], outcomes, target, target.delta)
    return cut.threshold, _reached(outcomes, cut, target)


def fit_classes(
    outcomes: Outcomes, target: Target, classes: int
) -> tuple[list[float | None], list[Fit | None], Fit]:
    """Each predicted class's threshold key and fit, or None where it has none, and the pooled fit."""
    shared = target.shared_by(classes)
    groups = outcomes.by_class()
    keys: list[float | None] = [None] * classes
    fits: list[Fit | None] = [None] * classes
    for label, cut in class_cuts(groups, target, classes).items():
        keys[label] = cut.threshold
        fits[label] = _reached(groups[label], cut, shared)
    bounds = [fit.bound for fit in fits if fit is not None]
    if not bounds:
        raise _unreachable([*map(search_for, groups.values())], outcomes, target, shared.delta)
    pooled = _reached(outcomes.decided_by(keys), Cut(ACCEPTED, target.delta), target)
    # The pooled risk is a mean of the classes' risks, so the largest of their bounds holds for it.
    return keys, fits, replace(pooled, bound=max(bounds))


def class_cuts(groups: dict[int, Outcomes], target: Target, classes: int) -> dict[int, Cut]:
    """The cut of each class that meets the target."""
    cuts = {label: _cut(search_for(group), target.shared_by(classes)) for label, group in groups.items()}
    return {label: cut for label, cut in cuts.items() if cut is not None}


def search_for(outcomes: Outcomes) -> Search:
    return RowSearch(outcomes) if outcomes.samples is None else PositionSearch(outcomes)


def _cut(search: Search, target: Target) -> Cut | None:
    if target.coverage is not None:
        return Cut(search.cover(target.coverage), target.delta)
    assert target.risk is not None
    return search.certify(target.risk, target.delta)


def _reached(outcomes: Outcomes, cut: Cut, target: Target) -> Fit:
    accepted, errors = outcomes.counts_at(cut.threshold)
    samples = outcomes.samples
    return Fit(
        *target,
        level=cut.level,
        n=len(outcomes),
        accepted=int(accepted.sum()),
        errors=int(errors.sum()),
        coverage=float(accepted.sum() / len(outcomes)),
        risk=float(errors.sum() / accepted.sum()),
        bound=limits.upper_limit(accepted, errors, samples, cut.level),
        samples=samples.total if samples else None,
        coverage_interval=limits.interval(samples.sizes, accepted, samples, limits.COVERAGE_LEVEL)
        if samples
        else None,
    )


def _unreachable(
    searches: Collection[Search], outcomes: Outcomes, target: Target, delta: float
) -> UnreachableTarget:
    """Say what it would take for any of the `searches`, each at `delta`, to succeed."""
    risk = target.risk
    assert risk is not None
    unit = "rows" if outcomes.samples is None else "samples"
    shortfalls = (search.shortfall(risk, delta) for search in searches)
    reason, times = min(shortfalls, key=lambda shortfall: shortfall.times or math.inf)
    where = "" if delta == target.delta else " for every class. In the most promising one"
    sentences = [
        f"a risk of {risk:g} at delta {target.delta:g} is unreachable "
        f"with {outcomes.units} {unit}{where}: {reason}"
    ]
    more = None
    if times is None:
        sentences.append(f"More {unit} are unlikely to help; it takes a better model or score")
    else:
        more = max(math.ceil(outcomes.units * (times - 1) - 1e-6), 1)
        sentences.append(f"That makes about {outcomes.units + more} {unit} in all, {more} more")

    def certified(higher: float) -> bool:
        return any(search.certify(higher, delta) for search in searches)

    higher = [each for each in _ROUND_RISKS if each > risk]
    place = bisect.bisect_left(higher, True, key=certified)
    certifiable = higher[place] if place < len(higher) else None
    if certifiable is not None:
        sentences.append(f"These {unit} certify a risk of {certifiable:g}")
    return UnreachableTarget(". ".join(sentences), more, certifiable)
