"""The labels of a predictions file: its own, or those of a second file, in the predictions' order."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from socrates_fast.predictions import arrays, conventions
from socrates_fast.predictions.cells import Categories
from socrates_fast.predictions.columns import Columns
from socrates_fast.predictions.formats import opening, read_columns
from socrates_fast.predictions.header import Request
from socrates_fast.predictions.ids import find_id, find_join
from socrates_fast.predictions.labels import Labels, find_label, no_label_error, read_labels
from socrates_fast.predictions.reading import Reading


@dataclass(frozen=True)
class Truth:
    """Labels, and the name of their column. `column` and `joined_by` are columns of the predictions."""

    labels: Labels | None = None
    name: str | None = None
    column: int | None = None
    joined_by: int | None = None

    @classmethod
    def within(cls, columns: Columns, reading: Reading) -> "Truth":
        column = find_label(columns, reading)
        if column is None:
            return cls()
        return cls(read_labels(columns, column, reading), columns.names[column], column)

    def between(self, start: int, stop: int) -> Labels | None:
        labels = self.labels
        if isinstance(labels, Categories):
            return Categories(labels.names, labels.codes[start:stop])
        if isinstance(labels, np.memmap) and labels.filename:
            return arrays.read_rows(labels, start, stop)
        return None if labels is None else labels[start:stop]


class LabelsFile:
    """The file that --labels names. With no usual name, its label column is the only one that is no id."""

    def __init__(self, path: str | Path, reading: Reading) -> None:
        self._path = Path(path)
        self._reading = reading
        with opening(self._path):
            names = frozenset(filter(None, (reading.label, reading.id)))
            self._table = read_columns(self._path, Request(names, labels_only=True))
            self._column = self._find_label()
            self._labels = read_labels(self._table, self._column, reading)

    def _find_label(self) -> int:
        table = self._table
        reading = self._reading
        column = find_label(table, Reading(label=reading.label, id=reading.id, class_dim=reading.class_dim))
        if column is not None or len(table.names) == 1:
            return column or 0
        id_column = find_id(table, None, ())
        others = [
            column
            for column, name in enumerate(table.names)
            if column != id_column and name != reading.id and not conventions.COUNTER.fullmatch(name)
        ]
        if len(others) != 1:
            raise no_label_error(table)
        return others[0]

    def matched_to(self, columns: Columns) -> Truth:
        table = self._table
        labels = self._labels
        name = table.names[self._column] if table.headed or self._reading.label else None
        join = find_join(columns, table, self._column, self._reading.id, str(self._path))
        if join is None:
            return Truth(labels, name)
        if isinstance(labels, Categories):
            used, codes = np.unique(labels.codes[join.rows], return_inverse=True)
            labels = Categories([labels.names[code] for code in used], codes)
        else:
            labels = labels[join.rows]
        return Truth(labels, name, joined_by=join.column)
