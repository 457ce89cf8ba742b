"""Work out the roles of a file's columns from its first part, and take every part by them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from socrates_fast.predictions import conventions
from socrates_fast.predictions.checks.confidences import take_confidences
from socrates_fast.predictions.checks.outputs import take_outputs
from socrates_fast.predictions.checks.warnings import Inspector
from socrates_fast.predictions.formats import cells, opening, read_parts
from socrates_fast.predictions.formats.columns import Columns, Request
from socrates_fast.predictions.labels import Encoder, Labels
from socrates_fast.predictions.reading import KnownModel, Reading, Summary
from socrates_fast.predictions.records import NO_LABELS, Confidences, Predictions
from socrates_fast.predictions.roles.chooser import Chooser
from socrates_fast.predictions.roles.ids import find_id
from socrates_fast.predictions.roles.label_columns import LabelSource
from socrates_fast.predictions.roles.refusals import no_label

# With "unused", labels are text like any other, and all the text of a table is kept.
LabelUse = Literal["required", "optional", "unused"]


def read_file(
    path: Path, reading: Reading, model: KnownModel, use: LabelUse, *, whole: bool, keep: Sequence[str] = ()
) -> Iterator[Predictions | Confidences]:
    """Yield a file's checked predictions in parts, or `whole` as one. Every way of reading comes here."""
    names = reading.column_names() | set(keep)
    request = Request(names, whole=whole, class_dim=reading.class_dim, classes=model.classes or ())
    with opening(path):
        for part in read_parts(path, request):
            if not part.first_row:
                reading = _completed(reading, part)
                source = LabelSource() if use == "unused" else LabelSource.find(part, reading)
            labels = source.labels_of(part, reading)
            if not part.first_row:
                plan = _Plan(part, reading, Encoder(reading.ignore_index, model), source, labels, use, keep)
                inspector = Inspector(
                    reading, plan.roles, kind_is_assumed=bool(model.kind) or use == "unused"
                )
            data = plan.take(path, part, labels)
            if isinstance(data, Confidences):
                if use == "required" and data.correct is None:
                    raise ValueError(NO_LABELS)
                data = _without_ignored(data)
            inspector.add(part, data)
            yield data
        inspector.finish(part, data)


def _completed(reading: Reading, columns: Columns) -> Reading:
    """The flags as they apply to a matrix that is read as a table, and to the CSV of `apply` or `predict`."""
    if reading.classes == (columns.matrix_name,):
        return replace(reading, classes=None)
    other_roles = (reading.prediction, reading.correct, reading.classes, reading.positive)
    if (
        conventions.are_decisions(columns.names)
        and not any(other_roles)
        and "class" not in reading.column_names()
    ):
        return replace(reading, prediction="class", confidence=reading.confidence or "confidence")
    return reading


class _Plan:
    """The role of each column of one file. `_id` and `_kept` are the columns that come back as text."""

    def __init__(
        self,
        columns: Columns,
        reading: Reading,
        encoder: Encoder,
        source: LabelSource,
        labels: Labels | None,
        use: LabelUse,
        keep: Sequence[str],
    ) -> None:
        self._reading = reading
        self._encoder = encoder
        self._source = source
        lacks_labels = use == "required" and labels is None and columns.is_table and reading.correct is None
        if lacks_labels and not any(
            conventions.is_named(name, conventions.CORRECT) for name in columns.names
        ):
            raise no_label(columns)
        self._kept = dict(zip(keep, columns.find(keep, "--by"), strict=True))
        self._id = find_id(columns, reading.id, ()) if reading.id else source.joined_by
        # A column that is kept is no class, but may still be the predictions.
        taken = [
            each for name, each in self._kept.items() if not conventions.is_named(name, conventions.ROLES)
        ]
        if use == "unused" and reading.label:
            taken += columns.find([reading.label], "--label")
        self.roles = Chooser(columns, reading, labels, encoder, {*source.own, self._id, *taken}).roles()
        if lacks_labels and self.roles.correct is None:
            raise no_label(columns)
        if self._id is None:
            self._id = find_id(columns, reading.id, {*source.own, *self.roles.columns})
        if use == "unused" and columns.is_table:
            self._keep_all_text(columns)

    def take(self, path: Path, columns: Columns, labels: Labels | None) -> Predictions | Confidences:
        """The checked values of one part. Its summary counts the rows up to its end."""
        roles = self.roles
        data: Predictions | Confidences
        if roles.outputs:
            data = take_outputs(columns, roles, labels, self._reading, self._encoder)
        else:
            data = take_confidences(columns, roles, labels, self._encoder)
        data = replace(data, summary=Summary(reading=self._reading))
        # An array that is merely named like ids may list something else.
        if self._id is not None and not self._reading.id and len(columns.values(self._id)) != data.rows:
            self._id = None
        rows = columns.first_row + data.rows
        shape = None
        if isinstance(data, Predictions):
            shape = data.values.shape if data.has_views else (rows, *data.values.shape[1:])
        used = {*self._source.own, self._id, *roles.columns, *self._kept.values()}
        if shape is not None and roles.prediction not in self._kept.values():
            used.discard(roles.prediction)
        left_out = [name for column, name in enumerate(columns.names) if column not in used]
        joined = self._source.joined_by is not None
        return replace(
            data,
            summary=Summary(str(path), rows, self._whole_reading(columns, data), left_out, joined, shape),
            ids=None if self._id is None else _text_by_row(columns, self._id, data.rows),
            kept={name: _text_by_row(columns, column, data.rows) for name, column in self._kept.items()},
        )

    def _keep_all_text(self, columns: Columns) -> None:
        """Keep the ids, text and whole numbers. A name that repeats gets its column's number."""
        used = self.roles.columns
        for column, name in enumerate(columns.names):
            head = columns.head(column)
            is_text = not cells.is_numeric(head) and (isinstance(head[0], str) or not cells.is_list(head))
            is_whole = cells.is_numeric(head) and not cells.has_fractions(head)
            if column == self._id or (column not in used and (is_text or is_whole)):
                self._kept[f"{name}_{column}" if name in self._kept else name] = column

    def _whole_reading(self, columns: Columns, data: Predictions | Confidences) -> Reading:
        """The flags that would read the file in the same way with no help from convention."""
        roles = self.roles
        given = self._reading
        has_outputs = isinstance(data, Predictions)
        return replace(
            given,
            kind=roles.kind,
            idk=data.idk if isinstance(data, Predictions) else given.idk,
            label=self._source.name,
            prediction=columns.name(roles.prediction) if given.prediction or not has_outputs else None,
            confidence=columns.name(roles.confidence),
            correct=columns.name(roles.correct),
            classes=roles.class_names or list(filter(None, columns.named(roles.outputs))) or None,
            id=given.id if self._id is None else columns.name(self._id),
            positive=roles.positive,
        )


def _text_by_row(columns: Columns, column: int, rows: int) -> np.ndarray:
    text = columns.text(column)
    if len(text) != rows:
        raise ValueError(f"it has {rows} rows, but {len(text)} entries in {columns.names[column]!r}")
    return text


def _without_ignored(data: Confidences) -> Confidences:
    if data.known_labels is None or (counted := data.known_labels >= 0).all():
        return data
    if not counted.any():
        raise ValueError("every label is ignored")
    return data.at(counted)
