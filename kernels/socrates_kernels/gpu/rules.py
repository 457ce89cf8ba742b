"""The per-row rule of each loss. y is the label, u is idk and k is the largest column other than y."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from socrates_kernels.gpu.arithmetic import INF, exp, finite, log1p, one_minus_exp, only_if, weighted
from socrates_kernels.gpu.launch import Float32, Int32
from socrates_kernels.gpu.scan import Scan
from socrates_kernels.interface import LossSpec

RULES = ("socrates", "socrates authors", "sat", "gamblers", "focal", "warm-up")
SOCRATES, SOCRATES_AUTHORS, SAT, GAMBLERS, FOCAL, WARM_UP = map(tl.constexpr, range(len(RULES)))
_WITHOUT_IDK = ("focal", "warm-up")
_WITH_RIVAL = ("socrates authors",)


class Rule(NamedTuple):
    """A rule and its settings. Differences from 1 are taken on the host, in float64."""

    code: Int32
    uses_idk: Int32  # Whether idk is in the softmax.
    uses_rival: Int32  # Whether K can be other than 0.
    gamma: Float32
    momentum: Float32
    step: Float32  # 1 - momentum
    log_reward: Float32
    hedge_cost: Float32  # 1 - 1 / reward


def rule_for(spec: LossSpec) -> Rule:
    """Return a loss's rule as the kernels take it. An unknown one is a `ValueError`."""
    if spec.rule not in RULES:
        raise ValueError(f"the Triton kernels have no rule {spec.rule!r}; they have {', '.join(RULES)}")
    return Rule(
        code=RULES.index(spec.rule),
        uses_idk=int(spec.rule not in _WITHOUT_IDK),
        uses_rival=int(spec.rule in _WITH_RIVAL),
        gamma=float(spec.gamma),
        momentum=float(spec.momentum),
        step=1.0 - spec.momentum,
        log_reward=math.log(spec.reward),
        hedge_cost=1 - 1 / spec.reward,
    )


class Probability(NamedTuple):
    """p, 1 - p and ln p of one column. 1 - p comes from the other columns where subtracting would cancel."""

    p: tl.tensor
    complement: tl.tensor
    log: tl.tensor


class Probabilities(NamedTuple):
    """What the rules read. p is the softmax with idk, and q the softmax over the real classes."""

    peak: tl.tensor  # The largest logit, idk included.
    p_peak: tl.tensor
    log_sum: tl.tensor  # -ln p_peak
    y: Probability
    u: Probability
    k: Probability
    q_y: tl.tensor
    not_q_y: tl.tensor
    alpha: tl.tensor  # p_k - p_u, or 0 if idk is the larger
    k_is_real: tl.tensor  # Whether a real class, and not idk, is the label's largest rival.
    y_over_u: tl.tensor  # ln(p_y / p_u)


class Terms(NamedTuple):
    """dL/dz_j = A [j = y] + U [j = u] + K [j = k] - total p_j, where total = A + U + K.

    `at_y`, `at_u` and `at_k` are that gradient at the three columns.
    """

    loss: tl.tensor
    total: tl.tensor
    at_y: tl.tensor
    at_u: tl.tensor
    at_k: tl.tensor


@triton.jit
def probabilities(s: Scan, z_y: tl.tensor, z_u: tl.tensor) -> Probabilities:
    """Turn a scan, and the logits of the label and of idk, into probabilities."""
    top = finite(s.top)
    peak = tl.maximum(z_u, top)
    e_second = exp(s.second - top)
    e_y = exp(z_y - top)
    lesser = exp(-tl.abs(top - z_u))
    e_top = tl.where(z_u > top, lesser, 1.0)
    e_u = tl.where(z_u > top, 1.0, lesser)
    excess = s.rest * e_second
    beyond_peak = excess * e_top + lesser
    log_sum = log1p(beyond_peak)
    p_peak = 1 / (1 + beyond_peak)
    q_top = 1 / (1 + excess)
    p_top = e_top * p_peak
    not_top = (excess * e_top + e_u) * p_peak

    y_leads = z_y == s.top
    p_y = e_y * p_top
    q_y = e_y * q_top
    y = Probability(p_y, tl.where(y_leads, not_top, 1 - p_y), (z_y - peak) - log_sum)
    u = Probability(e_u * p_peak, (1 + excess) * p_top, (z_u - peak) - log_sum)
    z_k = tl.where(y_leads, s.second, s.top)
    p_k = tl.where(y_leads, e_second * p_top, p_top)
    k = Probability(p_k, tl.where(y_leads, 1 - p_k, not_top), (z_k - peak) - log_sum)
    k_is_real = (z_k >= z_u) & (z_k > -INF)
    alpha = tl.where(k_is_real, p_k * one_minus_exp(z_u - z_k), 0.0)
    not_q_y = tl.where(y_leads, excess * q_top, 1 - q_y)
    return Probabilities(peak, p_peak, log_sum, y, u, k, q_y, not_q_y, alpha, k_is_real, z_y - z_u)


