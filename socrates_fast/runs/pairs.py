"""A documented import path for `socrates_fast.workflows.compare.files`."""

from socrates_fast.workflows.compare.files import FileComparison, compare_files

__all__ = ["FileComparison", "compare_files"]
