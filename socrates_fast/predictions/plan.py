"""A reading worked out for one file, which takes its columns, or each part of them, to a result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from socrates_fast.predictions import checks
from socrates_fast.predictions.columns import Columns
from socrates_fast.predictions.labels import Labels
from socrates_fast.predictions.reading import Reading, Summary
from socrates_fast.predictions.records import Confidences, Predictions
from socrates_fast.predictions.roles import Roles
from socrates_fast.predictions.truth import Truth


@dataclass(frozen=True)
class Plan:
    """`flags` is the reading as it was given. `id` and `kept` are columns that come back as text."""

    path: Path
    flags: Reading
    roles: Roles
    truth: Truth = field(default_factory=Truth)
    id: int | None = None
    kept: Mapping[str, int] = field(default_factory=dict)

    def take(self, columns: Columns, labels: Labels | None) -> Predictions | Confidences:
        """The checked values of `columns`. The summary counts the rows up to their end."""
        take = checks.take_outputs if self.roles.outputs else checks.take_confidences
        data = take(columns, self.roles, labels, self.flags)
        data = replace(data, summary=Summary(reading=self._reading(columns, data)))
        # An array that is merely named like ids may list something else.
        if self.id is not None and not (
            self.flags.id or columns.is_table or len(columns.values(self.id)) == data.rows
        ):
            return replace(self, id=None).take(columns, labels)
        rows = columns.first_row + data.rows
        shape = None
        if isinstance(data, Predictions):
            shape = data.values.shape if data.has_views else (rows, *data.values.shape[1:])
        roles = self.roles
        used = {
            self.truth.column,
            self.id,
            roles.confidence,
            roles.correct,
            *roles.outputs,
            *self.kept.values(),
        }
        used.add(roles.prediction if data.reading.prediction else None)
        left_out = [name for column, name in enumerate(columns.names) if column not in used]
        joined = self.truth.joined_by is not None
        return replace(
            data,
            summary=Summary(str(self.path), rows, data.reading, left_out, joined, shape),
            ids=None if self.id is None else _by_row(columns, self.id, data.rows),
            kept={name: _by_row(columns, column, data.rows) for name, column in self.kept.items()},
        )

    def _reading(self, columns: Columns, data: Predictions | Confidences) -> Reading:
        def name(column: int | None) -> str | None:
            return None if column is None else columns.names[column]

        roles = self.roles
        has_outputs = isinstance(data, Predictions)
        return replace(
            self.flags,
            kind=roles.kind,
            idk=data.idk if isinstance(data, Predictions) else self.flags.idk,
            label=self.truth.name,
            prediction=name(roles.prediction) if self.flags.prediction or not has_outputs else None,
            confidence=name(roles.confidence),
            correct=name(roles.correct),
            classes=roles.class_names or list(filter(None, columns.named(roles.outputs))) or None,
            id=self.flags.id if self.id is None else name(self.id),
            positive=roles.positive,
        )


def _by_row(columns: Columns, column: int, rows: int) -> np.ndarray:
    text = columns.text(column)
    if len(text) != rows:
        raise ValueError(f"it has {rows} rows, but {len(text)} entries in {columns.names[column]!r}")
    return text
