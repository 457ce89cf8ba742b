"""Recognise the outputs of the best few classes, which look like those of every class."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from socrates_fast.class_names import canonical
from socrates_fast.predictions import conventions
from socrates_fast.predictions.formats import cells
from socrates_fast.predictions.formats.columns import Columns
from socrates_fast.predictions.limits import SUM_TOLERANCE
from socrates_fast.predictions.reading import Kind
from socrates_fast.predictions.roles.class_columns import numbered


class TopK(NamedTuple):
    """The columns of the ranked classes and of their outputs, best first. Either may be one of lists.

    `kind` is what the names of the outputs say. `in_range` is whether they could be probabilities.
    """

    classes: list[int]
    outputs: list[int]
    kind: Kind | None
    in_range: bool = False


def find_top_k(columns: Columns, among: Sequence[int], prediction: int | None) -> TopK | None:
    """Outputs that fall from left to right in every row, beside the classes that they belong to."""
    groups = {
        "".join(stem): sorted(series, key=series.__getitem__)
        for stem, series in numbered(columns.names, among if columns.headed else ()).items()
    }
    groups |= {columns.names[column]: [column] for column in among if cells.is_list(columns.head(column))}
    ranked = [group for stem, group in groups.items() if _ranks_classes(columns, stem, group)]
    varied = prediction is not None and len(set(cells.as_text(columns.head(prediction)))) > 1
    found = []
    for stem, group in groups.items():
        if group in ranked or not (ranked or varied) or (outputs := _falling(columns, group)) is None:
            continue
        partners = [each for each in ranked if len(_head(columns, each)[0]) == outputs.shape[1]]
        named = "top" in stem.lower() or (outputs.shape[1] > 2 and len(outputs) >= 10)
        if partners or (varied and named):
            in_range = outputs.min() >= 0 and outputs.sum(1).max() <= 1 + SUM_TOLERANCE
            kind = conventions.stated_kind(stem) or ("probs" if "conf" in stem.lower() else None)
            found.append(TopK(partners[0] if partners else [prediction or 0], group, kind, in_range))
    if found:
        return max(found, key=lambda each: each.kind == "probs" and each.in_range)
    return next((TopK(group, [], None) for group in ranked if "top" in columns.names[group[0]].lower()), None)


def _head(columns: Columns, group: list[int]) -> list[list[str]]:
    if len(group) > 1:
        return np.stack([cells.as_text(columns.head(column)) for column in group], 1).tolist()
    return [list(map(str, cells.items(cell))) for cell in columns.head(group[0])]


def _ranks_classes(columns: Columns, stem: str, group: list[int]) -> bool:
    # Under other names it takes three columns, since a pair could be any two counts.
    usual = conventions.is_named(stem, conventions.TOP_CLASSES)
    if not (usual or 2 < len(group) <= 100) or columns.head(group[0]).ndim > 2:
        return False
    rows = _head(columns, group)
    values = {cell for row in rows for cell in row}
    # One-hot labels of two classes also differ within a row.
    one_hot = set(map(canonical, values)) <= {"0", "1"} and len(set(map(tuple, rows))) == 1
    distinct = all(len(set(row)) == len(row) > 1 for row in rows)
    return distinct and not one_hot and not cells.has_fractions(cells.as_objects(list(values)))


def _falling(columns: Columns, group: list[int]) -> np.ndarray | None:
    try:
        if len(group) > 1:
            outputs = np.stack([cells.as_numbers(columns.head(column)) for column in group], 1)
        else:
            outputs = cells.as_block(columns.head(group[0]), "")
    except ValueError:
        return None
    falls = outputs.ndim == 2 and outputs.dtype.kind == "f" and (outputs[:, :-1] >= outputs[:, 1:]).all()
    return outputs if falls and cells.has_fractions(outputs) else None
