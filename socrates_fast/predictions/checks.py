"""Take the values that a reading names, and refuse those that do not fit their role."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from socrates_fast.predictions import cells, conventions, doubts
from socrates_fast.predictions.cells import Categories, canonical, folded
from socrates_fast.predictions.classes import SUM_TOLERANCE
from socrates_fast.predictions.columns import Columns
from socrates_fast.predictions.labels import (
    Labels,
    as_categories,
    check_shape,
    encode_labels,
    ignore_hint,
    is_ignored,
    positions,
    read_names,
)
from socrates_fast.predictions.limits import check_length
from socrates_fast.predictions.reading import Reading, listed
from socrates_fast.predictions.records import Confidences, Predictions
from socrates_fast.predictions.roles import Roles

# Rounding leaves values such as 1.00001 in ordinary files.
_ROUNDED_ONE = 1.001
_OUTCOMES = {
    "1": True,
    "true": True,
    "yes": True,
    "t": True,
    "0": False,
    "false": False,
    "no": False,
    "f": False,
}


def take_outputs(columns: Columns, roles: Roles, labels: Labels | None, reading: Reading) -> Predictions:
    """The outputs of every class, with the labels as their column numbers."""
    assert roles.kind is not None
    if roles.positive is not None:
        return _two_classes(columns, roles, labels, reading)
    spread = len(roles.outputs) > 1
    if spread:
        values = _class_columns(columns, roles)
    else:
        (column,) = roles.outputs
        values = np.asarray(cells.as_block(columns.load(column), columns.names[column], columns.first_row))
    labels = check_shapes(values, labels, reading.class_dim)
    check_length(values.shape[-2 if reading.class_dim is None else 0])
    if values.dtype not in (np.float16, np.float32, np.float64):
        values = values.astype(np.float32 if values.dtype.itemsize <= 4 else np.float64)

    idk = bool(columns.idk if reading.idk is None else reading.idk)
    width = values.shape[-1 if reading.class_dim is None else reading.class_dim]
    headers = spread and columns.headed
    classes = columns.named(roles.outputs) if headers else roles.class_names or columns.class_names
    spellings = []
    if classes is not None:
        if len(classes) not in (width - 1, width):
            raise ValueError(f"it has {len(classes)} class names for {width} columns")
        if len(classes) < width and not idk and not columns.idk:
            raise ValueError(f"it has {len(classes)} class names for {width} columns; is the last --idk?")
        if idk and headers and any(map(conventions.IDK.fullmatch, classes[:-1])):
            raise ValueError(
                f"its idk column must be the last, but {classes[-1]!r} is; order them with --classes"
            )
        classes = [*classes, "idk"][: width - idk]
        spellings = header_spellings(classes) if headers else [classes]
    if labels is None:
        return Predictions(values, None, roles.kind, idk, classes)
    # Numbered headers need not be in order (p1, p10, p2), so a number is tried as a name first.
    labels = as_categories(labels) if headers or (roles.class_names and reading.class_dim is None) else labels
    encoded, names = encode_labels(
        labels,
        width - idk,
        spellings,
        idk=idk,
        ignore_index=reading.ignore_index,
        first_row=columns.first_row,
    )
    return Predictions(values, encoded, roles.kind, idk, names or classes)


def header_spellings(headers: list[str]) -> list[list[str]]:
    """The class names that headers may stand for. A last one, such as `idk`, may lack the others' prefix."""
    return [headers, conventions.undecorated(headers), [*conventions.undecorated(headers[:-1]), headers[-1]]]


def check_shapes(values: np.ndarray, labels: Labels | None, class_dim: int | None) -> Labels | None:
    """Gives the labels without any dimension of size 1 that stands for the classes."""
    shape = values.shape
    if values.dtype.kind not in "iuf":
        raise ValueError(f"the outputs have dtype {values.dtype}; they must be real numbers")
    if not values.size:
        raise ValueError("it has no rows")
    if class_dim is None:
        if labels is not None and values.ndim > 1:
            check_shape(labels, shape[-2], shape)
        if values.ndim not in (2, 3) or shape[-1] < 2:
            raise ValueError(
                f"the outputs have shape {shape}; expected (n, columns) or (views, n, columns), with a "
                "column for each class, so two for a binary model; for tokens or pixels, pass --class-dim"
            )
        return labels.reshape(-1) if isinstance(labels, np.ndarray) else labels
    if not 0 < abs(class_dim) < values.ndim or shape[class_dim] < 2:
        raise ValueError(
            f"--class-dim is {class_dim}, but the outputs have shape {shape}, with the samples first"
        )
    if labels is None:
        return None
    dim = class_dim % values.ndim
    wanted = shape[:dim] + shape[dim + 1 :]
    found = labels.codes.shape if isinstance(labels, Categories) else labels.shape
    if found not in (wanted, (*shape[:dim], 1, *shape[dim + 1 :])):
        raise ValueError(
            f"with --class-dim {class_dim}, outputs of shape {shape} need labels of shape {wanted}, not "
            f"{found}"
        )
    return labels.reshape(wanted) if isinstance(labels, np.ndarray) else labels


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


