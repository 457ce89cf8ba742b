"""The fused losses, as functions and as modules."""

from socrates_fast.losses.adapters import WithIndex, add_idk_output
from socrates_fast.losses.functions import cross_entropy, focal_loss, gamblers_loss, sat_loss, socrates_loss
from socrates_fast.losses.modules import CrossEntropyLoss, FocalLoss, GamblersLoss, SATLoss, SocratesLoss
from socrates_fast.losses.softmax import softmax

__all__ = [
    "CrossEntropyLoss",
    "FocalLoss",
    "GamblersLoss",
    "SATLoss",
    "SocratesLoss",
    "WithIndex",
    "add_idk_output",
    "cross_entropy",
    "focal_loss",
    "gamblers_loss",
    "sat_loss",
    "socrates_loss",
    "softmax",
]
