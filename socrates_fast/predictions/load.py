"""Read a predictions file in three steps: its format's columns, their roles, and the check of the two."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from socrates_fast.predictions import arrays, checks, conventions, doubts, limits
from socrates_fast.predictions.columns import Columns
from socrates_fast.predictions.formats import opening, read_columns
from socrates_fast.predictions.header import Request
from socrates_fast.predictions.ids import find_id
from socrates_fast.predictions.labels import check_shape, encode_labels, no_label_error, positions, read_names
from socrates_fast.predictions.plan import Plan
from socrates_fast.predictions.reading import Kind, KnownModel, Reading
from socrates_fast.predictions.records import NO_LABELS, Confidences, Predictions
from socrates_fast.predictions.roles import Chooser, Roles
from socrates_fast.predictions.truth import LabelsFile, Truth


def read_predictions(
    path: str | Path,
    *,
    labels: str | Path | None = None,
    idk: bool | None = None,
    kind: Kind | None = None,
    reading: Reading | None = None,
    keep: Sequence[str] = (),
    require_labels: bool = True,
    model: KnownModel | None = None,
) -> Predictions | Confidences:
    """Read a file in the format that its suffix names.

    `reading` holds the input flags, and `labels`, `idk` and `kind` set those three. The columns to `keep`
    come back as text. Without `require_labels` a table may lack them, as arrays of outputs always may.
    """
    path = Path(path)
    reading = (reading or Reading()).updated(labels=labels, idk=idk, kind=kind)
    model = model or KnownModel()
    second = None if reading.labels is None else LabelsFile(reading.labels, reading)
    with opening(path):
        columns = read_columns(path, Request(reading.column_names() | set(keep)))
        truth = second.matched_to(columns) if second else Truth.within(columns, reading)
        plan = _plan(path, columns, reading, truth, keep, require_labels, model)
        data = plan.take(columns, truth.labels)
        if truth.labels is None:
            data = with_other_class(data, model)
        if isinstance(data, Predictions):
            if reading.kind is None and model.kind is not None:
                doubts.check_kind(data)
            _warn_of_outputs(data, columns, reading, plan.roles)
        elif require_labels and data.correct is None:
            raise ValueError(NO_LABELS)
        else:
            data = _without_ignored(data)
    guesses = doubts.Guesses()
    guesses.add(data)
    guesses.warn_of_chance()
    return data


def load_predictions(
    path: str | Path,
    *,
    labels: str | Path | None = None,
    idk: bool | None = None,
    kind: Kind | None = None,
    reading: Reading | None = None,
) -> Predictions:
    """`read_predictions`, for a caller that needs every class's output. Arrays may lack labels."""
    predictions = read_predictions(path, labels=labels, idk=idk, kind=kind, reading=reading)
    if isinstance(predictions, Confidences):
        raise ValueError(f"{path} has only a predicted label and a confidence, not an output for each class")
    return predictions


def stream_predictions(
    path: str | Path,
    *,
    labels: str | Path | None = None,
    idk: bool | None = None,
    kind: Kind | None = None,
    reading: Reading | None = None,
    model: KnownModel | None = None,
) -> Iterator[Predictions]:
    """Yield a .npy file and its labels in chunks of rows, in memory that does not grow with their size.

    Each chunk's summary counts the rows so far.
    """
    path = Path(path)
    reading = (reading or Reading()).updated(labels=labels, idk=idk, kind=kind)
    if reading.labels is None:
        raise ValueError(NO_LABELS)
    model = model or KnownModel()
    second = LabelsFile(reading.labels, reading)
    guesses = doubts.Guesses()
    highest = 0
    with opening(path):
        values = arrays.map_npy(path)
        truth = second.matched_to(arrays.lone(values))
        assert truth.labels is not None
        if values.ndim > 1 and values.shape[1:] != (1,):
            checks.check_shapes(values, truth.labels, reading.class_dim)
        else:
            check_shape(truth.labels, len(np.atleast_1d(values)))
        if values.ndim > 2 and reading.class_dim is None:
            raise ValueError(f"it has shape {values.shape}, and views cannot be read in chunks; add --exact")
        for part in arrays.row_chunks(values, reading.class_dim, limits.CHUNK_BYTES):
            given = truth.between(part.first_row, part.first_row + len(part.load(0)))
            if not part.first_row:
                plan = Plan(path, reading, Chooser(part, reading, given, model=model).roles(), truth)
            chunk = plan.take(part, given)
            assert isinstance(chunk, Predictions)
            if reading.kind is None and not part.first_row:
                if model.kind is not None:
                    doubts.check_kind(chunk)
                elif chunk.kind == "logits":
                    doubts.warn_of_probabilities(chunk)
            highest = max(highest, doubts.highest_label(chunk))
            guesses.add(chunk)
            yield chunk
    if reading.idk is None and isinstance(chunk, Predictions):
        doubts.warn_of_idk(chunk, highest)
    guesses.warn_of_chance()


def with_other_class(data: Predictions | Confidences, model: KnownModel) -> Predictions | Confidences:
    """Without labels, one class's probability leaves the other unnamed."""
    if data.reading.positive is None or model.classes is None or len(model.classes) != 2:
        return data
    assert data.classes is not None
    (place,) = positions(data.classes[1:], model.classes)
    return data if place < 0 else replace(data, classes=[model.classes[1 - place], model.classes[place]])


def _plan(
    path: Path,
    columns: Columns,
    reading: Reading,
    truth: Truth,
    keep: Sequence[str],
    require_labels: bool,
    model: KnownModel,
) -> Plan:
    lacks_labels = require_labels and truth.labels is None and columns.is_table and reading.correct is None
    if lacks_labels and not any(conventions.is_named(name, conventions.CORRECT) for name in columns.names):
        raise no_label_error(columns)
    kept = dict(zip(keep, columns.find(keep, "--by"), strict=True))
    # A column that is kept is no class, but may still be the predictions.
    aside = [
        column
        for column in kept.values()
        if not conventions.is_named(columns.names[column], conventions.ROLES)
    ]
    named_id = find_id(columns, reading.id, ()) if reading.id else truth.joined_by
    roles = Chooser(columns, reading, truth.labels, {truth.column, named_id, *aside}, model).roles()
    if lacks_labels and roles.correct is None:
        raise no_label_error(columns)
    if named_id is None:
        named_id = find_id(columns, reading.id, {truth.column, *roles.columns})
    return Plan(path, reading, roles, truth, named_id, kept)


def _without_ignored(data: Confidences) -> Confidences:
    if data.known_labels is None or (counted := data.known_labels >= 0).all():
        return data
    if not counted.any():
        raise ValueError("every label is ignored")
    return data.at(counted)


def _warn_of_outputs(data: Predictions, columns: Columns, reading: Reading, roles: Roles) -> None:
    if reading.kind is None and data.kind == "logits":
        doubts.warn_of_probabilities(data)
    if reading.idk is None and columns.idk is None and data.known_labels is not None:
        doubts.warn_of_idk(data, doubts.highest_label(data))
    if roles.prediction is not None and data.values.ndim == 2:
        # Predictions that name no class, such as an abstention, say nothing of the reading.
        with suppress(ValueError):
            names = read_names(columns, roles.prediction)
            check_shape(names, data.rows)
            spellings = checks.header_spellings(data.classes) if data.classes else []
            predicted, _ = encode_labels(names, data.columns - data.idk, spellings, idk=False)
            doubts.warn_of_other_predictions(data, predicted, columns.names[roles.prediction])
