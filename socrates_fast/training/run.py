"""A documented import path for `socrates_fast.runs.run`."""

from socrates_fast.runs.run import Run

__all__ = ["Run"]
