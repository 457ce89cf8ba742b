"""What a threshold is asked for, and what it reached."""

from dataclasses import dataclass
from typing import NamedTuple, Self

MIN_DELTA = 1e-6
MIN_RISK = 1e-7
MAX_RISK = 0.99


class UnreachableTarget(ValueError):
    """No threshold can be certified for the target risk on these rows.

    `more` is about how many more rows it would take (samples, for tokens or pixels), and `certifiable_risk`
    a round risk that these do certify. Either is None where there is none.
    """

    def __init__(
        self, message: str = "", more: int | None = None, certifiable_risk: float | None = None
    ) -> None:
        super().__init__(message)
        self.more = more
        self.certifiable_risk = certifiable_risk


class Target(NamedTuple):
    """A risk to certify at `delta`, or else a coverage to meet."""

    risk: float | None
    coverage: float | None
    delta: float

    @classmethod
    def checked(cls, risk: float | None, coverage: float | None, delta: float) -> Self:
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
        # A NumPy or torch scalar would not go into JSON.
        return cls(risk and float(risk), coverage and float(coverage), float(delta))

    def shared_by(self, classes: int) -> Self:
        """Each class's target, such that the bounds of all hold together."""
        return self._replace(delta=self.delta / classes)


@dataclass(frozen=True)
class Fit:
    """What a threshold was asked for, and what it reached on the rows that it was fitted to.

    `bound` is the upper limit of the risk at `level`. For a risk target, that is the level of the test that
    certified the threshold; for a coverage target it is `delta` itself. For tokens or pixels, `samples` is
    the number of independent samples, and `coverage_interval` is what an audit compares coverage with.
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
    samples: int | None = None
    coverage_interval: tuple[float, float] | None = None


class Cut(NamedTuple):
    """A threshold key, which accepts `key >= threshold`, and the level at which its risk is bounded."""

    threshold: float
    level: float


class Shortfall(NamedTuple):
    """Why a risk was not certified, and how many times as much data it would take, if any amount would do."""

    reason: str
    times: float | None
