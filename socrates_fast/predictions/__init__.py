"""Predictions files: .npz, .safetensors, .npy and tables. Importing this imports no torch."""

from socrates_fast.predictions.arrays import MAX_BYTES, save_predictions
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
