"""The oracle: the definitions in plain PyTorch, with no input checks and none of the kernels' arithmetic."""

from socrates_fast.reference.losses import focal_loss, gamblers_loss, sat_loss, socrates_loss, softmax
from socrates_fast.reference.scores import pnorm_key, row_scores
from socrates_fast.reference.views import vote

__all__ = [
    "focal_loss",
    "gamblers_loss",
    "pnorm_key",
    "row_scores",
    "sat_loss",
    "socrates_loss",
    "softmax",
    "vote",
]
