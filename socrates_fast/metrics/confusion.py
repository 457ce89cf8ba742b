"""Which classes a model gets right, and what it takes the others for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Confusion:
    """A confusion matrix. Only the mistakes that occur are held, so that a vocabulary's fits in memory.

    Attributes:
        support: The number of rows of each class.
        label: For each kind of mistake, the true class.
        prediction: For each kind of mistake, the predicted class.
        count: For each kind of mistake, the number of rows.
        names: The names of the classes, if known.

    Example:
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
        """Count the rows by their true and predicted class.

        Args:
            prediction: Each row's predicted class number.
            labels: Each row's true class number.
            classes: The number of classes.
            names: A name for each class.

        Raises:
            ValueError: If the number of names is not that of the classes.
        """
        if names is not None and len(names) != classes:
            raise ValueError(f"there are {len(names)} class names for {classes} classes")
        wrong = np.flatnonzero(prediction != labels)
        pairs = labels[wrong].astype(np.int64) * classes + prediction[wrong]
        cells, count = np.unique(pairs, return_counts=True)
        support = np.bincount(labels, minlength=classes)
        return cls(support, *np.divmod(cells, classes), count, None if names is None else [*map(str, names)])

    @property
    def right(self) -> np.ndarray:
        """The number of right predictions in each class."""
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
        """Return the counts by true class (down) and predicted class (across).

        Args:
            classes: The numbers of the classes to show. By default, all.
        """
        classes = np.arange(len(self.support)) if classes is None else classes
        place = np.full(len(self.support), -1)
        place[classes] = np.arange(len(classes))
        shown = (place[self.label] >= 0) & (place[self.prediction] >= 0)
        matrix = np.diag(self.right[classes])
        matrix[place[self.label[shown]], place[self.prediction[shown]]] = self.count[shown]
        return matrix

    def most_confused(self, count: int) -> np.ndarray:
        """Return the classes of the commonest mistakes, and then the largest classes, in their own order.

        Args:
            count: The most classes to return.
        """
        pairs = np.column_stack([self.label, self.prediction])[np.argsort(-self.count, kind="stable")]
        ranked = np.r_[pairs.ravel(), np.argsort(-self.support, kind="stable")]
        first_places = np.sort(np.unique(ranked, return_index=True)[1])
        return np.sort(ranked[first_places[:count]])

    def to_list(self) -> list[dict[str, Any]]:
        """Return each class's entry in report.json."""
        names: Sequence[str | None] = self.names or [None] * len(self.support)
        shares = (np.ma.masked_invalid(each).tolist() for each in (self.recall, self.precision))
        columns = zip(names, self.support.tolist(), *shares, strict=True)
        return [
            {"label": label, "name": name, "support": support, "recall": recall, "precision": precision}
            for label, (name, support, recall, precision) in enumerate(columns)
        ]

    def _mistakes_by(self, classes: np.ndarray) -> np.ndarray:
        return np.bincount(classes, self.count, minlength=len(self.support)).astype(np.int64)
