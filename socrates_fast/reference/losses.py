"""The losses under their public names, differentiated by autograd. They never overwrite the logits."""

from typing import Literal

from torch import Tensor

from socrates_fast.reference import formulas
from socrates_fast.reference.batch import Reduction, Shared, batch_loss, widened
from socrates_fast.reference.formulas import Options

Variant = Literal["paper", "authors"]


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
    class_dim: int = 1,
    label_smoothing: float = 0.0,
    overwrite: bool = False,
) -> Tensor:
    """−(1 − p_y)^γ · [t ln p_y + α(1 − t) ln p_u], with α = p_k − p_u."""
    formula = formulas.SOCRATES if variant == "paper" else formulas.SOCRATES_AUTHORS
    shared = Shared(weight, ignore_index, reduction, class_dim, label_smoothing)
    return batch_loss(
        formula, Options(gamma=gamma, momentum=momentum), shared, logits, labels, targets, index
    )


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
    class_dim: int = 1,
    label_smoothing: float = 0.0,
    overwrite: bool = False,
) -> Tensor:
    """−[t ln p_y + (1 − t) ln p_u]."""
    shared = Shared(weight, ignore_index, reduction, class_dim, label_smoothing)
    return batch_loss(formulas.SAT, Options(momentum=momentum), shared, logits, labels, targets, index)


def focal_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    gamma: float = 2.0,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    class_dim: int = 1,
    label_smoothing: float = 0.0,
    overwrite: bool = False,
) -> Tensor:
    """−(1 − p_y)^γ ln p_y."""
    shared = Shared(weight, ignore_index, reduction, class_dim, label_smoothing)
    return batch_loss(formulas.FOCAL, Options(gamma=gamma), shared, logits, labels)


def gamblers_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    reward: float = 2.2,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    class_dim: int = 1,
    label_smoothing: float = 0.0,
    overwrite: bool = False,
) -> Tensor:
    """−ln(p_y + p_u / reward)."""
    shared = Shared(weight, ignore_index, reduction, class_dim, label_smoothing)
    return batch_loss(formulas.GAMBLERS, Options(reward=reward), shared, logits, labels)


def softmax(logits: Tensor, *, temperature: float = 1.0) -> Tensor:
    """The softmax of logits / temperature over the last dimension."""
    z = widened(logits)
    peak, top = z.detach().max(-1, keepdim=True)
    # `Tensor.softmax` adds one term after another, and is off by 1e-4 on a wide float32 row. `sum` is not.
    e = ((z - peak) / temperature).exp()
    p = e / e.sum(-1, keepdim=True)
    # Adding this 0 measures the upstream from its value at the top column, so the gradient cannot cancel.
    total = p.sum(-1, keepdim=True)
    return p.scatter_add(-1, top, total.detach() - total).to(logits.dtype)
