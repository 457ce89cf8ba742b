"""The losses as functions.

p is the softmax over all columns and q that over the real classes; y is the label and u the idk column, which
is the last along `class_dim`. Labels are integers of the logits' other dimensions, or the floats that mixup
and cutmix give. `weight`, `ignore_index`, `reduction` and `label_smoothing` act as in `F.cross_entropy`,
except that the mean of no rows is 0. Half-precision logits give a float32 loss. With `overwrite`, the
backward pass may write the gradient over the logits.
"""

from torch import Tensor

from socrates_fast.backends import Backend
from socrates_fast.losses import specs
from socrates_fast.losses.dispatch import stateless_loss
from socrates_fast.reference.batch import Reduction
from socrates_fast.reference.losses import Variant


def socrates_loss(
    logits: Tensor,
    labels: Tensor,
    targets: Tensor | None,
    index: Tensor | None = None,
    *,
    gamma: float = 2.0,
    momentum: float = 0.9,
    variant: Variant = "paper",
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    backend: Backend = "auto",
    class_dim: int = 1,
    label_smoothing: float = 0.0,
    overwrite: bool = False,
) -> Tensor:
    """−(1 − p_y)^γ · [t ln p_y + α(1 − t) ln p_u], where α is the largest p other than p_y, minus p_u.

    `targets` holds the float32 running targets t: `targets[index]`, or one for each label. They are moved in
    place and then used. With `targets=None` t is 1, and `momentum=1` freezes them. The "paper" variant moves
    t towards p_y and holds α constant; the "authors" variant moves it towards q_y and differentiates α.

    >>> import torch
    >>> logits = torch.tensor([[0.5, 0.3, 0.2]]).log()
    >>> round(socrates_loss(logits, torch.tensor([0]), None).item(), 6)
    0.173287
    """
    rule = specs.socrates_rule(variant)
    spec = specs.checked(rule, ignore_index, reduction, label_smoothing, gamma=gamma, momentum=momentum)
    return stateless_loss(logits, labels, targets, index, weight, spec, backend, class_dim, overwrite)


def sat_loss(
    logits: Tensor,
    labels: Tensor,
    targets: Tensor | None,
    index: Tensor | None = None,
    *,
    momentum: float = 0.9,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    backend: Backend = "auto",
    class_dim: int = 1,
    label_smoothing: float = 0.0,
    overwrite: bool = False,
) -> Tensor:
    """Self-adaptive training: −[t ln p_y + (1 − t) ln p_u], after t has moved towards q_y."""
    spec = specs.checked("sat", ignore_index, reduction, label_smoothing, momentum=momentum)
    return stateless_loss(logits, labels, targets, index, weight, spec, backend, class_dim, overwrite)


def focal_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    gamma: float = 2.0,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    backend: Backend = "auto",
    class_dim: int = 1,
    label_smoothing: float = 0.0,
    overwrite: bool = False,
) -> Tensor:
    """−(1 − p_y)^γ ln p_y, with no idk column. At γ = 0 it is cross-entropy."""
    spec = specs.checked("focal", ignore_index, reduction, label_smoothing, gamma=gamma)
    return stateless_loss(logits, labels, None, None, weight, spec, backend, class_dim, overwrite)


def gamblers_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    reward: float = 2.2,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    backend: Backend = "auto",
    class_dim: int = 1,
    label_smoothing: float = 0.0,
    overwrite: bool = False,
) -> Tensor:
    """Deep Gamblers: −ln(p_y + p_u / reward)."""
    spec = specs.checked("gamblers", ignore_index, reduction, label_smoothing, reward=reward)
    return stateless_loss(logits, labels, None, None, weight, spec, backend, class_dim, overwrite)
