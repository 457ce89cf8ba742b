"""Take the outputs of every class, and check their shape, their sums and their labels."""

from collections import Counter

import numpy as np

from socrates_fast.class_names import canonical, class_numbers, folded
from socrates_fast.predictions import conventions
from socrates_fast.predictions.formats import cells
from socrates_fast.predictions.formats.columns import Columns
from socrates_fast.predictions.labels import Encoder, Labels, as_categories, from_one_hot, one_per_row
from socrates_fast.predictions.limits import SUM_TOLERANCE, check_length
from socrates_fast.predictions.messages import either, listed
from socrates_fast.predictions.reading import Reading
from socrates_fast.predictions.records import Predictions
from socrates_fast.predictions.roles.chooser import Roles

# Rounding leaves values such as 1.00001 in ordinary files.
_ROUNDED_ONE = 1.001


def take_outputs(
    columns: Columns, roles: Roles, labels: Labels | None, reading: Reading, encoder: Encoder
) -> Predictions:
    """The outputs of every class, with the labels as their column numbers."""
    assert roles.kind is not None
    idk = roles.positive is None and bool(columns.idk if reading.idk is None else reading.idk)
    classes: list[str] | None
    if roles.positive is not None:
        values, labels, classes = _two_classes(columns, roles, roles.positive, labels, encoder)
        count = 2
        spellings = [classes]
    else:
        values = _checked_outputs(columns, roles, reading.class_dim)
        count = values.shape[-1 if reading.class_dim is None else reading.class_dim] - idk
        by_header = len(roles.outputs) > 1 and columns.headed
        classes = _class_names(columns, roles, count, idk, by_header)
        spellings = (
            [] if classes is None else conventions.header_spellings(classes) if by_header else [classes]
        )
        if labels is not None:
            given = labels.shape
            labels = _fitted_labels(labels, values.shape, reading.class_dim, count, columns.first_row)
            # Numbered headers need not be in order (p1, p10, p2), so a number is tried as a name first.
            by_name = by_header or (roles.class_names and reading.class_dim is None)
            if given[1:] not in ((), (1,)):  # One-hot columns count from 0, whatever the headers do.
                by_name = by_header and any("0" in map(canonical, names) for names in spellings)
            labels = as_categories(labels) if by_name else labels
    if values.ndim > 3 and reading.class_dim is None:
        raise ValueError(f"the outputs have shape {values.shape}; for tokens or pixels, pass --class-dim")
    if labels is None:
        return Predictions(values, None, roles.kind, idk, classes)
    encoded, names = encoder.encode(labels, count, spellings, idk=idk, first_row=columns.first_row)
    return Predictions(values, encoded, roles.kind, idk, names or classes, list(encoder.unseen))


def _checked_outputs(columns: Columns, roles: Roles, class_dim: int | None) -> np.ndarray:
    """The outputs as one array of floats."""
    if len(roles.outputs) > 1:
        values = _class_columns(columns, roles)
    else:
        (column,) = roles.outputs
        values = np.asarray(cells.as_block(columns.load(column), columns.names[column], columns.first_row))
    shape = values.shape
    if values.dtype.kind not in "iuf":
        raise ValueError(f"the outputs have dtype {values.dtype}; they must be real numbers")
    if not values.size:
        raise ValueError("it has no rows")
    if class_dim is None and (values.ndim < 2 or shape[-1] < 2):
        raise ValueError(
            f"the outputs have shape {shape}; expected (n, columns) or (views, n, columns), with a column "
            "for each class, so two for a binary model; for tokens or pixels, pass --class-dim"
        )
    if class_dim is not None and (not 0 < abs(class_dim) < values.ndim or shape[class_dim] < 2):
        raise ValueError(
            f"--class-dim is {class_dim}, but the outputs have shape {shape}, with the samples first"
        )
    check_length(shape[-2 if class_dim is None else 0])
    if values.dtype not in (np.float16, np.float32, np.float64):
        return values.astype(np.float32 if values.dtype.itemsize <= 4 else np.float64)
    return values


def _class_names(columns: Columns, roles: Roles, count: int, idk: bool, by_header: bool) -> list[str] | None:
    """The names of the `count` real classes, if the headers, the flags or the file give them."""
    names = columns.named(roles.outputs) if by_header else roles.class_names or columns.class_names
    if names is None:
        return None
    width = count + idk
    one_short = len(names) == width - 1
    if len(names) != width and not (one_short and (idk or columns.idk)):
        raise ValueError(
            f"it has {len(names)} class names for {width} columns" + "; is the last --idk?" * one_short
        )
    if idk and by_header and any(map(conventions.IDK.fullmatch, names[:-1])):
        raise ValueError(f"its idk column must be the last, but {names[-1]!r} is; order them with --classes")
    return [*names, "idk"][:count]


