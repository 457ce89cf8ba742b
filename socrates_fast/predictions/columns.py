"""What the columns of a predictions table mean."""

import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from socrates_fast.predictions.arrays import as_text
from socrates_fast.predictions.labels import canonical
from socrates_fast.predictions.records import Confidences, Contents, Kind
from socrates_fast.predictions.strays import class_names
from socrates_fast.predictions.table import Table, open_table

# Headers are matched in lower case, with letters and digits only. An earlier pattern beats a later one.
_TRUE = r"(true|actual|gold|gt|groundtruth)(label|class|y)?s?|ytrue|truth"
_LABEL = (_TRUE, r"labels?", r"targets?|y|class")
_PREDICTION = (r"(pred|predicted|prediction)(label|class|y)?s?|ypred|yhat",)
_CONFIDENCE = (r"conf|confidences?(score)?|maxprob(ability)?", r"score|prob|probability")
_ROW_NAME = re.compile(r"unnamed: \d+|__index_level_\d+__|level_\d+|(.*[ _-])?(id|idx|index)|row|#", re.I)
_COUNTING = "rows count from 0 below the header"


def read_table(
    path: Path, kind: Kind | None, labels: np.ndarray | None, idk: bool | None
) -> Contents | Confidences:
    """Read a column for each class, or a predicted label and a confidence. `labels` replace its own."""
    with open_table(path, lambda rows: _find_header(rows, labelled=labels is None)) as table:
        if not len(table):
            raise ValueError("it has a header but no rows")
        own = None
        if labels is None:
            labels = _names(table, own := _label_column(table.headers))
        named = {canonical(name).casefold() for name in np.unique(as_text(labels)).tolist()}
        # A class may be called `id` or `score`: a header that occurs as a label is a class column.
        headers = ["" if canonical(header).casefold() in named else header for header in table.headers]
        prediction, confidence = _find(headers, _PREDICTION), _find(headers, _CONFIDENCE)
        _check_unnamed(table)
        others = [column for column, header in enumerate(table.headers) if header and column != own]
        numeric = _numeric(table, others)
        numeric = {
            column: cells for column, cells in numeric.items() if not _has_role(headers[column], cells)
        }
        if prediction is None or confidence is None or (kind is not None and len(numeric) >= 2):
            return _class_columns(table, numeric, kind, labels, idk)
        if kind == "logits":
            raise ValueError("it holds confidences, but --kind says logits")
        return _confidences(table, labels, prediction, confidence)


def read_label_table(path: Path) -> np.ndarray:
    """Read a table with a label column, or one bare column of labels."""

    def find_header(rows: list[list[str]]) -> int | None:
        named = [number for number, row in enumerate(rows) if _find(row, _LABEL) is not None]
        bare = not any(cell for row in rows for cell in row[1:])
        # Below the first row of a bare column, only "label" is a header: a class may be called "y".
        named = [
            number for number in named if not (bare and number) or _matches(rows[number][0], ".*labels?")
        ]
        return named[0] if named else None if bare else 0

    with open_table(path, find_header) as table:
        _check_unnamed(table)
        return _names(table, _label_column(table.headers) if any(table.headers) else 0)


def _matches(header: str, pattern: str) -> bool:
    return re.fullmatch(pattern, re.sub(r"[\W_]", "", header.lower())) is not None


def _has_role(header: str, cells: np.ndarray) -> bool:
    """Whether a column of numbers is no class. Labels and indices are whole, so a class may be called "y"."""
    if _matches(header, "|".join(_CONFIDENCE)):
        return True
    named = _ROW_NAME.fullmatch(header) or _matches(header, "|".join((*_LABEL, *_PREDICTION, "(is)?correct")))
    return bool(named) and not (np.floor(cells) < cells).any()


def _find(headers: list[str], patterns: tuple[str, ...]) -> int | None:
    for pattern in patterns:
        found = [column for column, header in enumerate(headers) if _matches(header, pattern)]
        if len(found) > 1:
            raise ValueError(f"the columns {[headers[column] for column in found]} mean the same; keep one")
        if found:
            return found[0]
    return None


def _find_header(rows: list[list[str]], *, labelled: bool) -> int:
    """The first row of several cells that names the label column, or else the first that is full."""
    for number, row in enumerate(rows):
        if sum(map(bool, row)) > 1 and any(_matches(cell, "|".join(_LABEL)) for cell in row):
            return number
    filled = [sum(map(bool, row)) for row in rows]
    number = next(number for number, count in enumerate(filled) if count >= min(max(filled), 2))
    if not labelled and any(
        re.fullmatch(r"[+-]?\d*[.,]\d+(e[+-]?\d+)?", cell, re.I) for cell in rows[number]
    ):
        raise ValueError("its first row holds numbers; add a header that names each column")
    return number