def _fractions(columns: Columns, column: int, expected: str) -> np.ndarray:
    values = columns.numbers(column)
    if (bad := ~((values >= 0) & (values <= _ROUNDED_ONE))).any():
        raise columns.bad_cell(column, bad, expected)
    return values.clip(max=1)


def _two_classes(columns: Columns, roles: Roles, labels: Labels | None, reading: Reading) -> Predictions:
    """One class's probability or log-odds, as two columns of which it is the second."""
    assert roles.kind is not None
    assert roles.positive is not None
    (column,) = roles.outputs
    numbers = _single(columns, column)
    if roles.kind == "probs":
        numbers = _fractions(columns, column, "a probability in [0, 1]; for log-odds, pass --kind logits")
    values = np.stack([1 - numbers if roles.kind == "probs" else np.zeros_like(numbers), numbers], 1)
    positive = canonical(roles.positive)
    opposites = {"0": "1", "1": "0", "true": "false", "false": "true"}
    negative = opposites.get(folded(positive), f"not {positive}")
    if labels is None:
        return Predictions(values, None, roles.kind, False, [negative, positive])
    check_shape(labels, len(values))
    labels = as_categories(labels)
    rows = np.bincount(labels.codes) * ~is_ignored(labels.names, reading.ignore_index)
    # The commonest spelling of each class comes last, and so is kept.
    spelled = {
        folded(labels.names[code]): canonical(labels.names[code]) for code in rows.argsort() if rows[code]
    }
    if folded(positive) not in spelled and {"true", "false"} & set(spelled):
        positive = {"0": "false", "1": "true"}.get(positive, positive)
    positive = spelled.pop(folded(positive), positive)
    if len(spelled) > 1:
        found = listed([name for name, count in zip(labels.names, rows, strict=True) if count])
        raise ValueError(
            f"--positive needs {roles.positive!r} and one other class, but the labels are {found}"
        )
    classes = [next(iter(spelled.values()), negative), positive]
    encoded, _ = encode_labels(labels, 2, [classes], idk=False, ignore_index=reading.ignore_index)
    return Predictions(values, encoded, roles.kind, False, classes)


def take_confidences(columns: Columns, roles: Roles, labels: Labels | None, reading: Reading) -> Confidences:
    """Each row's prediction and confidence. A label that is to be ignored has the position -1."""
    confidence = (
        None if roles.confidence is None else _fractions(columns, roles.confidence, "a confidence in [0, 1]")
    )
    if roles.correct is not None:
        taken = Confidences(confidence, _outcomes(columns, roles.correct))
    elif roles.prediction is None:
        taken = Confidences(confidence, None)
    else:
        taken = replace(
            _compared(read_names(columns, roles.prediction), labels, reading), confidence=confidence
        )
    if len({len(each) for each in (confidence, taken.correct, taken.predicted) if each is not None}) > 1:
        raise ValueError("its confidences and its predictions differ in length")
    return taken


def _outcomes(columns: Columns, column: int) -> np.ndarray:
    names, codes = Categories.of(columns.values(column))
    outcomes = [_OUTCOMES.get(folded(name)) for name in names]
    if None in outcomes:
        raise columns.bad_cell(column, codes == outcomes.index(None), "true or false")
    return np.array(outcomes)[codes]


def _compared(predicted: Categories, labels: Labels | None, reading: Reading) -> Confidences:
    guesses = [canonical(name) for name in predicted.names]
    if labels is None:
        classes = _in_order(guesses)
        return Confidences(None, None, positions(guesses, classes)[predicted.codes], None, classes)
    check_shape(labels, len(predicted.codes))
    labels = as_categories(labels)
    ignored = is_ignored(labels.names, reading.ignore_index)
    truths = [canonical(name) for name in labels.names]
    counted = {name for name, skipped in zip(truths, ignored, strict=True) if not skipped}
    # Letter case counts only where it tells two labels apart.
    known = {name.lower(): name for name in counted}
    if len(known) == len(counted):
        guesses = [known.get(name.lower(), name) for name in guesses]
    if set(known) <= {"0", "1"}:
        guesses = [{"false": "0", "true": "1"}.get(name.lower(), name) for name in guesses]
    elif set(known) <= {"false", "true"}:
        guesses = [known.get({"0": "false", "1": "true"}.get(name, ""), name) for name in guesses]
    for name in sorted(counted - set(guesses)):
        if name.startswith("-"):
            row = (labels.codes == truths.index(name)).argmax()
            raise ValueError(f"label {name!r} in row {row} is out of range{ignore_hint(name)}")
    if (
        counted
        and not counted & set(guesses)
        and all(map(str.isdigit, counted)) != all(map(str.isdigit, guesses))
    ):
        raise ValueError(
            f"labels such as {truths[labels.codes[0]]!r} never equal predictions such as "
            f"{guesses[predicted.codes[0]]!r}; spell both the same way"
        )
    classes = _in_order([*counted, *guesses])
    true = np.where(ignored, -1, positions(truths, classes))[labels.codes]
    guessed = positions(guesses, classes)[predicted.codes]
    doubts.warn_of_typos(classes, true, guessed)
    return Confidences(None, true == guessed, guessed, true, classes)


def _in_order(names: Sequence[str]) -> list[str]:
    return sorted(set(names), key=lambda name: (not name.isdecimal(), len(name) * name.isdecimal(), name))