def _fitted_labels(
    labels: Labels, outputs: tuple[int, ...], class_dim: int | None, count: int, first_row: int
) -> Labels:
    """The labels in the shape of the outputs without their class dimension."""
    fitting = [dim for dim in range(1, len(outputs)) if outputs[:dim] + outputs[dim + 1 :] == labels.shape]
    if class_dim is None:
        if len(outputs) > 2 and fitting and labels.shape[1:] != (1,):
            raise ValueError(
                f"the outputs have shape {outputs} and the labels {labels.shape}; for tokens or pixels, pass "
                + either("class-dim", [*map(str, fitting)])
            )
        return one_per_row(labels, outputs[-2], first_row, [count, outputs[-1]])
    dim = class_dim % len(outputs)
    wanted = outputs[:dim] + outputs[dim + 1 :]
    width = {(*wanted[:dim], each, *wanted[dim:]): each for each in (count, outputs[dim], 1)}.get(
        labels.shape
    )
    if width is not None and isinstance(labels, np.ndarray):
        return labels.reshape(wanted) if width == 1 else from_one_hot(labels, dim, first_row)
    if labels.shape != wanted:
        raise ValueError(
            f"with --class-dim {class_dim}, outputs of shape {outputs} need labels of shape {wanted}, not "
            f"{labels.shape}"
        )
    return labels


def _class_columns(columns: Columns, roles: Roles) -> np.ndarray:
    names = columns.named(roles.outputs)
    if len(set(names)) < len(names):
        raise ValueError(f"two columns are named {Counter(names).most_common(1)[0][0]!r}")
    numbers = [_single(columns, column) for column in roles.outputs]
    if len(set(map(len, numbers))) > 1:
        raise ValueError(f"the arrays {listed(names)} differ in length")
    values = np.stack(numbers, 1)
    if roles.kind == "probs":
        totals = values.sum(1, dtype=np.float64)
        if (off := abs(totals - 1) > SUM_TOLERANCE).any():
            row = int(off.argmax())
            raise ValueError(
                f"row {columns.first_row + row} sums to {totals[row]:g} over the columns "
                f"{listed(names, 10)}; probabilities must sum to 1 within {SUM_TOLERANCE}, and if these are "
                "not the classes, name them with --classes NAME,NAME,...; for logits, pass --kind logits"
            )
    return values


def _single(columns: Columns, column: int) -> np.ndarray:
    head = columns.head(column)
    if cells.is_list(head) and np.size(cells.items(head[0])) != 1:
        raise ValueError(f"{columns.names[column] or 'it'} has several numbers a row, where one is expected")
    numbers = columns.numbers(column)
    if (bad := ~(numbers < np.inf)).any():
        raise columns.bad_cell(column, bad, "a finite number")
    return numbers


def fractions(columns: Columns, column: int, expected: str) -> np.ndarray:
    """A column of numbers in [0, 1]."""
    values = columns.numbers(column)
    if (bad := ~((values >= 0) & (values <= _ROUNDED_ONE))).any():
        raise columns.bad_cell(column, bad, expected)
    return values.clip(max=1)


def _two_classes(
    columns: Columns, roles: Roles, positive: str, labels: Labels | None, encoder: Encoder
) -> tuple[np.ndarray, Labels | None, list[str]]:
    """One class's probability or log-odds as the second of two columns, with the labels and both classes."""
    (column,) = roles.outputs
    numbers = _single(columns, column)
    if roles.kind == "probs":
        numbers = fractions(columns, column, "a probability in [0, 1]; for log-odds, pass --kind logits")
    values = np.stack([1 - numbers if roles.kind == "probs" else np.zeros_like(numbers), numbers], 1)
    positive = canonical(positive)
    negative = {"0": "1", "1": "0", "true": "false", "false": "true"}.get(folded(positive), f"not {positive}")
    if labels is None:
        known = encoder.model.classes or ()
        (place,) = class_numbers([positive], known)
        return (
            values,
            None,
            [known[1 - place], known[place]] if len(known) == 2 and place >= 0 else [negative, positive],
        )
    labels = as_categories(one_per_row(labels, len(values), columns.first_row, [2]))
    spelled = {}
    if counted := encoder.counted(labels):
        # The commonest spelling of each class comes last, and so is kept.
        names = [counted.names[code] for code in np.bincount(counted.codes).argsort()]
        spelled = {folded(name): canonical(name) for name in names}
    if folded(positive) not in spelled and {"true", "false"} & set(spelled):
        positive = {"0": "false", "1": "true"}.get(positive, positive)
    positive = spelled.pop(folded(positive), positive)
    if len(spelled) > 1:
        raise ValueError(
            f"--positive needs {roles.positive!r} and one other class, but the labels are {listed(names)}"
        )
    return values, labels, [next(iter(spelled.values()), negative), positive]
