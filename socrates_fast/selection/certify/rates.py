"""Tests and limits of a rate: exact binomial ones for independent rows, and by betting for positions."""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from socrates_fast.selection.certify import betting
from socrates_fast.selection.certify.binomial import upper_bound
from socrates_fast.selection.outcomes import Outcomes, Samples

ALARM_LEVEL = 0.01
# A false alarm on the coverage of positions needs one of four limits to fail: the fit's two or the audit's.
COVERAGE_LEVEL = ALARM_LEVEL / 4
_EDGE = 1e-12


class Rate(NamedTuple):
    """Events among trials, with an entry for each of the `samples`, or one entry for all independent rows."""

    trials: np.ndarray
    events: np.ndarray
    samples: Samples | None = None

    @property
    def observed(self) -> float | None:
        """The share of the trials that are events, or None without trials."""
        return float(self.events.sum() / self.trials.sum()) if self.trials.any() else None

    @property
    def complement(self) -> "Rate":
        """The rate of the trials that are no events."""
        return self._replace(events=self.trials - self.events)

    def is_below(self, rate: float, level: float) -> bool:
        """Whether a one-sided test at `level` shows the true rate to be below `rate`."""
        if self.samples is None:
            return bool(special.bdtr(self.events.sum(), self.trials.sum(), rate) <= level)
        return self._spare_evidence(rate, level) >= 0

    def upper_limit(self, level: float) -> float:
        """An upper limit of the true rate, which is too low with probability `level`."""
        if self.samples is None:
            return upper_bound(int(self.events.sum()), int(self.trials.sum()), level)
        if not self.is_below(1 - _EDGE, level):
            return 1.0
        return optimize.brentq(self._spare_evidence, _EDGE, 1 - _EDGE, args=(level,))

    def interval(self, level: float) -> tuple[float, float]:
        """The lower and the upper limit, each at `level`."""
        return 1 - self.complement.upper_limit(level), self.upper_limit(level)

    def _spare_evidence(self, rate: float, level: float) -> float:
        assert self.samples is not None
        wealths = betting.log_wealths(self.trials, self.events, rate, self.samples)
        return float(betting.evidence(wealths)) + math.log(level)


def coverage_of(decided: Outcomes) -> Rate:
    """The accepted rows among all rows."""
    return Rate(decided.sizes, decided.count(decided.accepted), decided.samples)


def risk_of(decided: Outcomes) -> Rate:
    """The errors among the accepted rows."""
    errors = decided.count(decided.accepted & ~decided.correct)
    return Rate(decided.count(decided.accepted), errors, decided.samples)


def miss_of(decided: Outcomes) -> Rate:
    """The rows whose set lacks their class. Of positions, each sample is one trial, which fails in part."""
    misses = decided.count(decided.missed)
    if decided.samples is None:
        return Rate(decided.sizes, misses)
    ones = np.ones_like(misses)
    return Rate(ones, misses / decided.sizes, Samples(len(ones), 1, ones))
