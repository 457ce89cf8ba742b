"""Every figure of an evaluation, as an object, as JSON and as a table."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from socrates_fast.metrics.calibration import Calibration
from socrates_fast.metrics.confusion import Confusion
from socrates_fast.metrics.curves import COVERAGE_GRID, RiskCoverage
from socrates_fast.metrics.inputs import Array, as_scored, check_count
from socrates_fast.metrics.resampling import resampled_rows
from socrates_fast.metrics.scan import Scanner
from socrates_fast.metrics.table import format_report
from socrates_fast.storage import Format
from socrates_kernels.interface import Tally

FORMAT = Format("socrates-fast report")
MAX_BOOTSTRAP = 10_000
LEVEL = 0.95
_FIGURES = ("accuracy", "ece", "mce", "adaptive_ece", "nll", "brier", "aurc", "excess_aurc", "augrc")
_IDK_FIGURES = ("mean_idk", "accuracy_with_idk", "ece_with_idk", "mce_with_idk")


@dataclass(frozen=True, eq=False)
class Report:
    """Figures are fractions. One that the input cannot give is None.

    `aurc`, `excess_aurc` and `augrc` are those of the confidence; `curves` has every score's. The figures
    `…_with_idk` follow the Socrates authors: idk competes with the classes, and its win is an error.
    For tokens or pixels, `samples` is the number of samples that have a row that counts.
    """

    calibration: Calibration
    curves: dict[str, RiskCoverage]
    nll: float | None = None
    brier: float | None = None
    mean_idk: float | None = None
    calibration_with_idk: Calibration | None = None
    kind: str = "confidences"
    temperature: float = 1.0
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    resamples: int = 0
    confusion: Confusion | None = None
    samples: int | None = None

    @classmethod
    def from_tally(cls, tally: Tally, curves: dict[str, RiskCoverage], scanner: Scanner) -> Self:
        calibration = Calibration.from_tally(tally)
        nll, brier, mean_idk = (tally.totals[:3] / int(calibration.count.sum())).tolist()
        return cls(
            calibration,
            curves,
            nll,
            brier,
            mean_idk=mean_idk if scanner.idk else None,
            calibration_with_idk=Calibration.from_tally(tally, 1) if scanner.idk else None,
            kind=scanner.kind,
            temperature=float(scanner.temperature),
        )

    @classmethod
    def from_scores(
        cls, confidence: Array, correct: Array, *, bins: int = 15, bootstrap: int = 0, seed: int = 0
    ) -> "Report":
        """From each row's confidence, and whether its prediction is right."""
        check_count("bootstrap", bootstrap, 0, MAX_BOOTSTRAP)
        values, outcomes = (tensor.cpu() for tensor in as_scored(confidence, correct, "confidence"))

        def of(rows: slice | np.ndarray) -> Report:
            calibration = Calibration.from_scores(values[rows], outcomes[rows], bins)
            return cls(calibration, {"confidence": RiskCoverage.from_scores(values[rows], outcomes[rows])})

        return of(slice(None)).with_intervals(of, bootstrap, seed)

    def with_intervals(
        self,
        report_of: Callable[[np.ndarray], "Report"],
        resamples: int,
        seed: int,
        sizes: np.ndarray | None = None,
    ) -> Self:
        """Add percentile intervals, given the function from row numbers to the report of those rows.

        With `sizes`, the number of rows of each sample, whole samples are drawn.
        """
        if not resamples:
            return self
        names = [name for name in _FIGURES if getattr(self, name) is not None]
        reports = map(report_of, resampled_rows(self.n if sizes is None else sizes, resamples, seed))
        figures = [[getattr(report, name) for name in names] for report in reports]
        # No interpolation, which would make NaN of an infinite NLL.
        ends = np.quantile(figures, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0, method="nearest").T.tolist()
        return replace(self, intervals=dict(zip(names, map(tuple, ends), strict=True)), resamples=resamples)

    @property
    def n(self) -> int:
        return int(self.calibration.count.sum())

    @property
    def binned(self) -> bool:
        return self.curves["confidence"].binned

    @property
    def accuracy(self) -> float:
        return _accuracy(self.calibration)

    @property
    def ece(self) -> float:
        return self.calibration.ece

    @property
    def mce(self) -> float:
        return self.calibration.mce

    @property
    def adaptive_ece(self) -> float | None:
        """ECE in bins of equal count, with ties kept together. It needs every row."""
        if self.binned:
            return None
        curve = self.curves["confidence"]
        bins = len(self.calibration.count)
        rows, wrong = (np.diff(total, prepend=0)[::-1] for total in (curve.accepted, curve.errors))
        surplus = (rows - wrong - rows * curve.threshold[::-1]).cumsum()
        ends = np.searchsorted(rows.cumsum(), -(-self.n * np.arange(1, bins + 1) // bins))
        return float(np.abs(np.diff(surplus[ends], prepend=0)).sum() / self.n)

    @property
    def aurc(self) -> float:
        return self.curves["confidence"].aurc

    @property
    def aurc_bounds(self) -> tuple[float, float]:
        return self.curves["confidence"].aurc_bounds

    @property
    def excess_aurc(self) -> float:
        return self.curves["confidence"].excess_aurc

    @property
    def augrc(self) -> float:
        return self.curves["confidence"].augrc

    @property
    def accuracy_with_idk(self) -> float | None:
        return None if self.calibration_with_idk is None else _accuracy(self.calibration_with_idk)

    @property
    def ece_with_idk(self) -> float | None:
        return None if self.calibration_with_idk is None else self.calibration_with_idk.ece

    @property
    def mce_with_idk(self) -> float | None:
        return None if self.calibration_with_idk is None else self.calibration_with_idk.mce

    def to_dict(self) -> dict[str, Any]:
        """The content of report.json. What is undefined or infinite is None."""
        bins = self.calibration
        content = {
            **FORMAT.stamp,
            "n": self.n,
            "samples": self.samples,
            **{name: getattr(self, name) for name in _FIGURES + _IDK_FIGURES},
            "aurc_bounds": self.aurc_bounds,
            "binned": self.binned,
            "conventions": {
                "bins": len(bins.count),
                "binning": "equal width, closed on the right",
                "idk": self.calibration_with_idk is not None,
                "prediction": "the largest real class; idk competes only in the figures named with_idk",
                "kind": self.kind,
                "temperature": self.temperature,
                "aurc": "mean over rows of the risk at that row's score; tied rows are accepted together",
            },
            "calibration": {
                name: getattr(bins, name).tolist() for name in ("count", "accuracy", "confidence")
            },
            "scores": {name: _describe(curve) for name, curve in self.curves.items()},
            "bootstrap": {"resamples": self.resamples, "level": LEVEL, "intervals": self.intervals}
            if self.resamples
            else None,
        }
        return _strict(content) | {"classes": self.confusion and self.confusion.to_list()}

    def __str__(self) -> str:
        return format_report(self.to_dict(), infinite_nll=self.nll == math.inf)

    __repr__ = __str__


@dataclass(frozen=True, eq=False)
class AccuracyReport:
    """What predicted classes give without a confidence. Its JSON has a report's keys, most of them None."""

    n: int
    accuracy: float
    confusion: Confusion | None = None

    def to_dict(self) -> dict[str, Any]:
        absent = ("samples", "aurc_bounds", "conventions", "calibration", "scores", "bootstrap")
        content = FORMAT.stamp | dict.fromkeys(("n", *_FIGURES, *_IDK_FIGURES, *absent))
        classes = self.confusion and self.confusion.to_list()
        return content | {"n": self.n, "accuracy": self.accuracy, "binned": False, "classes": classes}

    def __str__(self) -> str:
        return format_report(self.to_dict())


def _accuracy(calibration: Calibration) -> float:
    return float(calibration.right.sum() / calibration.count.sum())


def _describe(curve: RiskCoverage) -> dict[str, Any]:
    areas = {name: getattr(curve, name) for name in ("aurc", "aurc_bounds", "excess_aurc", "augrc")}
    return {**areas, "risk_at": {f"{coverage:g}": curve.risk_at(coverage) for coverage in COVERAGE_GRID}}


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
