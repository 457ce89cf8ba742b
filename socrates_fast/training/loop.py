"""A documented import path for `socrates_fast.workflows.training`."""

from socrates_fast.workflows.training import Epoch, train

__all__ = ["Epoch", "train"]

__import__("sys").modules[__name__] = __import__("sys").modules[train.__module__]  # MOVED
