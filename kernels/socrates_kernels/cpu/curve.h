// The passes before and after the sort of an exact risk-coverage curve.
// NumPy sorts plain float64 values over ten times faster than anything sorts with indices. A widened float32
// has spare low bits, so the last bit stores whether the row is wrong.
#pragma once
#include <algorithm>

#include "dtypes.h"

// Negated, so that ascending order starts at the highest key.
inline void pack_rows(const float* key, const bool* correct, int64_t rows, int64_t* packed) {
  for (int64_t row = 0; row < rows; row++) {
    // With its last bit set, an infinity would be a NaN, and a zero a subnormal that the sort might flush.
    double value = std::clamp(0x1p-300 - key[row], -0x1p200, 0x1p200);
    packed[row] = read<int64_t>(&value) | !correct[row];
  }
}

// Write a point for each distinct key and return their number. The errors replace the start of `packed`.
inline int64_t unpack_points(int64_t* packed, int64_t rows, float* key, int64_t* accepted) {
  int64_t points = 0;
  int64_t errors = 0;
  for (int64_t row = 0; row < rows; row++) {
    const int64_t bits = packed[row];
    const bool ends_a_tie = row + 1 == rows || uint64_t(bits ^ packed[row + 1]) > 1;
    errors += bits & 1;
    key[points] = 0 - float(read<double>(&bits));
    accepted[points] = row + 1;
    packed[points] = errors;
    points += ends_a_tie;
  }
  return points;
}