def _label_column(headers: list[str]) -> int:
    column = _find(headers, _LABEL)
    if column is None:
        raise ValueError(
            f"it has no label column among {list(filter(None, headers))[:8]}; name one 'label' or "
            "'true_label', and separate columns by commas, semicolons or tabs"
        )
    return column


def _check_unnamed(table: Table) -> None:
    """Only a pandas index, which comes first, may have values and no header."""
    for column, header in enumerate(table.headers):
        if column and not header and (filled := table.text(column) != "").any():
            raise ValueError(f"row {filled.argmax()} has a value in column {column + 1}, which has no header")


def _bad_cell(table: Table, column: int, bad: np.ndarray, expected: str) -> ValueError:
    row = int(bad.argmax())
    cell = str(table.text(column)[row])
    found = f"has {cell[:40]!r}" if cell else "is cut short or has nothing"
    return ValueError(f"row {row} {found} in column {table.headers[column]!r}, not {expected} ({_COUNTING})")


def _names(table: Table, column: int) -> np.ndarray:
    names = table.text(column)
    missing = np.isin(names, ["", "NaN", "nan", "#N/A"])
    if missing.any():
        raise _bad_cell(table, column, missing, "a label")
    return names


def _numeric(table: Table, columns: list[int]) -> dict[int, np.ndarray]:
    """The columns that hold numbers. One that holds only text, such as file names, is passed over."""
    numeric = {}
    for column, cells in zip(columns, table.numbers(columns) if columns else [], strict=True):
        if cells.count() or not np.char.str_len(table.text(column)).any():
            numeric[column] = cells.filled(np.nan)
    return numeric


def _class_columns(
    table: Table, numeric: dict[int, np.ndarray], kind: Kind | None, labels: np.ndarray, idk: bool | None
) -> Contents:
    if len(numeric) < 2:
        raise ValueError(
            f"its columns are {list(filter(None, table.headers))[:8]}; besides the label it needs a column "
            "of numbers for each class, or 'pred_label' and 'confidence'"
        )
    if kind is None:
        raise ValueError(
            "it has a column for each class; say what they hold, with --kind logits or --kind probs"
        )
    headers = [table.headers[column] for column in numeric]
    if len(set(headers)) < len(headers):
        raise ValueError(f"two columns are named {Counter(headers).most_common(1)[0][0]!r}")
    columns = dict(zip(headers, numeric.values(), strict=True))
    classes = class_names(columns, set(_canonical(np.unique(as_text(labels))).tolist()), kind, idk)
    for name in classes:
        if (bad := ~(columns[name] < np.inf)).any():
            raise _bad_cell(table, table.headers.index(name), bad, "a finite number")
    return Contents(
        np.stack([columns[name] for name in classes], 1), labels, kind, None, classes, headers=True
    )


def _confidences(table: Table, labels: np.ndarray, prediction: int, confidence: int) -> Confidences:
    values = table.numbers([confidence])[0].filled(np.nan)
    # Rounding leaves values such as 1.00001 in ordinary files.
    valid = (values >= 0) & (values <= 1.001)
    if not valid.all():
        raise _bad_cell(table, confidence, ~valid, "a confidence in [0, 1]")
    if labels.size != len(values):
        raise ValueError(f"it has {len(values)} rows, but there are {labels.size} labels")
    true, predicted = _canonical(as_text(labels).reshape(-1)), _canonical(_names(table, prediction))
    ignored = np.char.startswith(true, "-") & ~np.isin(true, predicted)
    if ignored.any():
        row = ignored.argmax()
        raise ValueError(f"label {str(true[row])!r} in row {row} is out of range ({_COUNTING})")
    # Letter case counts only where it tells two labels apart.
    distinct = np.unique(true)
    if len(np.unique(np.char.lower(distinct))) == len(distinct):
        known = {name.lower(): name for name in distinct.tolist()}
        names, inverse = np.unique(predicted, return_inverse=True)
        predicted = np.array([known.get(name.lower(), name) for name in names.tolist()])[inverse]
    correct = true == predicted
    if len(distinct) == 2 and np.isin(predicted, distinct).all() and (low := values < 0.499).any():
        warnings.warn(
            f"there are two classes, but row {low.argmax()} has a confidence below 0.5; it must be the "
            "probability of the predicted class, not of the positive one",
            stacklevel=2,
        )
    if not correct.any() and np.char.isdigit(true).all() != np.char.isdigit(predicted).all():
        raise ValueError(
            f"labels such as {str(true[0])!r} never equal predictions such as {str(predicted[0])!r}; "
            "spell both the same way"
        )
    return Confidences(values.clip(max=1), correct)


def _canonical(names: np.ndarray) -> np.ndarray:
    distinct, inverse = np.unique(names, return_inverse=True)
    return np.array([canonical(name) for name in distinct.tolist()])[inverse]
