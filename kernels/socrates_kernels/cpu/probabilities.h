// The probabilities that the rules use. y is the label, u is idk and k is the largest column other than y.
#pragma once
#include "scan.h"

// The terms that do not depend on the label. Each e_x is exp(z_x - peak), but e_second is exp(second - top).
struct Softmax {
  Floats z_u, peak, e_top, e_u, e_second;
  Floats excess;           // the sum of exp(z - top) over the other real classes
  Floats beyond_peak;      // the sum of exp(z - peak) over all other columns
  Floats p_peak, log_sum;  // only after normalise

  INLINE void normalise() {
    p_peak = 1.0f / (1.0f + beyond_peak);
    log_sum = log1p(beyond_peak);
  }
};

INLINE Softmax softmax_of(const Scan& s, Floats z_u) {
  Floats top = clamp_finite(s.top);
  Floats one = splat(1.0f);
  Floats e_second = exp(s.second - top);
  Floats excess = s.rest * e_second;
  Floats lesser = exp(-abs(top - z_u));
  Floats e_top = z_u > top ? lesser : one;
  Floats e_u = z_u > top ? one : lesser;
  return {z_u, max(z_u, top), e_top, e_u, e_second, excess, excess * e_top + lesser, ZERO, ZERO};
}

// The terms that depend on the label.
struct OfLabel {
  Floats z_y, z_k;
  Floats e_y;      // exp(z_y - top)
  Floats k_ahead;  // 1 - p_u / p_k
};

INLINE OfLabel of_label(const Scan& s, Floats z_u, Floats z_y) {
  const Floats z_k = z_y == s.top ? s.second : s.top;
  return {z_y, z_k, exp(z_y - clamp_finite(s.top)), one_minus_exp(z_u - z_k)};
}

// Each not_x is 1 - p_x, taken from the other columns where subtracting would cancel.
struct Probabilities {
  Floats p_y, not_y, log_p_y, q_y, not_q_y;
  Floats p_u, not_u, log_p_u;
  Floats p_k, not_k, alpha, y_over_u;  // y_over_u is ln(p_y / p_u)
  Ints k_is_real;
};

INLINE Probabilities probabilities(const Scan& s, const Softmax& m, const OfLabel& label) {
  Probabilities p;
  const auto [z_y, z_k, e_y, k_ahead] = label;
  Floats q_top = 1.0f / (1.0f + m.excess);
  Floats p_top = m.e_top * m.p_peak;
  Floats not_top = (m.excess * m.e_top + m.e_u) * m.p_peak;

  Ints y_leads = z_y == s.top;
  p.p_y = e_y * p_top;
  p.not_y = y_leads ? not_top : 1.0f - p.p_y;
  p.log_p_y = (z_y - m.peak) - m.log_sum;
  p.q_y = e_y * q_top;
  p.not_q_y = y_leads ? m.excess * q_top : 1.0f - p.q_y;

  p.p_u = m.e_u * m.p_peak;
  p.y_over_u = z_y - m.z_u;
  p.not_u = (1.0f + m.excess) * p_top;
  p.log_p_u = (m.z_u - m.peak) - m.log_sum;

  p.k_is_real = (z_k >= m.z_u) & (z_k > -INF);
  p.p_k = y_leads ? m.e_second * p_top : p_top;
  p.not_k = y_leads ? 1.0f - p.p_k : not_top;
  p.alpha = p.k_is_real ? p.p_k * k_ahead : ZERO;
  return p;
}
