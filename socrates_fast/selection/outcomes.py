"""All that a threshold needs of held-out predictions: a key, a class and an outcome for each row."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from socrates_fast.metrics import Array
from socrates_fast.metrics.inputs import as_scored, as_tensor
from socrates_fast.reference.batch import widened

ROUNDED_ONE = 1.001  # Saved probabilities often exceed 1 by their rounding.
ACCEPTED = 0.5  # The threshold of outcomes that are already decided.
_BLOCK_ROWS = 1 << 20
_BLOCK_SAMPLES = 512


class Samples(NamedTuple):
    """`total` independent samples of at most `positions` rows. `sizes` has the rows of each that has any."""

    total: int
    positions: int
    sizes: np.ndarray


@dataclass(frozen=True, eq=False)
class Outcomes:
    """The rows that count, in the order of their samples. Without `samples`, each row is independent."""

    key: np.ndarray
    correct: np.ndarray
    prediction: np.ndarray | None = None
    samples: Samples | None = None

    @classmethod
    def from_keys(cls, key: Array, correct: Array, name: str = "key") -> Self:
        """From arrays of shape (n,), or (samples, ...) for tokens or pixels."""
        key = as_tensor(key, name).cpu()
        correct = as_tensor(correct, "correct").cpu()
        samples = None
        if key.ndim > 1 and key.shape == correct.shape:
            positions = math.prod(key.shape[1:])
            samples = Samples(len(key), positions, np.full(len(key), positions))
            key = key.flatten()
            correct = correct.flatten()
        key, correct = as_scored(key, correct, name)
        return cls(widened(key).numpy(), correct.numpy(), samples=samples)

    @classmethod
    def from_scores(cls, confidence: Array, correct: Array) -> Self:
        """`from_keys`, given confidences in place of their log-odds."""
        given = cls.from_keys(confidence, correct, "confidence")
        return replace(given, key=confidence_key(torch.from_numpy(given.key)).numpy())

    def __len__(self) -> int:
        return len(self.key)

    @property
    def units(self) -> int:
        """The number of independent draws."""
        return len(self) if self.samples is None else self.samples.total

    @property
    def accepted(self) -> np.ndarray:
        """The decision on each row, once they are `decided_by` a threshold."""
        return self.key >= ACCEPTED

    def decided_by(self, thresholds: float | Sequence[float | None]) -> Self:
        """These rows with a key of 1 where accepted, or else 0: by one threshold, or by their class's."""
        if isinstance(thresholds, float):
            return replace(self, key=(self.key >= thresholds).view(np.uint8))
        assert self.prediction is not None
        # None becomes NaN, which no key reaches.
        table = np.array(thresholds, dtype=self.key.dtype)
        return replace(self, key=(self.key >= table[self.prediction]).view(np.uint8))

    def take(self, rows: np.ndarray) -> "Outcomes":
        """The rows with these rising numbers."""
        samples = self.samples
        if samples is not None:
            sizes = np.diff(np.searchsorted(rows, self._ends), prepend=0)
            samples = samples._replace(sizes=sizes[sizes > 0])
        prediction = None if self.prediction is None else self.prediction[rows]
        return Outcomes(self.key[rows], self.correct[rows], prediction, samples)

    def by_class(self) -> dict[int, "Outcomes"]:
        """The rows of each class that is predicted at all."""
        assert self.prediction is not None
        order = np.argsort(self.prediction, kind="stable")
        ordered = self.prediction[order]
        groups = np.split(order, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1)
        return {int(self.prediction[rows[0]]): self.take(rows) for rows in groups}

    def counts_at(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """The accepted rows and the errors among them: of each sample, or of all independent rows as one."""
        if self.samples is None:
            accept = self.key >= np.float64(threshold)
            return np.array([accept.sum()]), np.array([(accept & ~self.correct).sum()])
        # Kept until the end, each small block would pin the heap behind its large temporaries.
        counts = np.empty((2, len(self._ends)), np.int64)
        first = 0
        for accepted, errors in self.counts_by_sample(np.array([threshold])):
            counts[:, first : first + len(accepted)] = accepted[:, 0], errors[:, 0]
            first += len(accepted)
        return counts[0], counts[1]

    def counts_by_sample(self, thresholds: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`counts_at` each of the falling `thresholds`, in (samples, thresholds) blocks."""
        assert self.samples is not None
        step = min(max(_BLOCK_ROWS // self.samples.positions, 1), _BLOCK_SAMPLES)
        rising = torch.from_numpy(-thresholds)
        width = len(thresholds) + 1
        for first in range(0, len(self._ends), step):
            sizes = self.samples.sizes[first : first + step]
            start = self._ends[first] - sizes[0]
            rows = slice(start, start + sizes.sum())
            first_accepting = torch.bucketize(-torch.from_numpy(self.key[rows]).double(), rising).numpy()
            cell = np.repeat(np.arange(len(sizes)) * width, sizes) + first_accepting
            accepted, errors = (
                torch.from_numpy(np.bincount(cells, minlength=width * len(sizes))).view(-1, width).cumsum_(1)
                for cells in (cell, cell[~self.correct[rows]])
            )
            yield accepted.numpy()[:, :-1], errors.numpy()[:, :-1]

    @cached_property
    def _ends(self) -> np.ndarray:
        assert self.samples is not None
        return self.samples.sizes.cumsum()


def confidence_key(confidence: Tensor) -> Tensor:
    """The log-odds of confidences, on the CPU in float64. A NaN stays one."""
    confidence = confidence.cpu().double()
    if (outside := (confidence < 0) | (confidence > ROUNDED_ONE)).any():
        row = int(outside.flatten().nonzero()[0])
        raise ValueError(
            f"the confidence in row {row} is {confidence.flatten()[row]:g}; it must be in [0, 1]"
        )
    return confidence.clamp(max=1).logit()
