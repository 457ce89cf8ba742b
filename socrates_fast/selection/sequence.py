"""Fixed-sequence testing (Angelopoulos et al., 2021): lower the threshold until a binomial test first fails.

The level needs no correction, however many thresholds pass. Break ties at random, so that true risk is
continuous in the threshold. If it is too high at the start, the first test passes with probability at most
`level`. If not, a miss must first pass the next threshold whose true risk equals the target, and whatever the
number of rows above that one, their errors are binomial at the target. Risk need not fall as the threshold
rises.
"""

import numpy as np
from scipy import special


def passing_rows(key: np.ndarray, correct: np.ndarray, start: int, risk: float, level: float) -> int:
    """The most rows k such that the top `start`, `start` + 1, …, k all pass, or 0. `key` is falling."""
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
