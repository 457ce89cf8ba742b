"""Predictions files, as arrays or tables. Importing this imports no torch.

A format (formats.py) gives named columns. A reading (roles.py) gives each a role, by the flags and then by
conventions.py. The values are then taken and checked against it (checks.py, doubts.py).
"""

from socrates_fast.predictions.arrays import save_predictions
from socrates_fast.predictions.limits import MAX_BYTES
from socrates_fast.predictions.load import load_predictions, read_predictions, stream_predictions
from socrates_fast.predictions.reading import Reading, Summary
from socrates_fast.predictions.records import Confidences, Predictions

__all__ = [
    "MAX_BYTES",
    "Confidences",
    "Predictions",
    "Reading",
    "Summary",
    "load_predictions",
    "read_predictions",
    "save_predictions",
    "stream_predictions",
]
