"""Each timed result against the float64 oracle: a fast wrong number stops the run."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from socrates_fast.verification.findings import TOLERANCES, relative_error
from socrates_fast.verification.losses import ENTRIES, oracle_loss

_CHUNK_ELEMENTS = {"cpu": 1 << 17, "cuda": 1 << 25}
_HEAD_CHUNK_ROWS = 256  # Fewer would make the float64 products slow.


class WrongResult(ArithmeticError):
    """A kernel's result is beyond its tolerance."""


def require(what: str, error: float, tolerance: float) -> float:
    """Return the error if it is within the tolerance, and otherwise raise `WrongResult`."""
    if not error <= tolerance:
        raise WrongResult(f"{what} is off by {error:.3g}, and the tolerance is {tolerance:g}")
    return error


class _Expected:
    """The oracle's results for one call of `criterion`. Make it before the call: it sets the targets."""

    def __init__(
        self, name: str, criterion: Any, labels: Tensor, index: Tensor | None, dtype: torch.dtype
    ) -> None:
        self.name = name
        self.criterion = criterion
        self.labels = labels
        self.scale = len(labels) if dtype == torch.float16 else 1  # A mean's gradient would underflow.
        self.loss = torch.zeros((), dtype=torch.float64, device=labels.device)
        self.row_targets = self.loss.new_ones(len(labels))
        self.row_index = None
        if index is not None:
            self.row_index = index.flatten().repeat_interleave(len(labels) // index.numel())
            # With targets that all differ, a row that read the wrong one shows.
            self.before = criterion.targets.copy_(torch.linspace(0.1, 1, len(criterion.targets))).double()
            self.row_targets = self.before[self.row_index]

    def gradients(self, logits: Tensor, first_row: int = 0) -> Iterator[tuple[slice, Tensor]]:
        """Yield a few rows at a time, as a slice of `logits` and the scaled loss's gradient there."""
        step = max(1, _CHUNK_ELEMENTS[logits.device.type] // logits.shape[1])
        for start in range(0, len(logits), step):
            z = logits[start : start + step].detach().double().requires_grad_()
            rows = slice(first_row + start, first_row + start + len(z))
            state = [self.row_targets[rows]] if ENTRIES[self.name].has_targets else []
            loss = oracle_loss(
                self.name,
                z,
                self.labels[rows],
                *state,
                label_smoothing=self.criterion.label_smoothing,
                reduction="sum",
            )
            self.loss += loss.detach()
            (gradient,) = torch.autograd.grad(loss * (self.scale / len(self.labels)), z)
            yield slice(start, start + step), gradient

    def require_loss_and_targets(self, loss: Tensor, tolerance: float) -> None:
        require("the loss", relative_error(loss, self.loss / len(self.labels)), tolerance)
        if self.row_index is not None:
            after = self.before.scatter_reduce(
                0, self.row_index, self.row_targets, "mean", include_self=False
            )
            require("a target", relative_error(self.criterion.targets, after), tolerance)


def check_loss(name: str, criterion: Any, logits: Tensor, labels: Tensor, index: Tensor | None) -> float:
    """Check the loss, the targets and the gradient of every row, and return the gradient's error."""

    def as_rows(values: Tensor) -> Tensor:
        return values.movedim(criterion.class_dim, -1).flatten(0, -2)

    row_labels = as_rows(labels) if labels.is_floating_point() else labels.flatten()
    expected = _Expected(name, criterion, row_labels, index, logits.dtype)
    leaf = logits.detach().requires_grad_()
    loss = criterion(leaf.clone(), labels, index)  # Nothing holds the clone, so it may be overwritten.
    gradient = as_rows(torch.autograd.grad(loss * expected.scale, leaf)[0])

    squared_error = expected.loss.new_zeros(())
    squared_norm = expected.loss.new_zeros(())
    for rows, wanted in expected.gradients(as_rows(logits)):
        squared_error += (gradient[rows] - wanted).square().sum()
        squared_norm += wanted.square().sum()
    expected.require_loss_and_targets(loss, TOLERANCES[torch.float32])
    error = math.sqrt(squared_error / squared_norm) if squared_error else 0.0
    return require("the gradient", error, TOLERANCES[logits.dtype])


def check_head(
    name: str, criterion: Any, hidden: Tensor, weight: Tensor, labels: Tensor, index: Tensor | None
) -> float:
    """The same for `criterion.linear`. Its logits have the inputs' dtype, which sets the tolerance."""
    expected = _Expected(name, criterion, labels.flatten(), index, weight.dtype)
    loss = criterion.linear(hidden, weight, labels, index)
    gradients = torch.autograd.grad(loss * expected.scale, (hidden, weight))

    wide_hidden = hidden.detach().flatten(0, -2).double()
    wide_weight = weight.detach().double()
    of_hidden = torch.empty_like(wide_hidden)
    of_weight = torch.zeros_like(wide_weight)
    for start in range(0, len(wide_hidden), _HEAD_CHUNK_ROWS):
        chunk = slice(start, start + _HEAD_CHUNK_ROWS)
        logits = wide_hidden[chunk] @ wide_weight.T
        of_logits = torch.cat([wanted for _, wanted in expected.gradients(logits, start)])
        of_hidden[chunk] = of_logits @ wide_weight
        of_weight.addmm_(of_logits.T, wide_hidden[chunk])
    tolerance = TOLERANCES[weight.dtype]
    expected.require_loss_and_targets(loss, tolerance)
    return max(
        require("the gradient of hidden", relative_error(gradients[0].flatten(0, -2), of_hidden), tolerance),
        require("the gradient of weight", relative_error(gradients[1], of_weight), tolerance),
    )
