"""What a predictions file holds."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Kind = Literal["logits", "probs"]


@dataclass(frozen=True)
class Contents:
    """A file's outputs before any check, with None for what it does not say.

    `headers` marks class names that are a table's column headers, which may be decorated (`prob_cat`).
    """

    values: np.ndarray
    labels: np.ndarray | None = None
    kind: Kind | None = None
    idk: bool | None = None
    classes: list[str] | None = None
    headers: bool = False


@dataclass(frozen=True)
class Predictions:
    """A model's outputs of shape (n, columns), or (views, n, columns). `classes` names the real classes."""

    values: np.ndarray
    known_labels: np.ndarray | None
    kind: Kind
    idk: bool
    classes: list[str] | None

    @property
    def labels(self) -> np.ndarray:
        """The int64 class of each row."""
        if self.known_labels is None:
            raise ValueError("the predictions have no labels; give them with --labels FILE")
        return self.known_labels

    @property
    def originals(self) -> np.ndarray:
        """The (n, columns) outputs for the inputs themselves, which are the first view."""
        return self.values[0] if self.values.ndim == 3 else self.values


@dataclass(frozen=True)
class Confidences:
    """A table that gives only each row's confidence and whether its prediction was right."""

    confidence: np.ndarray
    correct: np.ndarray
