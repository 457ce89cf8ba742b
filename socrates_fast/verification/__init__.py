"""Every backend against the float64 oracle: what `socrates-fast verify` runs, and the tests with it."""

from socrates_fast.loss_table import LOSSES
from socrates_fast.verification.cases import Case, brief_cases, built_in_cases, hard_case
from socrates_fast.verification.engines import Engine, find_engines
from socrates_fast.verification.findings import Finding, relative_error, worst
from socrates_fast.verification.losses import check_head, check_loss, check_softmax
from socrates_fast.verification.metrics import (
    check_loss_meter,
    check_metrics,
    check_planar_metrics,
    check_requested_scores,
)
from socrates_fast.verification.suite import check_all
from socrates_fast.verification.verdict import Verdict, verify

__all__ = [
    "LOSSES",
    "Case",
    "Engine",
    "Finding",
    "Verdict",
    "brief_cases",
    "built_in_cases",
    "check_all",
    "check_head",
    "check_loss",
    "check_loss_meter",
    "check_metrics",
    "check_planar_metrics",
    "check_requested_scores",
    "check_softmax",
    "find_engines",
    "hard_case",
    "relative_error",
    "verify",
    "worst",
]
