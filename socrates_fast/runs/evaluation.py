"""A documented import path for `socrates_fast.workflows.evaluation`."""

from socrates_fast.workflows.evaluation import Evaluation, Group, evaluate

__all__ = ["Evaluation", "Group", "evaluate"]
