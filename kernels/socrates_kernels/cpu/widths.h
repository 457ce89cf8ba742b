// Loops over the columns of a narrow row. With the width as a constant they take a third fewer instructions.
#pragma once
#include <algorithm>
#include <type_traits>

#include "simd.h"

constexpr int WIDEST_CONSTANT = 16;

// Call work(width), with a small width as a std::integral_constant and any other as an int.
template <int CONSTANT = WIDEST_CONSTANT, class Work>
INLINE void with_width(int64_t width, Work work) {
  if constexpr (CONSTANT < 2) work(int(width));
  else if (width == CONSTANT) work(std::integral_constant<int, CONSTANT>{});
  else with_width<CONSTANT - 1>(width, work);
}

template <int STEP = 1, class Width, class Visit>
INLINE void for_each_column(Width width, Visit visit) {
  const int end = width;
  if constexpr (std::is_integral_v<Width>) {
#pragma GCC unroll 2
    for (int j = 0; j < end; j += STEP) visit(j);
  } else {
#pragma GCC unroll 16
    for (int j = 0; j < end; j += STEP) visit(j);
  }
}

// The sum of add(sum, j) over the columns, in short runs that keep float32 accurate.
template <class Sum, class Width, class Add>
INLINE Sum sum_columns(Width columns, Add add) {
  Sum total{};
  if constexpr (!std::is_integral_v<Width>) {
    for_each_column(columns, [&](int j) INLINED { add(total, j); });
  } else {
    for (int begin = 0; begin < columns; begin += 1024) {
      Sum part{};
      for (int first = begin; first < std::min(begin + 1024, columns); first += 16) {
        Sum run{};
        for_each_column(std::min(16, columns - first), [&](int j) INLINED { add(run, first + j); });
        part += run;
      }
      total += part;
    }
  }
  return total;
}
