"""Each timed result against the float64 oracle: a fast wrong number stops the run."""

import math
from collections.abc import Callable, Iterator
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


class Expected:
    """The oracle's mean loss and moved targets, which are complete once `gradients` has seen every row."""

    def __init__(
        self, name: str, labels: Tensor, index: Tensor | None, dtype: torch.dtype, smoothing: float = 0.0
    ) -> None:
        self.name = name
        self.labels = labels
        self.smoothing = smoothing
        self.scale = len(labels) if dtype == torch.float16 else 1  # A mean's gradient would underflow.
        self.loss = torch.zeros((), dtype=torch.float64, device=labels.device)
        self.row_targets = self.loss.new_ones(len(labels))
        self.row_index = None
        if index is not None:
            self.row_index = index.flatten().repeat_interleave(len(labels) // index.numel())
            # With targets that all differ, a row that read the wrong one shows.
            self.before = torch.linspace(0.1, 1, index.numel(), device=labels.device).double()
            self.row_targets = self.before[self.row_index]

    def gradients(self, logits: Tensor, first_row: int = 0) -> Iterator[tuple[slice, Tensor]]:
        """Yield a few rows at a time, as a slice of `logits` and the scaled loss's gradient there."""
        step = max(1, _CHUNK_ELEMENTS[logits.device.type] // logits.shape[1])
        for start in range(0, len(logits), step):
            z = logits[start : start + step].detach().double().requires_grad_()
            rows = slice(first_row + start, first_row + start + len(z))
            state = [self.row_targets[rows]] if ENTRIES[self.name].has_targets else []
            loss = oracle_loss(
                self.name, z, self.labels[rows], *state, label_smoothing=self.smoothing, reduction="sum"
            )
            self.loss += loss.detach()
            (gradient,) = torch.autograd.grad(loss * (self.scale / len(self.labels)), z)
            yield slice(start, start + step), gradient

    def gradient(self, logits: Tensor, first_row: int = 0) -> Tensor:
        """`gradients`, joined."""
        return torch.cat([part for _, part in self.gradients(logits, first_row)])

    def run(self, criterion: Any, step: Callable[[], Tensor], leaves: list[Tensor]) -> tuple[Tensor, ...]:
        """Run a step from the oracle's targets. Returns the mean loss, and the leaves' scaled gradients."""
        if self.row_index is not None:
            criterion.targets.copy_(self.before)
        loss = step().mean()
        return loss, *torch.autograd.grad(loss * self.scale, leaves)

    def require_loss_and_targets(self, criterion: Any, loss: Tensor, tolerance: float) -> None:
        """Raise `WrongResult` unless the step's loss and the criterion's targets are the oracle's."""
        require("the loss", relative_error(loss, self.loss / len(self.labels)), tolerance)
        if self.row_index is not None:
            after = self.before.scatter_reduce(
                0, self.row_index, self.row_targets, "mean", include_self=False
            )
            require("a target", relative_error(criterion.targets, after), tolerance)


def check_loss(name: str, criterion: Any, logits: Tensor, labels: Tensor, index: Tensor | None) -> float:
    """Check the loss, the targets and the gradient of every row, and return the gradient's error."""

    def as_rows(values: Tensor) -> Tensor:
        return values.movedim(criterion.class_dim, -1).flatten(0, -2)

    row_labels = as_rows(labels) if labels.is_floating_point() else labels.flatten()
    expected = Expected(name, row_labels, index, logits.dtype, criterion.label_smoothing)
    leaf = logits.detach().requires_grad_()
    # Nothing holds the clone, so it may be overwritten.
    loss, gradient = expected.run(criterion, lambda: criterion(leaf.clone(), labels, index), [leaf])
    gradient = as_rows(gradient)

    squared_error = expected.loss.new_zeros(())
    squared_norm = expected.loss.new_zeros(())
    for rows, wanted in expected.gradients(as_rows(logits)):
        squared_error += (gradient[rows] - wanted).square().sum()
        squared_norm += wanted.square().sum()
    expected.require_loss_and_targets(criterion, loss, TOLERANCES[torch.float32])
    error = math.sqrt(squared_error / squared_norm) if squared_error else 0.0
    return require("the gradient", error, TOLERANCES[logits.dtype])


def linear_gradients(
    expected: Expected, hidden: Tensor, weight: Tensor, softcap: float | None
) -> list[Tensor]:
    """Return the oracle's gradients of a linear head. Its logits are rounded as those of `F.linear` are."""

    def rounded(logits: Tensor) -> Tensor:
        return logits.to(weight.dtype).double()

    wide_hidden = hidden.detach().flatten(0, -2).double()
    wide_weight = weight.detach().double()
    of_hidden = torch.empty_like(wide_hidden)
    of_weight = torch.zeros_like(wide_weight)
    for start in range(0, len(wide_hidden), _HEAD_CHUNK_ROWS):
        chunk = slice(start, start + _HEAD_CHUNK_ROWS)
        logits = rounded(wide_hidden[chunk] @ wide_weight.T)
        if softcap:
            logits = rounded(softcap * (logits / softcap).tanh())
        of_logits = expected.gradient(logits, start)
        if softcap:
            of_logits *= 1 - (logits / softcap).square()
        of_hidden[chunk] = of_logits @ wide_weight
        of_weight.addmm_(of_logits.T, wide_hidden[chunk])
    return [of_hidden.view(hidden.shape), of_weight]


def upsampled_gradient(expected: Expected, coarse: Tensor, enlarge: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the oracle's gradient of a coarse map, one image at a time."""
    gradients: list[Tensor] = []
    for number, image in enumerate(coarse.detach().split(1)):
        leaf = image.double().requires_grad_()
        rows = enlarge(leaf).movedim(1, -1).flatten(0, -2)
        gradients += torch.autograd.grad(rows, leaf, expected.gradient(rows, number * len(rows)))
    return torch.cat(gradients)
