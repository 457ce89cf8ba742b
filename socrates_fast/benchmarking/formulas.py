"""Each loss as a careful user would write it in PyTorch: one softmax, and nothing needless in autograd.

The oracle is written for accuracy, and would be too easy a rival.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from socrates_fast import losses, reference
from socrates_fast.loss_table import LOSSES, LossEntry


class Columns(NamedTuple):
    """ln p of every column, of the label's and of idk's. The last two keep the class dimension."""

    log_p: Tensor
    log_y: Tensor
    log_u: Tensor


def _columns(logits: Tensor, labels: Tensor, dim: int) -> Columns:
    log_p = logits.log_softmax(dim, dtype=torch.float32)
    return Columns(log_p, log_p.gather(dim, labels.unsqueeze(dim)), log_p.narrow(dim, -1, 1))


def _move(targets: Tensor, index: Tensor, source: Tensor) -> Tensor:
    """Each row's moved target. A sample keeps the mean over its positions."""
    t = targets[index].view(-1, *[1] * (source.ndim - 1)).lerp(source, 0.1)
    targets[index] = t[:, 0] if t.ndim == 2 else t.flatten(1).mean(1)
    return t


def _socrates(logits: Tensor, labels: Tensor, dim: int, targets: Tensor, index: Tensor) -> Tensor:
    log_p, log_y, log_u = _columns(logits, labels, dim)
    p_y = log_y.exp()
    with torch.no_grad():
        log_k = log_p.scatter(dim, labels.unsqueeze(dim), -torch.inf).amax(dim, keepdim=True)
        alpha = log_k.exp() - log_u.exp()
        t = _move(targets, index, p_y)
    return -((1 - p_y) ** 2 * (t * log_y + alpha * (1 - t) * log_u)).mean()


def _sat(logits: Tensor, labels: Tensor, dim: int, targets: Tensor, index: Tensor) -> Tensor:
    _, log_y, log_u = _columns(logits, labels, dim)
    with torch.no_grad():
        t = _move(targets, index, (log_y.exp() / -log_u.expm1()).clamp(max=1))
    return -(t * log_y + (1 - t) * log_u).mean()


def _gamblers(logits: Tensor, labels: Tensor, dim: int, targets: Tensor, index: Tensor) -> Tensor:
    _, log_y, log_u = _columns(logits, labels, dim)
    return -(log_y.exp() + log_u.exp() / 2.2).log().mean()


def _focal(logits: Tensor, labels: Tensor, dim: int, targets: Tensor, index: Tensor) -> Tensor:
    log_y = _columns(logits, labels, dim).log_y
    return -((1 - log_y.exp()) ** 2 * log_y).mean()


class Formula(NamedTuple):
    """A loss of the table at its default settings, as plain PyTorch and as this package's module."""

    entry: LossEntry
    eager: Callable[[Tensor, Tensor, int, Tensor, Tensor], Tensor]
    module: Any

    @property
    def oracle(self) -> Callable[..., Tensor]:
        return getattr(reference, str(self.entry.function))


FORMULAS = {
    name: Formula(LOSSES[name], eager, module)
    for name, eager, module in [
        ("socrates", _socrates, losses.SocratesLoss),
        ("sat", _sat, losses.SATLoss),
        ("gamblers", _gamblers, losses.GamblersLoss),
        ("focal", _focal, losses.FocalLoss),
    ]
}


def classes_second(logits: Tensor, labels: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Views in the shape that torch's own functions take. Tokens become rows, on which those are fastest."""
    if logits.ndim > 2 and dim in (-1, logits.ndim - 1):
        return logits.flatten(0, -2), labels.flatten()
    return logits if dim in (1, -1) else logits.movedim(dim, 1), labels


def cross_entropy(logits: Tensor, labels: Tensor, dim: int) -> Tensor:
    return F.cross_entropy(*classes_second(logits, labels, dim))
