"""The losses as functions.

p is the softmax over all columns and q that over the real classes; y is the label and u the idk column, which
is the last. `weight`, `ignore_index` and `reduction` act as in `F.cross_entropy`, except that the mean of no
rows is 0. Half-precision logits give a float32 loss.
"""

from torch import Tensor

from socrates_fast.backends import Backend
from socrates_fast.losses import specs
from socrates_fast.losses.checks import check_logits
from socrates_fast.losses.dispatch import loss_moving, row_loss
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
) -> Tensor:
    """−(1 − p_y)^γ · [t ln p_y + α(1 − t) ln p_u], where α is the largest p other than p_y, minus p_u.

    `targets` holds the float32 running targets t: `targets[index]`, or one for each row. They are moved in
    place and then used. With `targets=None` t is 1, and `momentum=1` freezes them. The "paper" variant moves
    t towards p_y and holds α constant; the "authors" variant moves it towards q_y and differentiates α.
    """
    check_logits(logits)
    spec = specs.socrates(gamma, momentum, variant, ignore_index, reduction)
    return loss_moving(targets, lambda packed: row_loss(logits, labels, packed, index, weight, spec, backend))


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
) -> Tensor:
    """Self-adaptive training: −[t ln p_y + (1 − t) ln p_u], after t has moved towards q_y."""
    check_logits(logits)
    spec = specs.sat(momentum, ignore_index, reduction)
    return loss_moving(targets, lambda packed: row_loss(logits, labels, packed, index, weight, spec, backend))


def focal_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    gamma: float = 2.0,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    backend: Backend = "auto",
) -> Tensor:
    """−(1 − p_y)^γ ln p_y, with no idk column. At γ = 0 it is cross-entropy."""
    check_logits(logits)
    spec = specs.focal(gamma, ignore_index, reduction)
    return row_loss(logits, labels, None, None, weight, spec, backend)


def gamblers_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    reward: float = 2.2,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    backend: Backend = "auto",
) -> Tensor:
    """Deep Gamblers: −ln(p_y + p_u / reward)."""
    check_logits(logits)
    spec = specs.gamblers(reward, ignore_index, reduction)
    return row_loss(logits, labels, None, None, weight, spec, backend)
