"""Predictions files, as arrays or tables. Importing this imports no torch.

A format (formats.py) gives named columns. A reading (roles.py) gives each a role, by the flags and then by
conventions.py. The values are then taken and checked against it (checks.py, doubts.py).
"""

from socrates_fast.predictions.arrays import save_predictions
from socrates_fast.predictions.cells import as_objects
from socrates_fast.predictions.ids import match_ids
from socrates_fast.predictions.limits import MAX_BYTES
from socrates_fast.predictions.load import load_predictions, read_predictions, stream_predictions
from socrates_fast.predictions.reading import KnownModel, Reading, Summary, listed
from socrates_fast.predictions.records import Confidences, Predictions
from socrates_fast.predictions.unlabelled import stream_unlabelled

__all__ = [
    "MAX_BYTES",
    "Confidences",
    "KnownModel",
    "Predictions",
    "Reading",
    "Summary",
    "as_objects",
    "listed",
    "load_predictions",
    "match_ids",
    "read_predictions",
    "save_predictions",
    "stream_predictions",
    "stream_unlabelled",
]
