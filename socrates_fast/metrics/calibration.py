"""Expected and maximum calibration error, in equal bins that are closed on the right."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from socrates_fast.backends import Backend
from socrates_fast.backends.oracle_scores import bin_of
from socrates_fast.metrics.inputs import Array, Kind, as_scored, check_count
from socrates_fast.metrics.scan import Scanner
from socrates_kernels.interface import Tally

MAX_BINS = 10_000
_ROUNDED_ONE = 1.001  # Saved probabilities often exceed 1 by their rounding.


@dataclass(frozen=True, eq=False)
class Calibration:
    """Per bin: the rows, the right ones among them, and their summed confidence."""

    count: np.ndarray
    right: np.ndarray
    total_confidence: np.ndarray

    @classmethod
    def from_scores(cls, confidence: Array, correct: Array, bins: int = 15) -> Self:
        """From each row's confidence in [0, 1], and whether its prediction is right."""
        check_count("bins", bins, 1, MAX_BINS)
        values, outcomes = (tensor.cpu() for tensor in as_scored(confidence, correct, "confidence"))
        if (outside := (values < 0) | (values > _ROUNDED_ONE)).any():
            row = int(outside.nonzero()[0])
            raise ValueError(f"the confidence in row {row} is {values[row].item():g}; it must be in [0, 1]")
        return cls.from_rows(values, outcomes, bins)

    @classmethod
    def from_rows(cls, confidence: Tensor, correct: Tensor, bins: int, slack: float = 0.0) -> Self:
        """`from_scores` of CPU tensors that need no check, with a tally's `slack` at the edges."""
        place = bin_of(confidence, bins, slack).numpy()
        return cls(
            np.bincount(place, minlength=bins),
            np.bincount(place[correct.numpy()], minlength=bins),
            np.bincount(place, confidence.double().clamp(max=1).numpy(), minlength=bins),
        )

    @classmethod
    def from_tally(cls, tally: Tally, convention: int = 0) -> Self:
        wrong, right = tally.counts.numpy()[: 4 * tally.bins].reshape(2, 2, -1)[convention]
        return cls(wrong + right, right.copy(), tally.totals.numpy()[3:].reshape(2, -1)[convention].copy())

    @property
    def edges(self) -> np.ndarray:
        return np.arange(len(self.count) + 1) / len(self.count)

    @property
    def accuracy(self) -> np.ndarray:
        """Each bin's accuracy; NaN where it is empty."""
        return self.right / np.where(self.count > 0, self.count, np.nan)

    @property
    def confidence(self) -> np.ndarray:
        """Each bin's mean confidence; NaN where it is empty."""
        return self.total_confidence / np.where(self.count > 0, self.count, np.nan)

    @property
    def ece(self) -> float:
        """The mean over rows of their bin's gap between accuracy and confidence."""
        return float(np.abs(self.right - self.total_confidence).sum() / self.count.sum())

    @property
    def mce(self) -> float:
        """The largest such gap."""
        return float(np.nanmax(np.abs(self.accuracy - self.confidence)))

    def __repr__(self) -> str:
        return f"Calibration(ece={self.ece:.6g}, mce={self.mce:.6g}, bins={len(self.count)})"


def calibration(
    logits: Array,
    labels: Array,
    *,
    idk: bool,
    bins: int = 15,
    kind: Kind = "logits",
    temperature: float = 1.0,
    backend: Backend = "auto",
    class_dim: int = 1,
    ignore_index: int | None = None,
) -> Calibration:
    """The calibration of max q. To let idk compete, as the Socrates authors do, pass `idk=False`."""
    check_count("bins", bins, 1, MAX_BINS)
    scanner = Scanner(idk, kind, temperature, backend, class_dim, ignore_index)
    tally, _ = scanner.scan(logits, labels, bins=bins)
    return Calibration.from_tally(tally)
