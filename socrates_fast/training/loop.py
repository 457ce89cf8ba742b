"""A documented import path for `socrates_fast.workflows.training`."""

from socrates_fast.workflows.training import Epoch, train

__all__ = ["Epoch", "train"]
