"""Find and read the labels: in the predictions file, or in a second file whose rows are matched to it."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from socrates_fast.class_names import MISSING, folded
from socrates_fast.predictions import conventions
from socrates_fast.predictions.formats import arrays, cells, opening, read_parts
from socrates_fast.predictions.formats.cells import Categories
from socrates_fast.predictions.formats.columns import Columns, Request
from socrates_fast.predictions.labels import Labels, from_one_hot
from socrates_fast.predictions.messages import comma_separated, either, flags, warn
from socrates_fast.predictions.reading import Reading
from socrates_fast.predictions.roles.ids import find_id, find_join
from socrates_fast.predictions.roles.refusals import no_label


@dataclass(frozen=True)
class LabelSource:
    """Where the labels are: in the `own` columns of the predictions, or `apart` and already in their order.

    `name` is the value of --label that finds them, and `joined_by` the predictions' column of ids.
    """

    name: str | None = None
    own: Sequence[int] = ()
    apart: Labels | None = None
    joined_by: int | None = None

    @classmethod
    def find(cls, columns: Columns, reading: Reading) -> "LabelSource":
        if reading.labels is None:
            own = _find_labels(columns, reading)
            return cls(_name(columns, own), own)
        path = Path(reading.labels)
        with opening(path):
            (table,) = read_parts(path, Request(frozenset(filter(None, (reading.label, reading.id))), True))
            found, labels = _read_second_file(table, reading, _output_names(columns, reading))
        name = _name(table, found) if table.headed or reading.label else None
        join = find_join(columns, table, found, reading.id, str(path))
        return cls(name, (), labels) if join is None else cls(name, (), labels[join.rows], join.column)

    def labels_of(self, part: Columns, reading: Reading) -> Labels | None:
        """The labels of a part of the predictions, or of them all."""
        if self.own:
            return _read_labels(
                part, self.own, reading, _output_names(part, reading) if self.own[1:] else set()
            )
        if self.apart is None or part.total_rows is None:
            return self.apart
        if self.apart.shape[:1] != (part.total_rows,):
            raise ValueError(
                f"it has {part.total_rows} rows, but there are {(*self.apart.shape, 1)[0]} labels"
            )
        stop = part.first_row + len(part.load(0))
        if isinstance(self.apart, np.memmap) and self.apart.filename:
            return arrays.read_rows(self.apart, part.first_row, stop)
        return self.apart[part.first_row : stop]


def read_names(columns: Columns, column: int) -> Categories:
    """A column of class names. Of lists, the first of each."""
    found = Categories.of(cells.first_items(columns.values(column)))
    if missing := [code for code, name in enumerate(found.names) if name in MISSING]:
        raise columns.bad_cell(column, np.isin(found.codes, missing), "a label")
    return found


def _name(columns: Columns, found: Sequence[int]) -> str | None:
    """The value of --label that finds these columns."""
    return comma_separated(columns.named(found)) if len(found) > 1 else columns.name(next(iter(found), None))


def _find_labels(columns: Columns, reading: Reading) -> list[int]:
    """The columns that --label names, or else the one with a usual name that is no class."""
    if reading.label is not None:
        is_one = reading.label in columns.names
        return columns.find_ranges(
            [reading.label] if is_one else next(csv.reader([reading.label], skipinitialspace=True)), "--label"
        )
    if not columns.is_table and "labels" in columns.names:
        return [columns.names.index("labels")]
    flagged = reading.column_names()
    named = [
        column
        for column, name in enumerate(columns.names)
        if name not in flagged and conventions.is_named(name, conventions.LABEL)
    ]
    # Beside `logits`, an array that cannot be read may be anything.
    if {"logits", "probs"} & set(columns.names):
        named = list(filter(columns.is_readable, named))
    # Lists are the labels of tokens, or else the best few classes.
    flat = [column for column in named if not cells.is_list(columns.head(column))]
    values = {column: [folded(text) for text in cells.as_text(columns.head(column))] for column in flat}
    if reading.class_dim is None and flat:
        named = [column for column in flat if not _is_class(columns, column, values)]
    best = conventions.best_named(columns.names, named, conventions.LABEL)
    if len(best) > 1:
        names = columns.named(best)
        raise ValueError(f"the {columns.noun}s {names} mean the same; pass {either('label', names)}")
    if best and not conventions.is_named(columns.names[best[0]], conventions.LABEL[:1]):
        chosen = values.get(best[0], [])
        for rival, found in values.items():
            if found != chosen and set(found) == set(chosen):
                warn(
                    f"the labels are read from {columns.names[best[0]]!r}, but {columns.names[rival]!r} has "
                    "the same classes in other rows; if it is the truth, pass "
                    + flags(label=columns.names[rival])
                )
    return best


def _is_class(columns: Columns, column: int, values: dict[int, list[str]]) -> bool:
    """Whether a column with a label's name holds the outputs of a class that is called `true` or `gold`."""
    name = columns.names[column]
    head = columns.head(column)
    if not cells.is_numeric(head) or "label" in name.lower():
        return False
    is_a_label = any(folded(name) in found for other, found in values.items() if other != column)
    # Labels such as 0.5 and 1.5 repeat, and outputs do not.
    return is_a_label or (
        cells.has_fractions(head) and (len(values) > 1 or 2 * len(set(values[column])) > len(head))
    )


