"""The loss of one row. y is the label, u is idk and k the largest column other than y."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


class Options(NamedTuple):
    gamma: float = 0.0
    momentum: float = 1.0
    reward: float = 1.0
    first_rival: int = 0  # Earlier columns each stand for several classes, so they cannot be k.


class Target(NamedTuple):
    """t and 1 − t. Each is moved by itself, because subtracting would cancel."""

    t: Tensor
    not_t: Tensor


class Formula(NamedTuple):
    """A row's loss L(y), and the softmax whose entry at y moves t: p over all columns, or q."""

    loss: Callable[[Tensor, Tensor, Target, Options], Tensor]
    source: Literal["p", "q"] | None = None
    idk: bool = True
    drops_idk: bool = False  # The loss sees the real classes alone.


class Probability(NamedTuple):
    """ln p and ln(1 − p) of one column in each row."""

    log: Tensor
    log_not: Tensor


def probability(z: Tensor, column: Tensor) -> Probability:
    """Compute from the column's odds against the others, because `log_softmax` loses 1 − p near 1."""
    at = column[:, None]
    lowest = torch.finfo(z.dtype).min
    z = z - z.detach().amax(1, keepdim=True)
    masked = z == -torch.inf
    z = z.masked_fill(masked, lowest)  # Autograd makes NaN of arithmetic on infinities.
    log_odds = z.gather(1, at)[:, 0] - z.scatter(1, at, lowest).logsumexp(1)
    log_p = logsigmoid(log_odds).masked_fill(masked.gather(1, at)[:, 0], -torch.inf)
    return Probability(log_p, logsigmoid(-log_odds))


def weighted(weight: Tensor, log_p: Tensor) -> Tensor:
    """weight · log_p, where a zero weight times ln 0 is 0, in the gradient too."""
    impossible = log_p == -torch.inf
    return (weight * log_p.masked_fill(impossible, 0)).masked_fill(impossible & (weight != 0), -torch.inf)


def mean_log_p(z: Tensor, classes: int) -> Tensor:
    """−S, the mean of ln p_j over the real classes. Dividing first keeps huge negative masks finite."""
    top = z.argmax(1)
    # The top's own 0 is a constant, or its gradients of +1 and −1 would swamp that of ln p.
    behind = (z - z.gather(1, top[:, None])).scatter(1, top[:, None], 0)
    return (behind[:, :classes] / classes).sum(1) + probability(z, top).log


def socrates(z: Tensor, y: Tensor, target: Target, options: Options, *, constant_alpha: bool) -> Tensor:
    """−(1 − p_y)^γ · [t ln p_y + α(1 − t) ln p_u], with α = p_k − p_u."""
    others = z.clamp(min=torch.finfo(z.dtype).min).scatter(1, y[:, None], -torch.inf)
    k = options.first_rival + others[:, options.first_rival :].argmax(1)
    p_y = probability(z, y)
    p_u = _of_idk(z)
    alpha = probability(z, k).log.exp() - p_u.log.exp()
    if constant_alpha:
        alpha = alpha.detach()
    F = (options.gamma * p_y.log_not).exp()
    B = weighted(target.t, p_y.log) + weighted(alpha * target.not_t, p_u.log)
    return -weighted(F, B)


def sat(z: Tensor, y: Tensor, target: Target, options: Options) -> Tensor:
    """−[t ln p_y + (1 − t) ln p_u]."""
    return -(weighted(target.t, probability(z, y).log) + weighted(target.not_t, _of_idk(z).log))


def focal(z: Tensor, y: Tensor, target: Target, options: Options) -> Tensor:
    """−(1 − p_y)^γ ln p_y."""
    p_y = probability(z, y)
    return -weighted((options.gamma * p_y.log_not).exp(), p_y.log)


def gamblers(z: Tensor, y: Tensor, target: Target, options: Options) -> Tensor:
    """−ln(p_y + p_u / o)."""
    p_y = probability(z, y)
    p_u = _of_idk(z)
    log_o = math.log(options.reward)
    # The ratio of the two terms is taken from the logits, since a huge ln p has rounded it away.
    z = z.clamp(min=torch.finfo(z.dtype).min)
    log_ratio = z.gather(1, y[:, None])[:, 0] - z[:, -1] + log_o
    from_y = p_y.log - logsigmoid(log_ratio)
    from_u = p_u.log - log_o - logsigmoid(-log_ratio)
    # At a reward near 1 the sum may be near 1 though neither term is. There, use its distance from 1.
    others = (probability(z[:, :-1], y).log_not + p_u.log_not).exp()
    deficit = others + (1 - 1 / options.reward) * p_u.log.exp()
    near_one = (-deficit.clamp(max=0.5)).log1p()
    return -torch.where(deficit.abs() < 0.5, near_one, torch.where(log_ratio >= 0, from_y, from_u))


def _of_idk(z: Tensor) -> Probability:
    return probability(z, z.new_full((len(z),), z.shape[1] - 1, dtype=torch.int64))


SOCRATES = Formula(partial(socrates, constant_alpha=True), source="p")
SOCRATES_AUTHORS = Formula(partial(socrates, constant_alpha=False), source="q")
SAT = Formula(sat, source="q")
GAMBLERS = Formula(gamblers)
FOCAL = Formula(focal, idk=False)
WARM_UP = Formula(focal, drops_idk=True)
