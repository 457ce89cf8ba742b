"""What a predictions file holds."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from socrates_fast.predictions.reading import Kind, Reading, Summary

NO_LABELS = "the predictions have no labels; give them with --labels FILE, or name them with --label NAME"


@dataclass(frozen=True, kw_only=True)
class Rows:
    """What any file gives beside the outputs: how it was read, and each row's id and kept columns as text."""

    summary: Summary = field(default_factory=Summary)
    ids: np.ndarray | None = None
    kept: dict[str, np.ndarray] = field(default_factory=dict)
    _BY_ROW: ClassVar[tuple[str, ...]] = ()

    @property
    def reading(self) -> Reading:
        return self.summary.reading

    def at(self, rows: np.ndarray) -> Self:
        """Some rows, by their numbers or by a mask."""
        by_row = {name: getattr(self, name) for name in ("ids", *self._BY_ROW)}
        return replace(
            self,
            kept={name: values[rows] for name, values in self.kept.items()},
            **{name: values[rows] for name, values in by_row.items() if values is not None},
        )


@dataclass(frozen=True)
class Predictions(Rows):
    """A model's outputs. `classes` names the real classes.

    They have shape (n, columns) or (views, n, columns); or, with a `class_dim`, that of tokens or pixels.
    """

    values: np.ndarray
    known_labels: np.ndarray | None
    kind: Kind
    idk: bool
    classes: list[str] | None
    unseen: list[str] = field(default_factory=list)
    _BY_ROW = ("known_labels",)

    def at(self, rows: np.ndarray) -> Self:
        return replace(super().at(rows), values=self.values[:, rows] if self.has_views else self.values[rows])

    @property
    def labels(self) -> np.ndarray:
        """The int64 class of each row, or the `ignore_index`."""
        if self.known_labels is None:
            raise ValueError(NO_LABELS)
        return self.known_labels

    @property
    def has_views(self) -> bool:
        return self.values.ndim == 3 and self.reading.class_dim is None

    @property
    def originals(self) -> np.ndarray:
        """The outputs for the inputs themselves, which are the first view."""
        return self.values[0] if self.has_views else self.values

    @property
    def class_dim(self) -> int:
        """The dimension of `originals` that holds the classes."""
        return 1 if self.reading.class_dim is None else self.reading.class_dim

    @property
    def ignore_index(self) -> int | None:
        return self.reading.ignore_index

    @property
    def rows(self) -> int:
        return len(self.originals)

    @property
    def columns(self) -> int:
        """The number of outputs in a row, idk included."""
        return self.originals.shape[self.class_dim]


@dataclass(frozen=True)
class Confidences(Rows):
    """A file that gives each row's predicted class and not every output.

    `confidence` is None where the file gives accuracy alone, and `correct` where it has no labels.
    `predicted` and `known_labels` are positions in `classes`, where the file has them.
    """

    confidence: np.ndarray | None
    correct: np.ndarray | None
    predicted: np.ndarray | None = None
    known_labels: np.ndarray | None = None
    classes: list[str] | None = None
    _BY_ROW = ("confidence", "correct", "predicted", "known_labels")

    @property
    def rows(self) -> int:
        return next(len(each) for each in (self.confidence, self.correct, self.predicted) if each is not None)
