"""Tell a table's class columns from other numbers beside them, such as a loss or a row number."""

import re
import warnings
from collections import defaultdict

import numpy as np

from socrates_fast.predictions.records import Kind

IDK_NAME = re.compile(r"(.*[\W_])?idk\W?", re.I)
_NUMBERED = re.compile(r"(\D*)(\d{1,9})(\D*)")
_ENOUGH_ROWS = 10


def class_names(columns: dict[str, np.ndarray], labels: set[str], kind: Kind, idk: bool | None) -> list[str]:
    """The headers of `columns` that are classes or idk, given the distinct `labels`. Others get a warning."""
    whole = [name for name, cells in columns.items() if (cells == cells.round()).all()]
    rows = len(next(iter(columns.values())))
    if rows < _ENOUGH_ROWS or len(whole) == len(columns):
        whole = []
    # Whole numbers that never repeat name the rows.
    names = [name for name in columns if name not in whole or len(np.unique(columns[name])) < rows]

    if series := _series(names, labels, kind):
        ends = [name for name in names if name not in series and IDK_NAME.fullmatch(name)]
        if len(ends) > 1:
            stem = re.split(r"\d", series[0])[0]
            ends = [name for name in ends if name.startswith(stem)]
        following = names[names.index(series[-1]) + 1 :]
        if idk and not ends and following and not _NUMBERED.fullmatch(following[0]):
            ends = following[:1]
            if len(labels) < len(series):
                warnings.warn(
                    f"column {ends[0]!r} is read as idk, and {series[-1]!r} as a class", stacklevel=2
                )
        kept = {*series, *ends}
        if strays := [name for name in names if name not in kept]:
            warnings.warn(
                f"the classes are {series[0]!r} to {series[-1]!r}, so {strays[:8]} are not read", stacklevel=2
            )
        names = [name for name in names if name in kept]
    if kind == "logits" and (odd := [name for name in whole if name in names]):
        warnings.warn(f"column {odd[0]!r} holds only whole numbers but is read as a class", stacklevel=2)
    return names


def _series(names: list[str], labels: set[str], kind: Kind) -> list[str]:
    """Headers that count up, such as p0, p1, p2, if they have a column for every label."""
    if not all(label.isdecimal() for label in labels):
        return []
    numbered: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            numbered[match[1], match[3]][name] = int(match[2])
    highest = max(map(int, labels))
    found = [
        list(series)
        for series in numbered.values()
        if len(series) >= 2
        and sorted(series.values()) in ([*range(len(series))], [*range(1, len(series) + 1)])
        and highest <= max(series.values())
    ]
    chosen = found if len(found) < 2 else [series for series in found if series[0].lower()[0] == kind[0]]
    if found and len(chosen) != 1:
        raise ValueError(f"it has several series of columns, {[series[0] for series in found]}; keep one")
    return chosen[0] if chosen else []
