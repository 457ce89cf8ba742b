// The per-row rule of each loss, and at the end their list.
#pragma once
#include <tuple>

#include "probabilities.h"

// The loss, and its gradient at y, at u and at k. Any other column gets -total * p_j.
struct Terms {
  Floats loss, total, at_y, at_u, at_k;
};

// dL/dz_j = A [j = y] + U [j = u] + K [j = k] - (A + U + K) p_j
INLINE Terms terms_of(const Probabilities& p, Floats loss, Floats A, Floats U, Floats K) {
  return {loss, A + U + K, A * p.not_y - (U + K) * p.p_y, U * p.not_u - (A + K) * p.p_u, K * p.not_k - (A + U) * p.p_k};
}

struct Target {
  Floats t, not_t;
};

struct Options {
  float gamma, log_reward, hedge;  // hedge is 1 - 1 / reward

  explicit Options(const LossSpec& spec)
      : gamma(float(spec.gamma)),
        log_reward(spec.reward == 1 ? 0 : float(std::log(spec.reward))),
        hedge(float(1 - 1 / spec.reward)) {}
};

// A zero weight times ln 0 is 0.
INLINE Floats weighted(Floats weight, Floats log_p) { return weight == 0.0f ? ZERO : weight * log_p; }

INLINE Floats focal_factor(Floats not_y, float gamma) {
  return gamma == 2 ? not_y * not_y : gamma == 0 ? splat(1.0f) : exp(gamma * min(ZERO, log(not_y)));
}

// What the focal factor adds to A.
INLINE Floats focal_slope(const Probabilities& p, Floats F, Floats B, float gamma) {
  if (gamma == 2) return weighted(2.0f * p.p_y * p.not_y, B);
  return p.not_y > 0.0f ? gamma * F * p.p_y * (B / p.not_y) : ZERO;
}

// What t moves towards: nothing, p_y (softmax over all columns) or q_y (over the real classes).
enum class Source { NONE, P, Q };

struct PlainRule {
  static constexpr Source SOURCE = Source::NONE;
  static constexpr bool NEEDS_RIVAL = false;  // whether K can be nonzero
  static constexpr bool DROPS_IDK = false;    // whether the softmax leaves idk out
};

template <bool AUTHORS>
struct Socrates : PlainRule {
  static constexpr const char* NAME = AUTHORS ? "socrates authors" : "socrates";
  static constexpr Source SOURCE = AUTHORS ? Source::Q : Source::P;
  static constexpr bool NEEDS_RIVAL = AUTHORS;

  static INLINE Terms terms(const Probabilities& p, Target target, const Options& o) {
    auto [t, not_t] = target;
    Floats F = focal_factor(p.not_y, o.gamma);
    Floats B = weighted(t, p.log_p_y) + weighted(p.alpha * not_t, p.log_p_u);
    Floats A = -F * t + focal_slope(p, F, B, o.gamma);
    Floats U = -F * not_t * p.alpha;
    if constexpr (!AUTHORS) return terms_of(p, 0.0f - F * B, A, U, -ZERO);
    Floats D = p.k_is_real ? -weighted(F * not_t, p.log_p_u) : ZERO;
    return terms_of(p, 0.0f - F * B, A, U - D * p.p_u, D * p.p_k);
  }
};

struct Sat : PlainRule {
  static constexpr const char* NAME = "sat";
  static constexpr Source SOURCE = Source::Q;

  static INLINE Terms terms(const Probabilities& p, Target target, const Options&) {
    auto [t, not_t] = target;
    return terms_of(p, 0.0f - weighted(t, p.log_p_y) - weighted(not_t, p.log_p_u), -t, -not_t, -ZERO);
  }
};

struct Gamblers : PlainRule {
  static constexpr const char* NAME = "gamblers";

  static INLINE Terms terms(const Probabilities& p, Target, const Options& o) {
    Floats lead = p.y_over_u + o.log_reward;
    Floats odds = exp(-abs(lead));
    Floats larger = 1.0f / (1.0f + odds);
    Floats smaller = odds * larger;
    Floats A = -(lead >= 0.0f ? larger : smaller);
    Floats U = -(lead >= 0.0f ? smaller : larger);
    // At a reward near 1, p_y + p_u / reward may be near 1 though neither is. So compute its distance from 1.
    Floats rest = p.not_q_y * p.not_u;
    Floats deficit = rest + o.hedge * p.p_u;
    Ints near_one = abs(deficit) < 0.5f;
    Floats loss = (near_one ? ZERO : -max(p.log_p_y, p.log_p_u - o.log_reward)) - log1p(near_one ? -deficit : odds);
    return {loss, A + U, A * deficit, U * rest - A * o.hedge * p.p_u, -(A + U) * p.p_k};
  }
};

// With an idk column, this is the warm-up.
template <bool WARM_UP>
struct Focal : PlainRule {
  static constexpr const char* NAME = WARM_UP ? "warm-up" : "focal";
  static constexpr bool DROPS_IDK = true;

  static INLINE Terms terms(const Probabilities& p, Target, const Options& o) {
    Floats F = focal_factor(p.not_y, o.gamma);
    return terms_of(p, 0.0f - F * p.log_p_y, -F + focal_slope(p, F, p.log_p_y, o.gamma), -ZERO, -ZERO);
  }
};

using Rules = std::tuple<Socrates<false>, Socrates<true>, Sat, Gamblers, Focal<false>, Focal<true>>;
