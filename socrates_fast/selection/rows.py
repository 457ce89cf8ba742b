"""The search for a threshold on independent rows, by exact binomial tests."""

import math

import numpy as np

from socrates_fast.metrics import rows_for
from socrates_fast.selection.boundary import boundary, upper_bound
from socrates_fast.selection.cuts import possible_cuts, threshold_after
from socrates_fast.selection.fits import Cut, Shortfall
from socrates_fast.selection.outcomes import Outcomes
from socrates_fast.selection.sequence import passing_rows

# The share of delta that stays with the boundary when the fixed sequence runs too.
_BOUNDARY_SHARE = 0.1


class RowSearch:
    def __init__(self, outcomes: Outcomes) -> None:
        order = np.argsort(-outcomes.key)
        self.key = outcomes.key[order].astype(np.float64)
        self.correct = outcomes.correct[order]
        self.cuts = possible_cuts(self.key)
        self.errors = np.cumsum(~self.correct)[self.cuts - 1]

    def cover(self, coverage: float) -> float:
        """The highest threshold that accepts this share of the rows."""
        rows = self.cuts[np.searchsorted(self.cuts, rows_for(len(self.key), coverage))]
        return threshold_after(self.key, rows)

    def certify(self, risk: float, delta: float) -> Cut | None:
        """The lowest certified threshold, if there is one.

        Two tests share delta. The fixed sequence pays nothing for the search, but finds nothing if its first
        rows fail. The boundary tries every threshold, at a lower level.
        """
        n = len(self.key)
        if n < _fewest_rows(risk, delta):
            return None
        start, level = self._sequence(risk, delta)
        rows = 0
        if level:
            passed = passing_rows(self.key, self.correct, start, risk, level)
            rows = self.cuts[(self.cuts > start) & (self.cuts <= passed)].max(initial=0)
        corners = boundary(n, risk, delta - level)
        reached = self.cuts[corners.certifies(self.cuts - self.errors, self.errors)].max(initial=0)
        if reached > rows:
            return Cut(threshold_after(self.key, reached), corners.level)
        return Cut(threshold_after(self.key, rows), level) if rows else None

    def shortfall(self, risk: float, delta: float) -> Shortfall:
        n = len(self.key)
        if n < (fewest := _fewest_rows(risk, delta)):
            return Shortfall(f"even with no errors it takes about {fewest} accepted rows", fewest / n)
        level = boundary(n, risk, delta - self._sequence(risk, delta)[1]).level
        # Wilson's limit finds the most promising threshold without a beta quantile for every row.
        z_squared = -2 * math.log(level)
        spread = np.sqrt(z_squared * (self.errors * (1 - self.errors / self.cuts) + z_squared / 4))
        best = ((self.errors + z_squared / 2 + spread) / (self.cuts + z_squared)).argmin()
        rows = int(self.cuts[best])
        rate = self.errors[best] / rows
        reason = f"the best threshold accepts {rows} rows with {self.errors[best]} wrong ({rate:.2%})"
        if rate >= risk:
            return Shortfall(reason, None)
        needed = rows + 1
        while needed < 1e12 and upper_bound(round(rate * needed), needed, level) > risk:
            needed = math.ceil(needed * 1.05)
        return Shortfall(reason, needed / rows)

    def _sequence(self, risk: float, delta: float) -> tuple[int, float]:
        """The row at which the fixed sequence starts, and its level, which is 0 where it does not run."""
        # With fewer than 15 errors expected at the target, one unlucky row would end the sequence.
        start = max(len(self.key) / 10, 15 / risk)
        return math.ceil(start), (1 - _BOUNDARY_SHARE) * delta if start <= len(self.key) / 4 else 0.0


def _fewest_rows(risk: float, delta: float) -> int:
    # The margin keeps a whole number, such as 2 at a risk of 0.5 and a delta of 0.25, from rounding up.
    return math.ceil(math.log(delta) / math.log1p(-risk) - 1e-9)
