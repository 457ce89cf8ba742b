"""What every format gives: named columns of a table, or named arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from socrates_fast.class_names import folded
from socrates_fast.predictions.conventions import plain
from socrates_fast.predictions.formats import cells
from socrates_fast.predictions.messages import listed

HEAD_ROWS = 200
_BOOLEANS = dict.fromkeys(["1", "true", "yes", "t"], True) | dict.fromkeys(["0", "false", "no", "f"], False)


class Request(NamedTuple):
    """What a format is told beside the path.

    `names` are the columns that flags name and `classes` those of a selector, which both help to find the
    header. `labels_only` marks the file of --labels. Unless it is `whole`, the file may come in parts.
    """

    names: frozenset[str] = frozenset()
    labels_only: bool = False
    whole: bool = True
    class_dim: int | None = None
    classes: Sequence[str] = ()


@dataclass(frozen=True)
class Columns:
    """`load` gives the column at a position in `names`, so that one which has no role is never converted.

    `is_table` is false for arrays, which may differ in length. `headed` is false where the file names
    nothing. `idk` and `class_names` are what a file of arrays says of its outputs. `total_rows` is set for a
    chunk of a .npy file, and `matrix_name` for an array that is read as a table. `load_start` gives only
    the first part of a column.
    """

    names: list[str]
    load: Callable[[int], np.ndarray]
    is_table: bool = True
    headed: bool = True
    first_row: int = 0
    idk: bool | None = None
    class_names: list[str] | None = None
    total_rows: int | None = None
    matrix_name: str | None = None
    load_start: Callable[[int], np.ndarray] | None = None
    _heads: dict[int, np.ndarray] = field(default_factory=dict, init=False)
    _numbers: dict[int, np.ndarray] = field(default_factory=dict, init=False)

    @classmethod
    def joined(cls, parts: Sequence["Columns"]) -> "Columns":
        """Successive parts of one table, as one."""
        if len(parts) == 1:
            return parts[0]
        return replace(
            parts[0],
            load=lambda column: np.concatenate([part.load(column) for part in parts]),
            load_start=parts[0].load,
        )

    def head(self, column: int) -> np.ndarray:
        """A column's first rows, which show what it holds."""
        if column not in self._heads:
            whole = (self.load_start or self.load)(column)
            self._heads[column] = _flattened(whole)[:HEAD_ROWS].copy()
        return self._heads[column]

    @property
    def noun(self) -> str:
        return "column" if self.is_table else "array"

    def name(self, column: int | None) -> str | None:
        return None if column is None else self.names[column]

    def named(self, columns: Sequence[int]) -> list[str]:
        return [self.names[column] for column in columns]

    def find(self, names: Sequence[str], flag: str) -> list[int]:
        """The positions of the columns that a flag names: exactly, or else but for case and punctuation."""
        places: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            places.setdefault(name, []).append(column)
        found = []
        for name in names:
            matches = places.get(name) or [
                column for column, each in enumerate(self.names) if plain(each) == plain(name) != ""
            ]
            if not matches:
                raise ValueError(f"it has no {self.noun} {name!r} for {flag}, only {listed(self.names, 12)}")
            if len(matches) > 1:
                raise ValueError(f"two columns are named {name!r}")
            found += matches
        return found

    def find_ranges(self, names: Sequence[str], flag: str) -> list[int]:
        """`find`, where FIRST..LAST stands for those two columns and all between them."""
        present = set(self.names)
        ranges = [[name] if name in present else name.split("..", 1) for name in names]
        places = iter(self.find([end for ends in ranges for end in ends], flag))
        found: list[int] = []
        for ends in ranges:
            first = next(places)
            last = next(places) if len(ends) > 1 else first
            if last < first:
                raise ValueError(
                    f"{ends[1]!r} stands before {ends[0]!r}; a range of {flag} runs to the right"
                )
            found += range(first, last + 1)
        return found

    def values(self, column: int) -> np.ndarray:
        return _flattened(self.load(column))

    def text(self, column: int) -> np.ndarray:
        return cells.as_text(self.values(column))

    def numbers(self, column: int) -> np.ndarray:
        """A column as floats, or of a column of lists the first of each."""
        if column not in self._numbers:
            self._numbers[column] = cells.as_numbers(cells.first_items(self.values(column)))
        return self._numbers[column]

    def booleans(self, column: int) -> np.ndarray:
        """A column of 0 and 1, true and false, or yes and no."""
        found = cells.Categories.of(self.values(column))
        truths = [_BOOLEANS.get(folded(name)) for name in found.names]
        if None in truths:
            raise self.bad_cell(column, found.codes == truths.index(None), "true or false, 1 or 0")
        return np.array(truths)[found.codes]

    def is_readable(self, column: int) -> bool:
        """Whether an array loads. One that no role needs may hold anything, such as Python objects."""
        try:
            return len(self.head(column)) > 0
        except ValueError:
            return False

    def bad_cell(self, column: int, bad: np.ndarray, expected: str) -> ValueError:
        row = int(bad.argmax())
        cell = cells.as_text(self.values(column)[row : row + 1])[0]
        found = f"has {cell[:40]!r}" if cell else "is cut short or has nothing"
        where = f"row {self.first_row + row} {found} in {self.noun} {self.names[column]!r}"
        return ValueError(
            f"{where}, not {expected}" + " (rows count from 0 below the header)" * self.is_table
        )


def _flattened(values: np.ndarray) -> np.ndarray:
    """Shape (n, 1) as (n,)."""
    return values[:, 0] if values.shape[1:] == (1,) else np.atleast_1d(values)