@triton.jit
def target_source(p: Probabilities, rule: Rule) -> tuple[tl.tensor, tl.tensor]:
    """Return the probability that t moves towards, and 1 minus that."""
    from_p = rule.code == SOCRATES
    return tl.where(from_p, p.y.p, p.q_y), tl.where(from_p, p.y.complement, p.not_q_y)


@triton.jit
def move_target(t: tl.tensor, source: tl.tensor, rule: Rule) -> tl.tensor:
    """m t + (1 - m) source. Of two forms, it takes the one that rounds less at this momentum m."""
    return t + rule.step * (source - t) if rule.momentum >= 0.5 else source + rule.momentum * (t - source)


@triton.jit
def _terms(p: Probabilities, loss: tl.tensor, A: tl.tensor, U: tl.tensor, K: tl.tensor) -> Terms:
    at_y = A * p.y.complement - (U + K) * p.y.p
    at_u = U * p.u.complement - (A + K) * p.u.p
    at_k = K * p.k.complement - (A + U) * p.k.p
    return Terms(loss, A + U + K, at_y, at_u, at_k)


@triton.jit
def socrates(p: Probabilities, t: tl.tensor, not_t: tl.tensor, gamma: tl.tensor, authors: tl.tensor) -> Terms:
    """The Socrates loss, which with t = 1 is the focal loss."""
    not_y = p.y.complement
    F = not_y * not_y if gamma == 2 else exp(weighted(gamma + 0 * t, tl.minimum(tl.log(not_y), 0.0)))
    B = weighted(t, p.y.log) + weighted(p.alpha * not_t, p.u.log)
    D = tl.where(only_if(authors, p.k_is_real), -weighted(F * not_t, p.u.log), 0.0)
    A = -F * t + tl.where(not_y > 0, gamma * F * p.y.p * (B / not_y), 0.0)
    return _terms(p, 0 - F * B, A, -F * not_t * p.alpha - D * p.u.p, D * p.k.p)


@triton.jit
def sat(p: Probabilities, t: tl.tensor, not_t: tl.tensor) -> Terms:
    """Self-adaptive training."""
    return _terms(p, 0 - weighted(t, p.y.log) - weighted(not_t, p.u.log), -t, -not_t, tl.zeros_like(t))


@triton.jit
def gamblers(p: Probabilities, rule: Rule) -> Terms:
    """Deep Gamblers. p_y + p_u / reward can be near 1, so its distance from 1 is summed from the rest."""
    lead = p.y_over_u + rule.log_reward
    odds = exp(-tl.abs(lead))
    larger = 1 / (1 + odds)
    A = -tl.where(lead >= 0, larger, odds * larger)
    U = -tl.where(lead >= 0, odds * larger, larger)
    rest = p.not_q_y * p.u.complement
    deficit = rest + rule.hedge_cost * p.u.p
    far_from_1 = tl.maximum(p.y.log, p.u.log - rule.log_reward) + log1p(odds)
    loss = 0 - tl.where(tl.abs(deficit) < 0.5, log1p(-deficit), far_from_1)
    return Terms(loss, A + U, A * deficit, U * rest - A * rule.hedge_cost * p.u.p, -(A + U) * p.k.p)


@triton.jit
def apply_rule(p: Probabilities, t: tl.tensor, not_t: tl.tensor, rule: Rule) -> Terms:
    """Apply the rule. Those that have no branch here are Socrates with t = 1 and no idk."""
    if rule.code == SAT:
        terms = sat(p, t, not_t)
    elif rule.code == GAMBLERS:
        terms = gamblers(p, rule)
    else:
        terms = socrates(p, t, not_t, rule.gamma, rule.code == SOCRATES_AUTHORS)
    return terms
