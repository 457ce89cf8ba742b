"""Limits of a rate: exact binomial ones for independent rows, and by betting for samples of positions."""

import numpy as np

from socrates_fast.selection import betting
from socrates_fast.selection.boundary import upper_bound
from socrates_fast.selection.outcomes import Samples

AUDIT_LEVEL = 0.01
# A false alarm on the coverage of positions needs one of four limits to fail: the fit's or the audit's.
COVERAGE_LEVEL = AUDIT_LEVEL / 4


def upper_limit(trials: np.ndarray, events: np.ndarray, samples: Samples | None, level: float) -> float:
    """An upper limit of the rate of events among trials, which is too low with probability `level`."""
    if samples is None:
        return upper_bound(int(events.sum()), int(trials.sum()), level)
    return betting.upper_limit(trials, events, samples, level)


def interval(
    trials: np.ndarray, events: np.ndarray, samples: Samples | None, level: float
) -> tuple[float, float]:
    """Both limits, each at `level`."""
    return 1 - upper_limit(trials, trials - events, samples, level), upper_limit(
        trials, events, samples, level
    )
