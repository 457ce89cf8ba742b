"""What the two kernel backends have in common. cpu/interface.h mirrors the numbers."""

from collections.abc import Collection
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

# Plain integers, because an enum costs a microsecond wherever it crosses into a kernel.
SOCRATES_PAPER, SOCRATES_AUTHORS, SAT, GAMBLERS, FOCAL = range(5)
MEAN, SUM, NONE = range(3)

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_COLUMNS = 2**30  # Column numbers are 32-bit; offsets are 64-bit.
SAVED_PER_ROW = 7  # The words that the forward pass leaves for the gradient.
KEY_RANGE = (-12.0, 40.0)  # What the ranking bins span; the end bins are open.
LAST_ROW = 2**62

Field = Literal["prediction", "correct", "confidence", "confidence_key", "gap_key", "idk_key", "nll", "brier"]
FIELDS: dict[Field, torch.dtype] = {
    "prediction": torch.int64,
    "correct": torch.bool,
    "confidence": torch.float32,
    "confidence_key": torch.float32,
    "gap_key": torch.float32,
    "idk_key": torch.float32,
    "nll": torch.float32,
    "brier": torch.float32,
}


def check_temperature(temperature: float) -> None:
    """Beyond these limits, scaled float32 logits would overflow or vanish."""
    if not 1e-12 <= temperature <= 1e12:
        raise ValueError(f"temperature is {temperature}; it must be positive, from 1e-12 to 1e12")


def fresh_like(logits: Tensor) -> Tensor:
    return torch.empty_like(logits, memory_format=torch.contiguous_format)


class OutOfRange(ValueError):
    """A label or an index is out of range. Nothing was changed."""


class LossSpec(NamedTuple):
    """A loss's rule and settings. FOCAL with `idk` leaves the idk column out of the softmax."""

    rule: int
    idk: bool
    reduction: int
    ignore_index: int
    gamma: float = 0.0
    momentum: float = 1.0
    reward: float = 1.0


class Tally(NamedTuple):
    """The bins that a scan adds its rows to, in one int64 tensor so that one copy fetches them all.

    The properties name the parts of `words`. A convention is 0 for the real classes alone, and 1 with idk
    competing. Without `full`, a scan fills only convention 0.
    """

    words: Tensor
    bins: int
    resolution: int
    full: bool
    slack: float  # A confidence this little above a bin's edge, relatively, counts as on it.

    @classmethod
    def zeros(cls, device: torch.device, bins: int, resolution: int, full: bool) -> "Tally":
        words = torch.zeros(5 + 6 * bins + 6 * resolution, dtype=torch.int64, device=device)
        return cls(words, bins, resolution, full, 0.0)

    def to(self, device: torch.device | str) -> "Tally":
        return Tally(self.words.to(device), self.bins, self.resolution, self.full, self.slack)

    def add(self, other: "Tally") -> None:
        other = other.to(self.words.device)
        self.faults.copy_(torch.maximum(self.faults, other.faults))
        self.totals.add_(other.totals)
        self.counts.add_(other.counts)

    @property
    def faults(self) -> Tensor:
        """LAST_ROW minus the first row that has no softmax, and the first with a bad label; 0 for none."""
        return self.words[:2]

    @property
    def totals(self) -> Tensor:
        """Sums of NLL, Brier score and idk probability, then of confidence by (convention, bin)."""
        return self.words[2 : 5 + 2 * self.bins].view(torch.float64)

    @property
    def counts(self) -> Tensor:
        """Rows by (convention, correct, bin), then by (score, correct, ranking bin)."""
        return self.words[5 + 2 * self.bins :]


class Kernels(Protocol):
    """Logits are 2-D with any strides. Every other tensor is contiguous, unless it is an upstream."""

    def loss_forward(
        self,
        logits: Tensor,
        labels: Tensor,
        targets: Tensor | None,
        index: Tensor | None,
        weight: Tensor | None,
        spec: LossSpec,
        tally: Tally | None,
    ) -> tuple[Tensor, Tensor]:
        """Move the targets, fill the tally, and return the loss and what `loss_backward` needs."""

    def loss_backward(self, logits: Tensor, saved: Tensor, upstream: Tensor, idk: bool) -> Tensor:
        """Return the gradient."""

    def softmax_forward(self, logits: Tensor, temperature: float) -> Tensor:
        """Return the probabilities."""

    def softmax_backward(self, logits: Tensor, upstream: Tensor, temperature: float) -> Tensor:
        """Return the gradient, given a contiguous upstream of the logits' dtype."""

    def score_rows(
        self,
        logits: Tensor,
        labels: Tensor | None,
        idk: bool,
        temperature: float,
        tally: Tally,
        first_row: int,
        keep: Collection[Field],
    ) -> dict[Field, Tensor]:
        """Fill the tally, numbering faulty rows from `first_row`, and return the per-row fields to `keep`."""
