"""Find the column that names each row, and match two files' rows by it."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from socrates_fast.class_names import canonical
from socrates_fast.predictions import conventions
from socrates_fast.predictions.formats import cells
from socrates_fast.predictions.formats.columns import Columns
from socrates_fast.predictions.messages import either, flags, listed, warn

_BY_POSITION = f"to pair the rows in their order, pass {flags(id='')}"


class Join(NamedTuple):
    """The id column of the predictions, and for each of their rows its row among the labels."""

    column: int
    rows: np.ndarray


def find_id(columns: Columns, name: str | None, taken: Collection[int | None]) -> int | None:
    """The column that --id names, or else the first with a usual name, preferring one with no repeats."""
    if name is not None:
        return columns.find([name], "--id")[0] if name else None
    named = [
        column
        for column, header in enumerate(columns.names)
        if column not in taken and _is_id(header) and _could_name_rows(columns, column)
    ]
    return min(named, key=lambda column: _repeats(cells.as_text(columns.head(column))), default=None)


def match_ids(wanted: np.ndarray, offered: np.ndarray, other: str) -> np.ndarray:
    """Return the position in `offered` of each id in `wanted`.

    Args:
        wanted: One file's ids, as an array of text.
        offered: Another file's ids.
        other: The name of that other file, for messages.

    Raises:
        ValueError: If an id repeats or is not offered.

    Example:
        >>> match_ids(np.array(["b", "7"]), np.array(["7.0", "b"]), "labels.csv").tolist()
        [1, 0]
    """
    ours = wanted.tolist()
    theirs = offered.tolist()
    if not set(theirs).issuperset(ours):
        ours = list(map(canonical, ours))
        theirs = list(map(canonical, theirs))
    if ours == theirs:
        return np.arange(len(ours))
    for ids, where in ((ours, ""), (theirs, f" in {other}")):
        if _repeats(ids):
            repeated = [name for name, count in Counter(ids).items() if count > 1]
            raise ValueError(f"the ids {listed(repeated)} repeat{where}; {_BY_POSITION}")
    rows = {name: row for row, name in enumerate(theirs)}
    if missing := [name for name in ours if name not in rows]:
        raise ValueError(f"the ids {listed(missing)} are not in {other}; {_BY_POSITION}")
    return np.array([rows[name] for name in ours])


def find_join(
    columns: Columns, table: Columns, labels: list[int], name: str | None, other: str
) -> Join | None:
    """How the rows of predictions match those of a `table` of labels, or None if only their order can say."""
    if name == "" or len(table.names) == 1:
        return None
    pairs = _pairs(columns, table, labels, name)
    joins: list[tuple[Join, int]] = []
    failures = []
    for ours, theirs in pairs:
        header = columns.names[ours]
        try:
            rows = match_ids(columns.text(ours), table.text(theirs), other)
        except ValueError as error:
            same_name = conventions.plain(header) == conventions.plain(table.names[theirs])
            if same_name and (name is not None or _is_id(header)):
                failures.append(error)
            continue
        if name is None and conventions.COUNTER.fullmatch(header):
            if (rows != np.arange(len(rows))).any():
                warn(
                    f"the row numbers in {header!r} are in another order in {other}; if they name the same "
                    f"rows, pass {flags(id=header)}"
                )
        # A column that repeats, in the same order in both files, does not show that the rows match.
        elif name is not None or not _repeats(columns.text(ours)):
            joins.append((Join(ours, rows), theirs))
    if not joins:
        if failures:
            raise failures[0]
        if name is not None:
            warn(f"{other} has no column {name!r}, so its labels are taken in row order")
        return None
    join, theirs = joins[0]
    if rivals := [rival for rival, _ in joins if not np.array_equal(rival.rows, join.rows)]:
        choices = either("id", [columns.names[each.column] for each in (join, *rivals)])
        raise ValueError(f"its rows match those of {other} in more than one way; pass {choices}")
    if len(spare := np.delete(table.text(theirs), join.rows)):
        warn(f"the ids {listed(spare.tolist())} of {other} have no prediction")
    return join


def _pairs(columns: Columns, table: Columns, labels: list[int], name: str | None) -> list[tuple[int, int]]:
    """Columns of one name in both files, and columns of text that have an id's name in each."""
    ours: Sequence[int] = range(len(columns.names)) if name is None else columns.find([name], "--id")
    theirs = [column for column in range(len(table.names)) if column not in labels]
    places = {conventions.plain(table.names[column]): column for column in theirs}
    pairs = []
    for column in ours:
        header = columns.names[column]
        if conventions.plain(header) in places:
            partners = [places[conventions.plain(header)]]
        elif name is not None:
            partners = [each for each in theirs if _is_id(table.names[each])]
        elif _is_id(header) and columns.is_readable(column) and not cells.is_numeric(columns.head(column)):
            partners = [each for each in theirs if not cells.is_numeric(table.head(each))]
        else:
            continue
        if name is not None or _could_name_rows(columns, column):
            pairs += [(column, partner) for partner in partners if table.is_readable(partner)]
    return pairs


def _is_id(name: str) -> bool:
    is_role = conventions.is_named(
        name, (*conventions.ROLES, r"(class|label|pred|target|fold)(id|idx|index)")
    )
    return bool(conventions.ID.fullmatch(name)) and not conventions.COUNTER.fullmatch(name) and not is_role


def _could_name_rows(columns: Columns, column: int) -> bool:
    if not columns.is_readable(column):
        return False
    head = columns.head(column)
    if isinstance(head[0], dict | bytearray):
        return False
    return not cells.is_list(head) and not (cells.is_numeric(head) and cells.has_fractions(head))


def _repeats(ids: Collection[str]) -> bool:
    return len(set(ids)) < len(ids)
