"""A documented import path for `socrates_fast.workflows.decisions`."""

from socrates_fast.workflows.decisions import Decisions, apply_selector

__all__ = ["Decisions", "apply_selector"]
