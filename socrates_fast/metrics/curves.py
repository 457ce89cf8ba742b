"""Risk-coverage curves, exact or binned, and the areas under them."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from socrates_fast.backends import Backend, cpu_kernels_for
from socrates_fast.metrics.inputs import Array, Kind, as_scored, check_count
from socrates_fast.metrics.scan import Scanner
from socrates_fast.metrics.scores import check_score_of
from socrates_fast.reference.batch import widened
from socrates_fast.score_table import SCORES, Score, score_names
from socrates_kernels.interface import KEY_RANGE, Tally

COVERAGE_GRID = (1.0, 0.98, 0.97, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
MAX_RESOLUTION = 2**20
_IN_CACHE = 1 << 14  # points
_ROUNDING = 1e-10  # More than the error of the harmonic sums, so that the bounds hold in floating point too.


def rows_for(n: int, coverage: float | Tensor) -> int:
    """⌈n · coverage⌉, with the coverage read as a decimal: in floating point 10000 × 0.07 exceeds 700."""
    return math.ceil(n * Fraction(str(coverage.cpu().numpy() if isinstance(coverage, Tensor) else coverage)))


@dataclass(frozen=True, eq=False)
class RiskCoverage:
    """A point for each distinct key, highest first: the rows at or above it, and the errors among them.

    The points of a `binned` curve lie on the exact one, at the lower edges of the bins that are not empty.
    """

    key: np.ndarray
    accepted: np.ndarray
    errors: np.ndarray
    log_odds: bool = True  # False where the score is its own key.
    binned: bool = False

    @classmethod
    def from_scores(cls, score: Array, correct: Array) -> Self:
        """From any score, where higher means accept, and whether each prediction is right."""
        return cls.from_rows(*as_scored(score, correct, "score"), log_odds=False)

    @classmethod
    def from_keys(cls, key: Array, correct: Array) -> Self:
        """From the log-odds of a score."""
        return cls.from_rows(*as_scored(key, correct, "key"))

    @classmethod
    def from_rows(cls, key: Tensor, correct: Tensor, log_odds: bool = True) -> Self:
        """From tensors that need no check. A GPU's stay there."""
        key = widened(key)
        if key.dtype == torch.float32 and (native := cpu_kernels_for(key)):
            return cls(*native.curve_points(key, correct), log_odds)
        points = sorted_points(key, correct)
        if key.is_cuda and cls is RiskCoverage:
            return cast(Self, CurveOnDevice(*points, log_odds))
        keys, accepted, errors = (each.cpu().numpy() for each in points)
        return cls(keys, accepted, errors, log_odds)

    @classmethod
    def from_tally(cls, tally: Tally, score: str) -> Self:
        counts = tally.counts.numpy()[4 * tally.bins :].reshape(3, 2, -1)
        wrong, right = counts[score_names(idk=True).index(score)]
        edges = np.linspace(*KEY_RANGE, tally.resolution, endpoint=False)
        edges[0] = -np.inf
        filled = np.flatnonzero(wrong + right)[::-1]
        return cls(edges[filled], (wrong + right)[filled].cumsum(), wrong[filled].cumsum(), binned=True)

    @property
    def n(self) -> int:
        return int(self.accepted[-1])

    @property
    def wrong(self) -> int:
        return int(self.errors[-1])

    @property
    def points(self) -> int:
        return len(self.key)

    @cached_property
    def coverage(self) -> np.ndarray:
        return self.accepted / self.n

    @cached_property
    def risk(self) -> np.ndarray:
        return self.errors / self.accepted

    @cached_property
    def threshold(self) -> np.ndarray:
        """Each point's threshold, as a score."""
        key = self.key.astype(np.float64)
        return torch.from_numpy(key).sigmoid().numpy() if self.log_odds else key

    @cached_property
    def aurc(self) -> float:
        """The mean over rows of the risk with that row's score as the threshold."""
        total = 0.0
        above = 0
        for start in range(0, len(self.key), _IN_CACHE):
            part = slice(start, start + _IN_CACHE)
            accepted = self.accepted[part]
            errors = self.errors[part]
            steps = _steps(accepted)
            steps[0] -= above
            total += float(np.einsum("i,i", errors / accepted, steps))
            above = accepted[-1]
        return total / self.n

    @property
    def augrc(self) -> float:
        """The area under accepted errors / n against coverage."""
        heights = self.errors - _steps(self.errors) / 2
        return float(np.einsum("i,i", heights, _steps(self.accepted))) / self.n**2

    @property
    def excess_aurc(self) -> float:
        """AURC minus that of a perfect ranking."""
        wrong = np.array([self.wrong])
        perfect = wrong - (self.n - wrong) * _harmonic(self.n - wrong, wrong)
        return max(self.aurc - perfect.item() / self.n, 0.0)

    @property
    def aurc_bounds(self) -> tuple[float, float]:
        """Bounds that contain the exact AURC, from the best and the worst order within each bin."""
        if not self.binned:
            return self.aurc, self.aurc
        wrong = _steps(self.errors)
        right = _steps(self.accepted) - wrong
        errors = self.errors - wrong  # above the bin
        rows = self.accepted - wrong - right
        # At best the right rows tie at the top and the wrong ones follow one by one; at worst, the reverse.
        best = right * errors / np.maximum(rows + right, 1)
        best += wrong - (rows + right - errors) * _harmonic(rows + right, wrong)
        worst = (errors + wrong) * (wrong / np.maximum(rows + wrong, 1) + _harmonic(rows + wrong, right))
        low = float(best.sum()) / self.n
        high = float(worst.sum()) / self.n
        return max(low - _ROUNDING, 0.0), min(high + _ROUNDING, 1.0)

    def risk_at(self, coverage: float) -> float:
        """The risk at the first point that accepts at least this fraction of the rows."""
        if not 0 < coverage <= 1:
            raise ValueError(f"coverage is {coverage}; it must be a fraction in (0, 1]")
        return self._risk_of_top(rows_for(self.n, coverage))

    def __repr__(self) -> str:
        return f"RiskCoverage(aurc={self.aurc:.6g}, points={self.points}, binned={self.binned})"

    def _risk_of_top(self, rows: int) -> float:
        point = np.searchsorted(self.accepted, rows)
        return float(self.errors[point] / self.accepted[point])


