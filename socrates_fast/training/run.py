"""The path by which the first release gave `Run`."""

from socrates_fast.runs.run import Run

__all__ = ["Run"]
