"""Which classes a model gets right, and what it takes the others for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Confusion:
    """The confusion matrix, of which only the mistakes that occur are held: a vocabulary's would not fit.

    `count[i]` rows of class `label[i]` were taken for `prediction[i]`. `support` has each class's rows.

    >>> confusion = Confusion.of(np.array([0, 0, 1]), np.array([0, 1, 1]), 2)
    >>> confusion.recall.tolist(), confusion.precision.tolist(), confusion.matrix().tolist()
    ([1.0, 0.5], [0.5, 1.0], [[1, 0], [1, 1]])
    """

    support: np.ndarray
    label: np.ndarray
    prediction: np.ndarray
    count: np.ndarray
    names: list[str] | None = None

    @classmethod
    def of(
        cls, prediction: np.ndarray, labels: np.ndarray, classes: int, names: Sequence[str] | None = None
    ) -> Self:
        """From each row's predicted and true class, which are numbers in [0, `classes`)."""
        if names is not None and len(names) != classes:
            raise ValueError(f"there are {len(names)} class names for {classes} classes")
        wrong = np.flatnonzero(prediction != labels)
        cells, count = np.unique(
            labels[wrong].astype(np.int64) * classes + prediction[wrong], return_counts=True
        )
        support = np.bincount(labels, minlength=classes)
        return cls(support, *np.divmod(cells, classes), count, None if names is None else [*map(str, names)])

    @property
    def right(self) -> np.ndarray:
        return self.support - self._mistakes_by(self.label)

    @property
    def recall(self) -> np.ndarray:
        """The share of each class's rows that are right; NaN where it has none."""
        return self.right / np.where(self.support > 0, self.support, np.nan)

    @property
    def precision(self) -> np.ndarray:
        """The share of each class's predictions that are right; NaN where it is never predicted."""
        predicted = self.right + self._mistakes_by(self.prediction)
        return self.right / np.where(predicted > 0, predicted, np.nan)

    def matrix(self, classes: np.ndarray | None = None) -> np.ndarray:
        """Counts by true class (down) and predicted class (across), of all classes or of those given."""
        classes = np.arange(len(self.support)) if classes is None else classes
        place = np.full(len(self.support), -1)
        place[classes] = np.arange(len(classes))
        shown = (place[self.label] >= 0) & (place[self.prediction] >= 0)
        matrix = np.diag(self.right[classes])
        matrix[place[self.label[shown]], place[self.prediction[shown]]] = self.count[shown]
        return matrix

    def to_list(self) -> list[dict[str, Any]]:
        """Each class's entry in report.json."""
        names: Sequence[str | None] = self.names or [None] * len(self.support)
        columns = zip(
            names, self.support.tolist(), _shares(self.recall), _shares(self.precision), strict=True
        )
        return [
            {"label": label, "name": name, "support": support, "recall": recall, "precision": precision}
            for label, (name, support, recall, precision) in enumerate(columns)
        ]

    def _mistakes_by(self, classes: np.ndarray) -> np.ndarray:
        return np.bincount(classes, self.count, minlength=len(self.support)).astype(np.int64)


def _shares(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]
