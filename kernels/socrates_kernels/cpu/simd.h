// Vectors as wide as the instruction set that this copy of the extension is compiled for.
#pragma once
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int LANES = 8;
#define X86(name) _mm256_##name
#elif defined(__SSE2__)
constexpr int LANES = 4;
#define X86(name) _mm_##name
#else
constexpr int LANES = 4;
#endif
#ifdef X86
#include <immintrin.h>
#endif

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define NOT_INLINE __attribute__((noinline))

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Four __attribute__((vector_size(16)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

constexpr float INF = std::numeric_limits<float>::infinity();
constexpr float NOT_A_NUMBER = std::numeric_limits<float>::quiet_NaN();
constexpr float LOWEST = std::numeric_limits<float>::lowest();
constexpr Floats ZERO{};
using Lanes = std::make_integer_sequence<int, LANES>;

INLINE Floats splat(float x) { return x - ZERO; }
INLINE Ints splat_int(int32_t x) { return x + Ints{}; }

INLINE float* lanes_of(Floats& x) { return reinterpret_cast<float*>(&x); }
INLINE const float* lanes_of(const Floats& x) { return reinterpret_cast<const float*>(&x); }
INLINE const int32_t* lanes_of(const Ints& x) { return reinterpret_cast<const int32_t*>(&x); }

template <int... LANE>
constexpr Ints lane_numbers(std::integer_sequence<int, LANE...>) {
  return Ints{LANE...};
}
constexpr Ints LANE_NUMBERS = lane_numbers(Lanes{});

// Both give `b` if either is NaN, so the order of the arguments decides whether a NaN survives.
#ifdef X86
INLINE Floats max(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats min(Floats a, Floats b) { return X86(min_ps)(a, b); }
#else
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
#endif
INLINE Floats abs(Floats x) { return Floats(Bits(x) & 0x7fffffff); }

// Clear, or set, all bits of the lanes in the mask. A blend would compete with multiplications for execution ports.
#if defined(X86) && !defined(__AVX512F__)
INLINE Floats zero_where(Ints mask, Floats x) { return X86(andnot_ps)(Floats(mask), x); }
INLINE Floats set_bits_where(Ints mask, Floats x) { return X86(or_ps)(Floats(mask), x); }
#else
INLINE Floats zero_where(Ints mask, Floats x) { return Floats(Ints(x) & ~mask); }
INLINE Floats set_bits_where(Ints mask, Floats x) { return Floats(Ints(x) | mask); }
#endif

// Lane i of the result is lane FROM[i] of a followed by b.
template <int... FROM>
INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, FROM...);
#else
  return __builtin_shuffle(a, b, Ints{FROM...});
#endif
}

// Swap each lane with the one DISTANCE away. A reduction built from this leaves its result in every lane.
template <int DISTANCE, int... LANE>
INLINE Floats partner(Floats x, std::integer_sequence<int, LANE...>) {
  return shuffle<(LANE ^ DISTANCE)...>(x, x);
}

template <int DISTANCE = LANES / 2>
INLINE float sum_lanes(Floats x) {
  if constexpr (DISTANCE == 0) return x[0];
  else return sum_lanes<DISTANCE / 2>(x + partner<DISTANCE>(x, Lanes{}));
}

// For each lane, the sum of the lanes before it.
template <int DISTANCE = 1>
INLINE Floats sums_before(Floats x) {
  if constexpr (DISTANCE == LANES) return ZERO;
  else {
    const Floats other = partner<DISTANCE>(x, Lanes{});
    return zero_where((LANE_NUMBERS & DISTANCE) == 0, other) + sums_before<DISTANCE * 2>(x + other);
  }
}

// A running float64 sum of float32 vectors.
class LaneSums {
  typedef double Doubles __attribute__((vector_size(4 * LANES)));
  Doubles sums{};

 public:
  INLINE void add(Floats x) {
#if defined(__AVX512F__)
    sums += _mm512_cvtps_pd(_mm512_castps512_ps256(x)) + _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1));
#elif defined(__AVX2__)
    sums += _mm256_cvtps_pd(_mm256_castps256_ps128(x)) + _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
#else
    sums += Doubles{x[0], x[1]} + Doubles{x[2], x[3]};
#endif
  }
  double total() const {
    double sum = 0;
    for (int lane = 0; lane < LANES / 2; lane++) sum += sums[lane];
    return sum;
  }
};

// Bit i of the result is set where lane i of the mask is.
INLINE unsigned bits_of(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(X86)
  return X86(movemask_ps)(Floats(mask));
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}
INLINE bool any(Ints mask) { return bits_of(mask); }

// Cut a and b into runs of RUN lanes, and alternate their even runs, or their odd ones.
template <int RUN, int ODD, int... LANE>
INLINE Floats alternate(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
  return shuffle<((LANE & RUN ? LANE - RUN + LANES : LANE) + ODD * RUN)...>(a, b);
}

// Within each run of four lanes, interleave the low or the high halves of a and b, WIDTH lanes at a time.
template <int WIDTH, int HIGH, int... LANE>
INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
  return shuffle<((LANE & ~3) + 2 * HIGH + (WIDTH == 1 ? LANE >> 1 & 1 : LANE & 1) + (LANE & WIDTH ? LANES : 0))...>(a,
                                                                                                                     b);
}

// Transpose each run of four lanes of four vectors. Shuffles within 128 bits are the fastest.
INLINE void transpose_fours(Floats* four) {
  const Floats a = interleave<1, 0>(four[0], four[1], Lanes{});
  const Floats b = interleave<1, 1>(four[0], four[1], Lanes{});
  const Floats c = interleave<1, 0>(four[2], four[3], Lanes{});
  const Floats d = interleave<1, 1>(four[2], four[3], Lanes{});
  four[0] = interleave<2, 0>(a, c, Lanes{});
  four[1] = interleave<2, 1>(a, c, Lanes{});
  four[2] = interleave<2, 0>(b, d, Lanes{});
  four[3] = interleave<2, 1>(b, d, Lanes{});
}

// Transpose LANES vectors in place, by swapping ever smaller blocks across the diagonal.
template <int RUN = LANES / 2>
INLINE void transpose(Floats* square) {
  if constexpr (RUN < 4) {
#pragma GCC unroll 4
    for (int i = 0; i < LANES; i += 4) transpose_fours(square + i);
  } else {
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) {
      if (i & RUN) continue;
      Floats a = square[i];
      Floats b = square[i + RUN];
      square[i] = alternate<RUN, 0>(a, b, Lanes{});
      square[i + RUN] = alternate<RUN, 1>(a, b, Lanes{});
    }
    transpose<RUN / 2>(square);
  }
}
