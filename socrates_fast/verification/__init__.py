"""Checks of every backend against the float64 oracle. `socrates-fast verify` and the tests both run them."""

from socrates_fast.verification.cases import Case, hard_case
from socrates_fast.verification.engines import Engine
from socrates_fast.verification.findings import Finding, relative_error
from socrates_fast.verification.suite import check_all
from socrates_fast.verification.verdict import Verdict, verify

__all__ = ["Case", "Engine", "Finding", "Verdict", "check_all", "hard_case", "relative_error", "verify"]
