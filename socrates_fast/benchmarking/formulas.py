"""Each loss as a careful user would write it in PyTorch: one softmax, and nothing needless in autograd.

The oracle is written for accuracy, and would be too easy a rival.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class _Columns(NamedTuple):
    """ln p of every column, of the label's and of idk's. The last two keep the class dimension."""

    log_p: Tensor
    log_y: Tensor
    log_u: Tensor


def _columns(logits: Tensor, labels: Tensor, dim: int) -> _Columns:
    log_p = logits.log_softmax(dim, dtype=torch.float32)
    return _Columns(log_p, log_p.gather(dim, labels.unsqueeze(dim)), log_p.narrow(dim, -1, 1))


def _move(targets: Tensor, index: Tensor, source: Tensor) -> Tensor:
    """Return each row's moved target, and store each sample's mean of them."""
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


def _cross_entropy(logits: Tensor, labels: Tensor, dim: int, targets: Tensor, index: Tensor) -> Tensor:
    return cross_entropy(logits, labels, dim)


# Each at its default settings. They take the logits, the labels, the class dimension, targets and an index.
FORMULAS = {
    "socrates": _socrates,
    "sat": _sat,
    "gamblers": _gamblers,
    "focal": _focal,
    "cross-entropy": _cross_entropy,
}


def classes_second(logits: Tensor, labels: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return views in the shape that torch's own functions take. Tokens become rows, which is fastest."""
    if logits.ndim > 2 and dim in (-1, logits.ndim - 1):
        return logits.flatten(0, -2), labels.flatten()
    return logits if dim in (1, -1) else logits.movedim(dim, 1), labels


def cross_entropy(logits: Tensor, labels: Tensor, dim: int) -> Tensor:
    """`F.cross_entropy` with the classes at any dimension."""
    return F.cross_entropy(*classes_second(logits, labels, dim))
