"""The per-row rule of each loss. y is the label, u is idk and k is the largest column other than y."""

from typing import NamedTuple

import triton
import triton.language as tl

from socrates_kernels import interface
from socrates_kernels.gpu.arithmetic import INF, exp, finite, log1p, one_minus_exp, only_if
from socrates_kernels.gpu.scan import Scan

SOCRATES_PAPER = tl.constexpr(interface.SOCRATES_PAPER)
SOCRATES_AUTHORS = tl.constexpr(interface.SOCRATES_AUTHORS)
SAT = tl.constexpr(interface.SAT)
GAMBLERS = tl.constexpr(interface.GAMBLERS)
FOCAL = tl.constexpr(interface.FOCAL)


class Probability(NamedTuple):
    """p, 1 - p and ln p of one column. 1 - p comes from the other columns where subtracting would cancel."""

    p: tl.tensor
    complement: tl.tensor
    log: tl.tensor


class Probabilities(NamedTuple):
    peak: tl.tensor
    p_peak: tl.tensor
    y: Probability
    u: Probability
    k: Probability
    q_y: tl.tensor
    not_q_y: tl.tensor
    alpha: tl.tensor
    k_is_real: tl.tensor
    y_over_u: tl.tensor  # ln(p_y / p_u)


class Terms(NamedTuple):
    """dL/dz_j = A [j = y] + U [j = u] + K [j = k] - (A + U + K) p_j"""

    loss: tl.tensor
    A: tl.tensor
    U: tl.tensor
    K: tl.tensor


@triton.jit
def probabilities(s: Scan, z_y: tl.tensor, z_u: tl.tensor) -> Probabilities:
    top, peak = finite(s.top), tl.maximum(z_u, finite(s.top))
    e_second, e_y, lesser = exp(s.second - top), exp(z_y - top), exp(-tl.abs(top - z_u))
    e_top, e_u = tl.where(z_u > top, lesser, 1.0), tl.where(z_u > top, 1.0, lesser)
    excess = s.rest * e_second
    beyond_peak = excess * e_top + lesser
    log_sum, p_peak, q_top = log1p(beyond_peak), 1 / (1 + beyond_peak), 1 / (1 + excess)
    p_top, not_top = e_top * p_peak, (excess * e_top + e_u) * p_peak

    y_leads = z_y == s.top
    p_y, q_y = e_y * p_top, e_y * q_top
    y = Probability(p_y, tl.where(y_leads, not_top, 1 - p_y), (z_y - peak) - log_sum)
    u = Probability(e_u * p_peak, (1 + excess) * p_top, (z_u - peak) - log_sum)
    z_k, p_k = tl.where(y_leads, s.second, s.top), tl.where(y_leads, e_second * p_top, p_top)
    k = Probability(p_k, tl.where(y_leads, 1 - p_k, not_top), (z_k - peak) - log_sum)
    k_is_real = (z_k >= z_u) & (z_k > -INF)
    alpha = tl.where(k_is_real, p_k * one_minus_exp(z_u - z_k), 0.0)
    not_q_y = tl.where(y_leads, excess * q_top, 1 - q_y)
    return Probabilities(peak, p_peak, y, u, k, q_y, not_q_y, alpha, k_is_real, z_y - z_u)


@triton.jit
def weighted(weight: tl.tensor, log_p: tl.tensor) -> tl.tensor:
    """A zero weight times ln 0 is 0."""
    return tl.where(weight == 0, 0.0, weight * log_p)


@triton.jit
def move_target(t: tl.tensor, source: tl.tensor, momentum: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Starting from the nearer end keeps a momentum near 1 from drifting, and one near 0 from cancelling."""
    return t + step * (source - t) if momentum >= 0.5 else source + momentum * (t - source)


@triton.jit
def socrates(p: Probabilities, t: tl.tensor, not_t: tl.tensor, gamma: tl.tensor, authors: tl.tensor) -> Terms:
    """With t = 1 this is the focal loss."""
    not_y = p.y.complement
    F = not_y * not_y if gamma == 2 else exp(weighted(gamma + 0 * t, tl.minimum(tl.log(not_y), 0.0)))
    B = weighted(t, p.y.log) + weighted(p.alpha * not_t, p.u.log)
    D = tl.where(only_if(authors, p.k_is_real), -weighted(F * not_t, p.u.log), 0.0)
    A = -F * t + tl.where(not_y > 0, gamma * F * p.y.p * (B / not_y), 0.0)
    return Terms(0 - F * B, A, -F * not_t * p.alpha - D * p.u.p, D * p.k.p)


@triton.jit
def sat(p: Probabilities, t: tl.tensor, not_t: tl.tensor) -> Terms:
    return Terms(0 - weighted(t, p.y.log) - weighted(not_t, p.u.log), -t, -not_t, tl.zeros_like(t))


@triton.jit
def gamblers(p: Probabilities, log_reward: tl.tensor) -> Terms:
    log_hedge, lead = p.u.log - log_reward, p.y_over_u + log_reward
    odds, y_leads = exp(-tl.abs(lead)), lead >= 0
    larger = 1 / (1 + odds)
    smaller = odds * larger
    loss = 0 - tl.maximum(p.y.log, log_hedge) - log1p(odds)
    A, U = -tl.where(y_leads, larger, smaller), -tl.where(y_leads, smaller, larger)
    return Terms(loss, A, U, tl.zeros_like(loss))


@triton.jit
def apply_rule(
    p: Probabilities,
    before: tl.tensor,
    rule: tl.tensor,
    gamma: tl.tensor,
    momentum: tl.tensor,
    step: tl.tensor,
    log_reward: tl.tensor,
) -> tuple[Terms, tl.tensor]:
    """The terms and the new target. `step` is 1 - momentum, taken in float64."""
    from_p = rule == SOCRATES_PAPER
    t = move_target(before, tl.where(from_p, p.y.p, p.q_y), momentum, step)
    not_t = move_target(1 - before, tl.where(from_p, p.y.complement, p.not_q_y), momentum, step)
    if rule == SAT:
        terms = sat(p, t, not_t)
    elif rule == GAMBLERS:
        terms = gamblers(p, log_reward)
    else:
        terms = socrates(p, t, not_t, gamma, rule == SOCRATES_AUTHORS)
    return terms, t