def _read_second_file(table: Columns, reading: Reading, outputs: set[str]) -> tuple[list[int], Labels]:
    """With no usual name, the labels are the columns named as the `outputs` are, or all that are no id."""
    found = _find_labels(table, Reading(label=reading.label, id=reading.id, class_dim=reading.class_dim))
    # pandas.get_dummies writes `species_cat`.
    classes = [
        column
        for column, name in enumerate(table.names)
        if table.headed
        and outputs & set(map(conventions.plain, (name, re.split(r"[\W_]", name, maxsplit=1)[-1])))
    ]
    if reading.label is None and len(classes) > 1 and set(found) <= set(classes):
        found = classes
    elif not found:
        found = [*range(len(table.names))]
        if table.headed and len(found) > 1:
            ids = (reading.id, table.name(find_id(table, None, ())))
            found = [
                each
                for each in found
                if table.names[each] not in ids and not conventions.COUNTER.fullmatch(table.names[each])
            ]
        if len(found) != 1:
            try:
                return found, _read_labels(table, found, reading, outputs)
            except ValueError as error:
                raise ValueError(f"{no_label(table)} (read as one-hot labels, {error})") from error
    return found, _read_labels(table, found, reading, outputs)


def _output_names(columns: Columns, reading: Reading) -> set[str]:
    """The plain class names that the outputs could have: `cat` for a column of fractions named `p(cat)`."""
    names = [*(columns.class_names or reading.classes or ())]
    if columns.is_table and columns.headed:
        names += [name for each, name in enumerate(columns.names) if cells.has_fractions(columns.head(each))]
    return {conventions.plain(name.replace(conventions.output_mark(name), "", 1)) for name in names}


def _read_labels(columns: Columns, found: Sequence[int], reading: Reading, outputs: set[str]) -> Labels:
    if len(found) != 1:
        marks = np.stack([columns.booleans(column) for column in found], 1)
        if not columns.headed:
            return marks
        names = columns.named(found)
        if not outputs.issuperset(map(conventions.plain, names)):
            names = conventions.undecorated(names)
        return Categories(names, from_one_hot(marks, 1, columns.first_row), one_hot=names)
    (column,) = found
    values = columns.load(column)
    head = columns.head(column)
    if columns.is_table:
        if cells.is_list(head) and (reading.class_dim is not None or np.size(cells.items(head[0])) > 1):
            return cells.as_block(values, columns.names[column], columns.first_row)
    elif values.dtype.kind in "biuf":
        return values
    elif values.dtype.kind not in "US" or head.ndim > 1:
        raise ValueError(
            f"the labels have dtype {values.dtype} and shape {values.shape}; they must be whole numbers, or "
            "a list of class names"
        )
    return read_names(columns, column)
