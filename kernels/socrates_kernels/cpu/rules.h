// The per-row rule of each loss. y is the label, u is idk and k is the largest column other than y.
#pragma once
#include "interface.h"
#include "scan.h"

// Each not_x is 1 - p_x, taken from the other columns where subtracting would cancel.
struct Probabilities {
  Floats peak, p_peak;
  Floats p_y, not_y, log_p_y, q_y, not_q_y;
  Floats p_u, not_u, log_p_u;
  Floats p_k, not_k, alpha, y_over_u;  // y_over_u is ln(p_y / p_u)
  Ints k_is_real;
};

INLINE Probabilities probabilities(const Scan& s, Floats z_u) {
  Probabilities p;
  Floats top = finite(s.top), one = splat(1.0f);
  Floats e_second = exp(s.second - top), e_y = exp(s.label_logit - top), excess = s.rest * e_second;
  Floats lesser = exp(-abs(top - z_u)), e_top = z_u > top ? lesser : one, e_u = z_u > top ? one : lesser;
  Floats beyond_peak = excess * e_top + lesser, log_sum = log1p(beyond_peak);
  p.peak = max(z_u, top);
  p.p_peak = 1.0f / (1.0f + beyond_peak);
  Floats p_top = e_top * p.p_peak, not_top = (excess * e_top + e_u) * p.p_peak, q_top = 1.0f / (1.0f + excess);

  Ints y_leads = s.label_logit == s.top;
  p.p_y = e_y * p_top;
  p.not_y = y_leads ? not_top : 1.0f - p.p_y;
  p.log_p_y = (s.label_logit - p.peak) - log_sum;
  p.q_y = e_y * q_top;
  p.not_q_y = y_leads ? excess * q_top : 1.0f - p.q_y;

  p.p_u = e_u * p.p_peak;
  p.y_over_u = s.label_logit - z_u;
  p.not_u = (1.0f + excess) * p_top;
  p.log_p_u = (z_u - p.peak) - log_sum;

  Floats z_k = y_leads ? s.second : s.top;
  p.k_is_real = (z_k >= z_u) & (z_k > -INF);
  p.p_k = y_leads ? e_second * p_top : p_top;
  p.not_k = y_leads ? 1.0f - p.p_k : not_top;
  p.alpha = p.k_is_real ? p.p_k * one_minus_exp(z_u - z_k) : ZERO;
  return p;
}

// dL/dz_j = A [j = y] + U [j = u] + K [j = k] - (A + U + K) p_j
struct Terms {
  Floats loss, t, A, U, K;
};

// A zero weight times ln 0 is 0.
INLINE Floats weighted(Floats weight, Floats log_p) { return weight == 0.0f ? ZERO : weight * log_p; }

// Starting from the nearer end keeps a momentum near 1 from drifting, and one near 0 from cancelling.
INLINE Floats move_target(Floats t, Floats source, double momentum) {
  return momentum >= 0.5 ? t + float(1 - momentum) * (source - t) : source + float(momentum) * (t - source);
}

INLINE Floats focal_factor(Floats not_y, float gamma) {
  return gamma == 2 ? not_y * not_y : gamma == 0 ? splat(1.0f) : exp(gamma * min(ZERO, log(not_y)));
}

// With t = 1 this is the focal loss.
INLINE Terms socrates(const Probabilities& p, Floats t, Floats not_t, float gamma, bool authors) {
  Floats F = focal_factor(p.not_y, gamma);
  Floats B = weighted(t, p.log_p_y) + weighted(p.alpha * not_t, p.log_p_u);
  Floats D = authors ? (p.k_is_real ? -weighted(F * not_t, p.log_p_u) : ZERO) : ZERO;
  Floats A = -F * t + (p.not_y > 0.0f ? gamma * F * p.p_y * (B / p.not_y) : ZERO);
  return {0.0f - F * B, t, A, -F * not_t * p.alpha - D * p.p_u, D * p.p_k};
}

INLINE Terms sat(const Probabilities& p, Floats t, Floats not_t) {
  return {0.0f - weighted(t, p.log_p_y) - weighted(not_t, p.log_p_u), t, -t, -not_t, ZERO};
}

INLINE Terms gamblers(const Probabilities& p, float reward) {
  Floats log_hedge = p.log_p_u - std::log(reward), lead = p.y_over_u + std::log(reward), odds = exp(-abs(lead));
  Floats larger = 1.0f / (1.0f + odds), smaller = odds * larger;
  Ints y_leads = lead >= 0.0f;
  Floats loss = 0.0f - max(p.log_p_y, log_hedge) - log1p(odds);
  return {loss, ZERO, -(y_leads ? larger : smaller), -(y_leads ? smaller : larger), ZERO};
}

INLINE Terms apply_rule(const Probabilities& p, const LossSpec& spec, Floats t_before, double momentum) {
  bool from_p = spec.rule == SOCRATES_PAPER;
  Floats t = move_target(t_before, from_p ? p.p_y : p.q_y, momentum);
  Floats not_t = move_target(1.0f - t_before, from_p ? p.not_y : p.not_q_y, momentum);
  switch (spec.rule) {
    case SAT: return sat(p, t, not_t);
    case GAMBLERS: return gamblers(p, float(spec.reward));
    default: return socrates(p, t, not_t, float(spec.gamma), spec.rule == SOCRATES_AUTHORS);
  }
}
