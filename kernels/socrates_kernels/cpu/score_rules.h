// The per-row rule of each score.
#pragma once
#include "scan.h"

INLINE Ints has_softmax(const Scan& s) { return (abs(s.top) < INF) & (s.rest == s.rest) & (s.idk_logit < INF); }

// The scores of a scanned group of rows. Each value is computed on request, so that ECE alone needs no logarithm.
struct Scores {
  float scale;
  Floats margin, e_second, excess, confidence;
  Ints correct;
  Floats log_sum;  // only after add_logarithm

  INLINE void add_logarithm() { log_sum = log1p(excess); }

  INLINE Floats confidence_key(const Scan& s) const { return margin - log(s.rest); }
  INLINE Floats gap_key(const Scan& s) const { return margin + log(one_minus_exp(-margin) / (1.0f + s.rest)); }
  INLINE Floats idk_key(const Scan& s) const { return (s.top - s.idk_logit) * scale + log_sum; }
  INLINE Floats nll(const Scan& s) const { return (s.top - s.label_logit) * scale + log_sum; }

  INLINE Floats brier(const Scan& s) const {
    Floats others = s.squares * e_second * e_second;
    Floats q_y = exp((s.label_logit - s.top) * scale) * confidence;
    Floats square = confidence * confidence;
    return s.label_logit == s.top ? (excess * excess + others) * square : (1.0f + others) * square + 1.0f - 2.0f * q_y;
  }

  // With idk competing: the largest probability, and that of idk.
  INLINE std::pair<Floats, Floats> with_idk(const Scan& s) const {
    Floats lesser = exp(-abs(s.top - s.idk_logit) * scale);
    Ints idk_wins = s.idk_logit > s.top;
    Floats p_peak = 1.0f / (1.0f + lesser + (idk_wins ? excess * lesser : excess));
    return {p_peak, idk_wins ? p_peak : lesser * p_peak};
  }
};

INLINE Scores scores_of(const Scan& s, float scale) {
  Floats margin = (s.top - s.second) * scale;
  Floats e_second = exp(-margin);
  Floats excess = s.rest * e_second;
  return {scale, margin, e_second, excess, 1.0f / (1.0f + excess), (s.label >= 0) & label_wins(s), ZERO};
}

// The key of max v / |v|_5, where v is the unmasked logits minus their mean. That is (1 + others)^(-1/5).
inline Floats pnorm_key(const Floats* z, int classes, Floats top) {
  const Floats one = splat(1.0f);
  const Floats share =
      1.0f / sum_columns<Floats>(classes, [&](Floats& sum, int j) { sum += z[j] > -INF ? one : ZERO; });
  const Floats v_top =
      sum_columns<Floats>(classes, [&](Floats& sum, int j) { sum += z[j] > -INF ? (top - z[j]) * share : ZERO; });
  Ints top_seen{};
  const Floats others = sum_columns<Floats>(classes, [&](Floats& sum, int j) {
    const Floats ratio = abs(1.0f + (z[j] - top) / v_top);
    const Floats square = ratio * ratio;
    sum += ((z[j] == -INF) | ((z[j] == top) & ~top_seen)) ? ZERO : square * square * ratio;
    top_seen |= z[j] == top;
  });
  const Floats log_score = -0.2f * log1p(others);
  return v_top > 0.0f ? log_score - log(one_minus_exp(log_score)) : splat(-INF);
}
