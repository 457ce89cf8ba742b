"""A documented import path for `socrates_fast.workflows.thresholds`."""

from socrates_fast.workflows.thresholds import Thresholding, UnreachableOnSource, threshold

__all__ = ["Thresholding", "UnreachableOnSource", "threshold"]
