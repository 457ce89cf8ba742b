"""Calibration and risk-coverage, from one read of the logits."""

from socrates_fast.metrics.calibration import MAX_BINS, Calibration, calibration
from socrates_fast.metrics.comparison import Comparison, compare_predictions
from socrates_fast.metrics.curves import COVERAGE_GRID, MAX_RESOLUTION, RiskCoverage, risk_coverage, rows_for
from socrates_fast.metrics.evaluation import evaluate
from socrates_fast.metrics.inputs import Array, Kind
from socrates_fast.metrics.meter import Meter
from socrates_fast.metrics.report import Report
from socrates_fast.metrics.scores import Scores, scores
from socrates_fast.score_table import Score

__all__ = [
    "COVERAGE_GRID",
    "MAX_BINS",
    "MAX_RESOLUTION",
    "Array",
    "Calibration",
    "Comparison",
    "Kind",
    "Meter",
    "Report",
    "RiskCoverage",
    "Score",
    "Scores",
    "calibration",
    "compare_predictions",
    "evaluate",
    "risk_coverage",
    "rows_for",
    "scores",
]
