"""The losses, differentiated by autograd. y is the label, u is idk and k the largest column other than y."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from socrates_fast.reference.batch import Batch, Reduction, weighted, widened

Variant = Literal["paper", "authors"]


class Probability(NamedTuple):
    """ln p and ln(1 − p) of one column in each row."""

    log: Tensor
    log_not: Tensor


def probability(z: Tensor, column: Tensor) -> Probability:
    """By way of the column's odds against the others: `log_softmax` rounds 1 − p away near 1."""
    at, lowest = column[:, None], torch.finfo(z.dtype).min
    z = z - z.detach().amax(1, keepdim=True)
    masked = z == -torch.inf
    z = z.masked_fill(masked, lowest)  # Autograd makes NaN of arithmetic on infinities.
    log_odds = z.gather(1, at)[:, 0] - z.scatter(1, at, lowest).logsumexp(1)
    log_p = logsigmoid(log_odds).masked_fill(masked.gather(1, at)[:, 0], -torch.inf)
    return Probability(log_p, logsigmoid(-log_odds))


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
) -> Tensor:
    """−(1 − p_y)^γ · [t ln p_y + α(1 − t) ln p_u], with α = p_k − p_u."""
    batch = Batch(logits, labels, ignore_index, targets, index)
    z, y = batch.z, batch.y
    k = z.clamp(min=torch.finfo(z.dtype).min).scatter(1, y[:, None], -torch.inf).argmax(1)
    p_y, p_u, p_k = probability(z, y), probability(z, batch.u), probability(z, k)
    alpha = p_k.log.exp() - p_u.log.exp()
    if variant == "paper":
        alpha, source = alpha.detach(), p_y
    else:
        source = probability(z[:, :-1], y)
    t, not_t = batch.moved_targets(source.log.exp(), source.log_not.exp(), momentum)

    F = (gamma * p_y.log_not).exp()
    B = weighted(t, p_y.log) + weighted(alpha * not_t, p_u.log)
    loss = -weighted(F, B)
    batch.keep_targets(t, loss)
    return batch.reduce(loss, weight, reduction)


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
) -> Tensor:
    """−[t ln p_y + (1 − t) ln p_u]."""
    batch = Batch(logits, labels, ignore_index, targets, index)
    p_y, p_u = probability(batch.z, batch.y), probability(batch.z, batch.u)
    q_y = probability(batch.z[:, :-1], batch.y)
    t, not_t = batch.moved_targets(q_y.log.exp(), q_y.log_not.exp(), momentum)
    loss = -(weighted(t, p_y.log) + weighted(not_t, p_u.log))
    batch.keep_targets(t, loss)
    return batch.reduce(loss, weight, reduction)


def focal_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    gamma: float = 2.0,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """−(1 − p_y)^γ ln p_y."""
    batch = Batch(logits, labels, ignore_index)
    p_y = probability(batch.z, batch.y)
    return batch.reduce(-weighted((gamma * p_y.log_not).exp(), p_y.log), weight, reduction)


def gamblers_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    reward: float = 2.2,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """−ln(p_y + p_u / reward)."""
    batch = Batch(logits, labels, ignore_index)
    p_y, p_u = probability(batch.z, batch.y), probability(batch.z, batch.u)
    # The ratio of the two terms is taken from the logits, since a huge ln p has rounded it away.
    z = batch.z.clamp(min=torch.finfo(batch.z.dtype).min)
    log_ratio = z[batch.rows, batch.y] - z[:, -1] + math.log(reward)
    from_y, from_u = p_y.log - logsigmoid(log_ratio), p_u.log - math.log(reward) - logsigmoid(-log_ratio)
    return batch.reduce(-torch.where(log_ratio >= 0, from_y, from_u), weight, reduction)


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
