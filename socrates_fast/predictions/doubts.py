"""Warnings, for data that can be read but looks misread."""

import math
import unicodedata
import warnings
from collections import Counter, defaultdict

import numpy as np

from socrates_fast.predictions import conventions
from socrates_fast.predictions.classes import SUM_TOLERANCE
from socrates_fast.predictions.records import Confidences, Predictions

_SAMPLE_ROWS = 5000
_SAMPLE_CELLS = 4_000_000
_ENOUGH_ROWS = 30


class Guesses:
    """The labels and predictions of evenly spaced rows, over one or more chunks."""

    def __init__(self) -> None:
        self._labels: Counter[int] = Counter()
        self._predictions: Counter[int] = Counter()
        self._right = 0

    def add(self, data: Predictions | Confidences) -> None:
        if data.known_labels is None:
            return
        if isinstance(data, Confidences):
            assert data.predicted is not None
            labels = data.known_labels
            predicted = data.predicted
        else:
            places, outputs = _sample(data)
            labels = data.known_labels[places]
            counted = labels != data.ignore_index
            labels = labels[counted]
            predicted = outputs[counted, : data.columns - data.idk].argmax(1)
        self._labels.update(labels.tolist())
        self._predictions.update(predicted.tolist())
        self._right += int((labels == predicted).sum())

    def warn_of_chance(self) -> None:
        """Chance is the accuracy of the same predictions in a random order."""
        rows = self._labels.total()
        if rows < _ENOUGH_ROWS or len(self._labels) < 2:
            return
        chance = sum(count * self._predictions[label] for label, count in self._labels.items()) / rows**2
        # Each label's own variance, which is small where one class has nearly all the rows and predictions.
        squares = sum(
            count * self._predictions[label] * (count + self._predictions[label])
            for label, count in self._labels.items()
        )
        error = math.sqrt(max(chance + chance**2 - squares / rows**3, 0) / rows)
        if self._right / rows <= chance + 2 * error + 1e-12:
            warnings.warn(
                f"the outputs do no better than chance: {self._right / rows:.0%} right, against "
                f"{chance:.0%}; check the columns that were read, and the order of the rows and of the "
                "classes",
                stacklevel=3,
            )


def _sample(data: Predictions) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """The places of some rows, and their outputs. They are drawn, since a stride could fall on padding."""
    outputs = np.moveaxis(data.originals, data.class_dim, -1)
    total = math.prod(outputs.shape[:-1])
    count = min(_SAMPLE_ROWS, max(200, _SAMPLE_CELLS // data.columns))
    rows = (
        np.arange(total)
        if total <= count
        else np.sort(np.random.default_rng(0).choice(total, count, replace=False))
    )
    places = np.unravel_index(rows, outputs.shape[:-1])
    return places, outputs[places]


def warn_of_typos(classes: list[str], labels: np.ndarray, predicted: np.ndarray) -> None:
    """Point out a name that occurs once, or on one side only, and is a commoner one but for its spelling."""
    as_label = np.bincount(labels[labels >= 0], minlength=len(classes))
    as_prediction = np.bincount(predicted, minlength=len(classes))
    alike = defaultdict(list)
    for position, name in enumerate(classes):
        # A sign or a decimal point makes another number.
        if (letters := conventions.plain(unicodedata.normalize("NFKC", name))) and not (
            letters.isdecimal() and name.isascii()
        ):
            alike[letters].append(position)
        elif name.isdecimal():
            alike[name].append(position)
    for group in alike.values():
        usual = max(group, key=lambda position: as_label[position] + as_prediction[position])
        for position in group:
            if position != usual and (as_label[position] <= 1 or not as_prediction[position]):
                row = int(((labels == position) | (predicted == position)).argmax())
                warnings.warn(
                    f"{classes[position]!r} in row {row} differs from {classes[usual]!r} only in case, width "
                    "or punctuation, but is read as another class",
                    stacklevel=2,
                )


def warn_of_other_predictions(data: Predictions, predicted: np.ndarray, name: str) -> None:
    """A file's own predictions, as column numbers, should be its largest outputs."""
    outputs = data.originals[:, : data.columns - data.idk]
    differing = outputs[np.arange(len(outputs)), predicted] < outputs.max(1)
    if differing.mean() > 0.01:
        warnings.warn(
            f"in {differing.mean():.0%} of the rows, such as row {differing.argmax()}, {name!r} is not the "
            "class with the largest output; the figures are those of the outputs",
            stacklevel=2,
        )


def look_like_probabilities(data: Predictions) -> bool:
    """Whether most rows are distributions."""
    outputs = _sample(data)[1]
    with np.errstate(invalid="ignore"):
        sound = (outputs >= 0).all(1) & (abs(outputs.sum(1, dtype=np.float64) - 1) <= SUM_TOLERANCE)
    return bool(sound.mean() > 0.5)


def check_kind(data: Predictions) -> None:
    """Where a selector supplied the kind, the file's may be the other, which no decision would show."""
    if look_like_probabilities(data) != (data.kind == "probs"):
        seen = "sum to 1, but would be read as logits" if data.kind == "logits" else "are not probabilities"
        raise ValueError(f"its rows {seen}; say what they hold, with --kind logits or --kind probs")


def warn_of_probabilities(data: Predictions) -> None:
    if look_like_probabilities(data):
        warnings.warn(
            "the rows sum to 1 but are read as logits; if they are probabilities, pass --kind probs, "
            "and name the array 'probs' if it has a name",
            stacklevel=3,
        )


def highest_label(data: Predictions) -> int:
    return int(data.labels.max(initial=0, where=data.labels != data.ignore_index))


def warn_of_idk(data: Predictions, highest: int) -> None:
    unused = data.columns - 1 - highest
    named = data.classes and conventions.IDK.fullmatch(data.classes[-1])
    if data.columns > 2 and (unused == 1 or (unused and named)):
        warnings.warn(
            f"the last of the {data.columns} columns is never a label, so it looks like an idk output, but "
            "it is read as a class; pass --idk or --no-idk",
            stacklevel=3,
        )