class CurveOnDevice(RiskCoverage):
    """An exact curve that is reduced where its points are. An array comes to the host when it is read."""

    _held: dict[str, Tensor]

    def __init__(
        self, key: Array, accepted: Array, errors: Array, log_odds: bool = True, binned: bool = False
    ) -> None:
        arrays = {"key": key, "accepted": accepted, "errors": errors}
        held = {name: torch.as_tensor(values) for name, values in arrays.items()}
        vars(self).update(_held=held, log_odds=log_odds, binned=binned)

    def __getattr__(self, name: str) -> np.ndarray:
        if name not in vars(self).get("_held", ()):
            raise AttributeError(f"RiskCoverage has no attribute {name!r}")
        return vars(self).setdefault(name, self._held[name].cpu().numpy())

    def __reduce__(self) -> tuple:
        """What is stored opens with no GPU."""
        return RiskCoverage, (self.key, self.accepted, self.errors, self.log_odds, self.binned)

    @cached_property
    def n(self) -> int:
        return int(self._held["accepted"][-1])

    @property
    def wrong(self) -> int:
        return int(self._held["errors"][-1])

    @property
    def points(self) -> int:
        return len(self._held["key"])

    @cached_property
    def aurc(self) -> float:
        accepted = self._held["accepted"]
        return float(self._mean_over_rows(self._held["errors"].double().div_(accepted)))

    @property
    def augrc(self) -> float:
        errors = self._held["errors"].double()
        return float(self._mean_over_rows(errors - errors.diff(prepend=errors.new_zeros(1)) / 2)) / self.n

    def _mean_over_rows(self, of_each_point: Tensor) -> Tensor:
        accepted = self._held["accepted"]
        return of_each_point.mul_(accepted.diff(prepend=accepted.new_zeros(1))).sum() / accepted[-1]

    def _risk_of_top(self, rows: int) -> float:
        accepted = self._held["accepted"]
        point = int(torch.searchsorted(accepted, rows))
        return int(self._held["errors"][point]) / int(accepted[point])


def risk_coverage(
    logits: Array,
    labels: Array,
    *,
    idk: bool,
    score: Score = "confidence",
    resolution: int | None = None,
    kind: Kind = "logits",
    temperature: float = 1.0,
    backend: Backend = "auto",
    class_dim: int = 1,
    ignore_index: int | None = None,
) -> RiskCoverage:
    """The curve of one score: exact, or in `resolution` bins of its key, which needs no sort."""
    scanner = Scanner(idk, kind, temperature, backend, class_dim, ignore_index)
    check_score_of(logits, score, idk, class_dim)
    if resolution is not None:
        check_count("resolution", resolution, 1, MAX_RESOLUTION)
        if SCORES[score].on_request:
            raise ValueError(f"the {score} score has only an exact curve; leave out resolution")
        return RiskCoverage.from_tally(scanner.scan(logits, labels, resolution=resolution)[0], score)
    _, fields = scanner.scan(logits, labels, keep=("correct", f"{score}_key"))
    return RiskCoverage.from_rows(fields[f"{score}_key"], fields["correct"])


def sorted_points(key: Tensor, correct: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each distinct key, highest first, the rows at or above it, and their errors."""
    ranked, order = key.sort(descending=True)
    keys, ties = ranked.unique_consecutive(return_counts=True)
    accepted = ties.cumsum(0)
    return keys, accepted, (~correct)[order].cumsum(0)[accepted - 1]


def _steps(cumulative: np.ndarray) -> np.ndarray:
    steps = cumulative.astype(np.float64)
    steps[1:] -= cumulative[:-1]
    return steps


def _harmonic(start: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """1 / (start + 1) + … + 1 / (start + terms)."""
    low, high = torch.from_numpy(np.stack([start, start + terms]) + 1.0).digamma().numpy()
    return high - low
