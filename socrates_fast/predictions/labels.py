"""Find the labels, and turn them from numbers or class names into column numbers."""

import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np

from socrates_fast.predictions import cells, conventions
from socrates_fast.predictions.cells import Categories, canonical, folded
from socrates_fast.predictions.columns import Columns
from socrates_fast.predictions.reading import Reading, either, flags, listed

# Numbers from an array are positions, of any shape. Anything else may be names.
Labels = np.ndarray | Categories
_MISSING = ("", "NaN", "nan", "#N/A")
_USUAL_IGNORED = ("-100", "-1", "255")


def find_label(columns: Columns, reading: Reading) -> int | None:
    """The column that --label names, or else the one with a usual name that is no class."""
    if reading.label is not None:
        return columns.find([reading.label], "--label")[0]
    if not columns.is_table and "labels" in columns.names:
        return columns.names.index("labels")
    spoken_for = reading.column_names()
    named = [
        column
        for column, name in enumerate(columns.names)
        if name not in spoken_for and conventions.is_named(name, conventions.LABEL)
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
    if not best:
        return None
    is_certain = conventions.is_named(columns.names[best[0]], conventions.LABEL[:1])
    chosen = [] if is_certain else values.get(best[0], [])
    for rival, found in values.items():
        if found != chosen and set(found) == set(chosen):
            warnings.warn(
                f"the labels are read from {columns.names[best[0]]!r}, but {columns.names[rival]!r} has the "
                f"same classes in other rows; if it is the truth, pass {flags(label=columns.names[rival])}",
                stacklevel=2,
            )
    return best[0]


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


def no_label_error(columns: Columns) -> ValueError:
    """Offer the columns whose values name other columns, or else any whose values repeat."""
    repeating = {}
    for column, name in enumerate(columns.names):
        head = columns.head(column)
        if not (
            cells.is_list(head) or cells.has_fractions(head) or conventions.is_named(name, conventions.ROLES)
        ):
            found = set(map(folded, cells.as_text(head)))
            if len(found) < len(head):
                repeating[name] = found
    headers = "\n".join(map(folded, columns.names))
    naming = [name for name, found in repeating.items() if all(value and value in headers for value in found)]
    choices = either("label", (naming or list(repeating) or ["NAME"])[:4])
    hint = "; separate columns by commas, semicolons or tabs" * (len(columns.names) == 1)
    return ValueError(
        f"it has no label column among {listed(columns.names, 8)}; pass {choices}, or --labels FILE{hint}"
    )


def read_labels(columns: Columns, column: int, reading: Reading) -> Labels:
    values = columns.load(column)
    if columns.is_table and reading.class_dim is not None and cells.is_list(columns.head(column)):
        return cells.as_block(values, columns.names[column], columns.first_row)
    if not columns.is_table and values.dtype.kind in "biuf":
        return values
    if not columns.is_table and (values.dtype.kind not in "US" or columns.head(column).ndim > 1):
        raise ValueError(
            f"the labels have dtype {values.dtype} and shape {values.shape}; they must be whole numbers, or "
            "a list of class names"
        )
    if cells.is_list(columns.head(column)) and np.size(cells.items(columns.head(column)[0])) > 1:
        raise ValueError(
            f"the labels in {columns.names[column]!r} are lists; expected one class for each row, not "
            "one-hot, or for tokens --class-dim"
        )
    return read_names(columns, column)


def read_names(columns: Columns, column: int) -> Categories:
    """A column of class names. Of lists, the first of each."""
    names = Categories.of(cells.first_items(columns.values(column)))
    missing = [code for code, name in enumerate(names.names) if name in _MISSING]
    if missing:
        raise columns.bad_cell(column, np.isin(names.codes, missing), "a label")
    return names


def as_categories(labels: Labels) -> Categories:
    if isinstance(labels, Categories):
        return labels
    check_shape(labels, len(np.atleast_1d(labels)))
    return Categories.of(np.asarray(labels, np.int8 if labels.dtype == bool else None).reshape(-1))


def counted_labels(labels: Labels | None, ignore_index: int | None) -> Categories | None:
    """The labels that are not ignored, by name. Those of tokens and pixels are only ever positions."""
    if labels is None or (isinstance(labels, np.ndarray) and labels.shape[1:] not in ((), (1,))):
        return None
    names, codes = as_categories(labels)
    counted = ~is_ignored(names, ignore_index)
    kept = [name for name, counts in zip(names, counted, strict=True) if counts]
    return Categories(kept, (counted.cumsum() - 1)[codes[counted[codes]]]) if kept else None


def check_shape(labels: Labels, rows: int, outputs: tuple[int, ...] = ()) -> None:
    """Refuse all but one label for each row, of outputs that have no class dimension."""
    shape = labels.codes.shape if isinstance(labels, Categories) else labels.shape
    if not shape or shape[1:] not in ((), (1,)):
        fitting = [dim for dim in range(1, len(outputs)) if outputs[:dim] + outputs[dim + 1 :] == shape]
        if fitting:
            choices = " or ".join(f"--class-dim {dim}" for dim in fitting)
            raise ValueError(
                f"the outputs have shape {outputs} and the labels {shape}; for tokens or pixels, pass "
                f"{choices}"
            )
        raise ValueError(f"the labels have shape {shape}; expected one class for each row, not one-hot")
    if shape[0] != rows:
        raise ValueError(f"it has {rows} rows, but there are {shape[0]} labels")


def encode_labels(
    labels: Labels,
    count: int,
    spellings: list[list[str]],
    *,
    idk: bool,
    ignore_index: int | None = None,
    first_row: int = 0,
) -> tuple[np.ndarray, list[str] | None]:
    """Return int64 labels in [0, count), and the list of `spellings` that they were written in, if any.

    Numbers are positions. Text is read in whichever way explains the most rows: as the names of one of
    `spellings`, the earlier the better, or else as positions.
    """
    names = None
    if isinstance(labels, Categories):
        ways = [*spellings, [str(position) for position in range(count)], *[["false", "true"]] * (count == 2)]
        attempts = [positions(labels.names, way) for way in ways]
        rows = np.bincount(labels.codes, minlength=len(labels.names))
        best = int(np.argmax([rows[attempt >= 0].sum() for attempt in attempts]))
        names = spellings[best] if best < len(spellings) else None
        ignored = is_ignored(labels.names, ignore_index)
        encoded = np.where(ignored, ignore_index or 0, attempts[best])[labels.codes]
        valid = (ignored | (attempts[best] >= 0))[labels.codes]
    else:
        encoded = labels
        valid = (labels >= 0) & (labels < count)
        if labels.dtype.kind == "f":
            valid &= labels == np.floor(labels)
        if ignore_index is not None:
            valid |= labels == np.int64(ignore_index)
    if valid.all():
        return encoded.astype(np.int64), names

    row, *position = map(int, np.unravel_index(valid.argmin(), valid.shape))
    label = (
        labels.names[labels.codes[row]] if isinstance(labels, Categories) else labels[row, *position].item()
    )
    where = f"label {label!r} in row {first_row + row}" + f" at {position}" * bool(position)
    if names is not None:
        raise ValueError(f"{where} is not one of the classes {listed(names, 10)}{ignore_hint(str(label))}")
    if isinstance(label, str) and np.isnan(cells.number(label)):
        raise ValueError(
            f"{where} is a name, but no 'classes' say which column it is; pass --classes NAME,NAME,..."
            if not spellings
            else f"{where} is not one of the classes {listed(spellings[0], 10)}"
        )
    cause = "is the idk column" if idk and canonical(str(label)) == str(count) else "is out of range"
    raise ValueError(
        f"{where} {cause}; labels must be whole numbers in [0, {count}){ignore_hint(str(label))}"
    )


def is_ignored(names: Sequence[str], ignore_index: int | None) -> np.ndarray:
    return np.array([ignore_index is not None and canonical(name) == str(ignore_index) for name in names])


def ignore_hint(label: str) -> str:
    return f"; to leave such rows out, pass --ignore-index {canonical(label)}" * (
        canonical(label) in _USUAL_IGNORED
    )


def positions(labels: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Each label's position in `names`, or -1. The loosest spelling that still names one class counts.

    >>> positions(["DOG", "3.0", "cow"], ["3", "dog"]).tolist()
    [1, 0, -1]
    """
    found = np.full(len(labels), -1)
    for spell in (folded, canonical, str):
        spelled = [spell(name) for name in names]
        uses = Counter(spelled)
        table = {name: position for position, name in enumerate(spelled) if uses[name] == 1}
        found = np.array([table.get(spell(label), old) for label, old in zip(labels, found, strict=True)])
    return found
