"""The search for a threshold on tokens or pixels, with the sample as the unit.

Thresholds are tested from the highest down, in the fallback procedure: each has a share of delta, and one
that passes hands its level on to the next. So a run of passes pays nothing for the search, and a failure
loses only what that run held. The thresholds and their shares come from the keys, never from the labels.
"""

import bisect
import math

import numpy as np

from socrates_fast.metrics import rows_for
from socrates_fast.selection import betting
from socrates_fast.selection.cuts import possible_cuts, threshold_after
from socrates_fast.selection.fits import Cut, Shortfall
from socrates_fast.selection.outcomes import Outcomes

_THRESHOLDS = 256
_SORTED_KEYS = 1 << 20
# Most of delta enters where a flawless model would have these multiples of the evidence that it needs.
_MAIN_STARTS = (2.0, 4.0, 8.0)
# The rest enters at even steps of coverage, for models whose most confident answers are often wrong.
_SPREAD_SHARE = 0.2
_SPREAD_STARTS = 16


class PositionSearch:
    def __init__(self, outcomes: Outcomes) -> None:
        assert outcomes.samples is not None
        self.outcomes = outcomes
        self.samples = outcomes.samples
        key = outcomes.key
        if len(key) > _SORTED_KEYS:
            key = key[np.random.default_rng(0).integers(len(key), size=_SORTED_KEYS)]
        self.key = np.sort(key)[::-1].astype(np.float64)
        self.cuts = possible_cuts(self.key)
        wanted = np.arange(1, _THRESHOLDS + 1) * len(key) / _THRESHOLDS
        tested = np.unique(self.cuts[np.searchsorted(self.cuts, wanted)])
        self.coverage = tested / len(key)
        self.thresholds = np.array([threshold_after(self.key, rows) for rows in tested])

    def cover(self, coverage: float) -> float:
        """The highest threshold that accepts this share of the rows."""

        def accepted(rows: int) -> int:
            return int(np.count_nonzero(self.outcomes.key >= np.float64(threshold_after(self.key, rows))))

        place = bisect.bisect_left(self.cuts, rows_for(len(self.outcomes), coverage), key=accepted)
        return threshold_after(self.key, self.cuts[place])

    def certify(self, risk: float, delta: float) -> Cut | None:
        """The lowest certified threshold, if there is one."""
        # The evidence if every row were accepted and right, as a multiple of what it takes.
        potential = len(self.outcomes) / self.samples.positions * risk / (1 - risk) / -math.log(delta)
        if potential < 1:
            return None
        blocks = self.outcomes.counts_by_sample(self.thresholds)
        wealths = sum(
            betting.log_wealths(accepted, errors, risk, self.samples) for accepted, errors in blocks
        )
        steps = zip(
            self.thresholds, self._shares(potential), betting.evidence(np.asarray(wealths)), strict=True
        )
        lowest = None
        level = 0.0
        for threshold, share, evidence in steps:
            level = min(level + share * delta, delta)
            if level and evidence >= -math.log(level):
                lowest = Cut(float(threshold), float(level))
            else:
                level = 0.0
        return lowest

    def shortfall(self, risk: float, delta: float) -> Shortfall:
        blocks = self.outcomes.counts_by_sample(self.thresholds)
        accepted, errors = np.sum([np.sum(block, axis=1) for block in blocks], axis=0)
        margins = risk * accepted - errors
        best = margins.argmax() if margins.max() > 0 else (errors / accepted).argmin()
        reason = (
            f"the best threshold accepts {accepted[best]} positions with {errors[best]} wrong "
            f"({errors[best] / accepted[best]:.2%}), and the positions of one sample are not independent"
        )
        if margins[best] <= 0:
            return Shortfall(reason, None)
        trials, events = self.outcomes.counts_at(self.thresholds[best])
        gain = (risk * trials - events) / self.samples.positions
        bet = min(gain.sum() / (gain @ gain), 1 / (1 - risk))
        growth = bet * gain.sum() - bet**2 * (gain @ gain) / 2
        # A start holds about a quarter of delta, and averaging over the bets about halves the wealth.
        return Shortfall(reason, max(math.log(8 / delta) / growth, 1.2))

    def _shares(self, potential: float) -> np.ndarray:
        """Each threshold's share of delta."""
        multiples = [each for each in _MAIN_STARTS if each <= potential / 2] or [
            min(_MAIN_STARTS[0], potential)
        ]
        # With many samples a tiny coverage has that potential, but one unlucky sample would end its run.
        starts = [max(multiple / potential, multiple / 40) for multiple in multiples]
        spread = np.arange(1, _SPREAD_STARTS + 1) / _SPREAD_STARTS
        shares = np.zeros(len(self.thresholds))
        np.add.at(shares, np.searchsorted(self.coverage, starts), (1 - _SPREAD_SHARE) / len(starts))
        np.add.at(shares, np.searchsorted(self.coverage, spread), _SPREAD_SHARE / _SPREAD_STARTS)
        return shares
