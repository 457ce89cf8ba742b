"""Tests of a pooled rate with the sample as the unit, by betting (Waudby-Smith and Ramdas, 2024).

Sample i has a_i trials among its P positions, and e_i events among those: accepted rows and errors, say.
Then x_i = (r·a_i − e_i) / P is at least −(1 − r), and its mean is at most 0 if the pooled rate is r or more.
So for any fixed bet λ in [0, 1 / (1 − r)), the wealth Π(1 + λ·x_i) has a mean of at most 1, as has an average
of such wealths. It reaches 1 / δ with probability at most δ, however the positions of a sample depend on
each other.
"""

import math

import numpy as np

from socrates_fast.selection.outcomes import Samples

# The best bet is inversely proportional to the spread of x. The first bet suits the widest spread, that of
# samples whose positions are all right or all wrong. Each further one suits a third of the spread before it.
_BET_SCALES = 3.0 ** np.arange(5)
# The largest bet loses this share of its wealth on a sample that is wrong throughout.
_LARGEST_STAKE = 0.98
_FACTORS_PER_LOG = 16


def log_wealths(trials: np.ndarray, events: np.ndarray, rate: float, samples: Samples) -> np.ndarray:
    """Each bet's log-wealth, summed over the samples along the first axis. Those of further samples add."""
    gain = (rate * trials - events) / (samples.positions * (1 - rate))
    # Logarithms are slow, so each is taken of a product of several factors, too few to overflow.
    groups = np.zeros((_FACTORS_PER_LOG, -(-len(gain) // _FACTORS_PER_LOG), *gain.shape[1:]))
    groups.reshape(-1, *gain.shape[1:])[: len(gain)] = gain
    return np.array([np.log((stake * groups + 1).prod(0)).sum(0) for stake in _stakes(rate, samples.total)])


def evidence(wealths: np.ndarray) -> np.ndarray:
    """The logarithm of the bets' average wealth. The test passes at level δ where it reaches −ln δ."""
    return np.logaddexp.reduce(wealths, axis=0) - math.log(len(wealths))


def flawless_evidence(samples: int, rate: float) -> float:
    """The `evidence` of so many full samples without any event."""
    return float(evidence(samples * np.log1p(_stakes(rate, samples) * rate / (1 - rate))))


def _stakes(rate: float, samples: int) -> np.ndarray:
    # Tuned for a level of 5%, with 2 ln 20 ≈ 6. They depend on the number of samples, and not on their data.
    return _LARGEST_STAKE * np.tanh(_BET_SCALES * math.sqrt(6 * (1 - rate) / (rate * samples)))
