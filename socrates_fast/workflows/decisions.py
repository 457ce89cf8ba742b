"""A selector's decision for each row of a predictions file, which needs no labels."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from socrates_fast.metrics.inputs import as_tensor
from socrates_fast.predictions import Confidences, Predictions, Reading, Summary
from socrates_fast.predictions.cells import as_objects
from socrates_fast.predictions.unlabelled import stream_unlabelled
from socrates_fast.score_table import VIEW_SCORES
from socrates_fast.selection import Selector
from socrates_fast.workflows.matching import known_model, matched, reading_for

_ADDED = ("class", "confidence", "decision")


class Decisions(NamedTuple):
    """Some rows' decisions, beside the file's `own` ids and text. `summary` counts the rows so far."""

    own: dict[str, np.ndarray]
    predicted: np.ndarray
    confidence: np.ndarray
    accept: np.ndarray
    summary: Summary

    def columns(self) -> dict[str, np.ndarray]:
        """What `apply` writes. A column of the file that has one of the added names gets `file_` in front."""
        columns: dict[str, np.ndarray] = {}
        for name, values in self.own.items():
            while name.lower() in _ADDED or name in columns:
                name = f"file_{name}"
            columns[name] = values
        decision = np.where(self.accept, "accept", "abstain")
        return columns | dict(zip(_ADDED, (self.predicted, self.confidence, decision), strict=True))


def apply_selector(
    selector: Selector | str | Path, path: str | Path, *, reading: Reading | None = None
) -> Iterator[Decisions]:
    """Yield the decisions a part of the file at a time. Class columns are matched to the selector by name."""
    selector = selector if isinstance(selector, Selector) else Selector.load(selector)
    reading = reading_for(selector, reading or Reading())
    if reading.labels is not None:
        raise ValueError(
            "a decision needs no --labels; to check a selector against them, use evaluate --selector"
        )
    adapted = None
    for data in stream_unlabelled(path, reading, known_model(selector)):
        if isinstance(data, Confidences):
            yield _by_confidence(matched(selector, data), data)
            continue
        if adapted is None:
            adapted = matched(selector, data)
        yield _by_outputs(adapted, data)


def _by_outputs(selector: Selector, data: Predictions) -> Decisions:
    outputs = data.values if selector.score in VIEW_SCORES else data.originals
    with torch.no_grad():
        label, confidence, accept = selector(as_tensor(outputs, data.kind))
    names = as_objects(selector.classes or [str(number) for number in range(data.columns - data.idk)])
    own = _own_columns(data)
    if label.ndim > 1:
        positions = math.prod(label.shape[1:])
        own = {name: values.repeat(positions) for name, values in own.items()}
        own["position"] = np.tile(np.arange(positions), len(label))
    predicted = names[label.flatten().numpy()]
    return Decisions(own, predicted, confidence.flatten().numpy(), accept.flatten().numpy(), data.summary)


def _by_confidence(selector: Selector, data: Confidences) -> Decisions:
    assert data.confidence is not None
    accept = selector.accepts(data.confidence, data.predicted).numpy()
    predicted = np.full(data.rows, "") if data.classes is None else as_objects(data.classes)[data.predicted]
    return Decisions(_own_columns(data), predicted, data.confidence, accept, data.summary)


def _own_columns(data: Predictions | Confidences) -> dict[str, np.ndarray]:
    """The file's ids and text, or where it has neither, each row's number."""
    if data.kept:
        return dict(data.kept)
    if data.ids is not None and data.reading.id:
        return {data.reading.id: data.ids}
    return {"row": np.arange(data.summary.rows - data.rows, data.summary.rows)}
