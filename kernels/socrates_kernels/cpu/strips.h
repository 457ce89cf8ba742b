// Transposes whole groups of rows into a tile and back, in strips of 16 bytes: four words of each row.
#pragma once
#include "matrix.h"
#include "widths.h"

template <class T>
constexpr int STRIP = 16 / sizeof(T);  // columns

// The last strip may read past the row, and fill columns past the width.
template <class T, class Width, class Step>
NOT_INLINE void load_strips(const T* rows, Width width, Step row_stride, int groups, Floats* z, int64_t group_stride,
                            Lookahead& ahead, int quarters) {
  const int64_t step = row_stride;
  for (int group = 0; group < groups; group++, rows += LANES * step, z += group_stride) {
    for_each_column<STRIP<T>>(width, [&](int j) INLINED {
      Floats words[4];
      for (int row = 0; row < 4; row++) words[row] = load_fours(rows + row * step + j, 4 * step);
      transpose_fours(words);
      for (int word = 0; word < 4; word++) unpack<T>(words[word], z + j + word * STRIP<T> / 4);
    });
    ahead.prefetch(quarters);
  }
}

// Write packed rows. The last strip overlaps the one before, and nothing is written beyond a group.
template <class T, class Width>
NOT_INLINE void store_strips(const Floats* z, int64_t group_stride, int groups, Width width, T* rows) {
  const int64_t step = width;
  for (int group = 0; group < groups; group++, rows += LANES * step, z += group_stride) {
    for_each_column<STRIP<T>>(width, [&](int wanted) INLINED {
      const int j = std::max(0, std::min<int>(wanted, width - STRIP<T>));
      Floats words[4];
      for (int word = 0; word < 4; word++) words[word] = pack<T>(z + j + word * STRIP<T> / 4);
      transpose_fours(words);
      // A row narrower than a strip spills into those that follow, so they go in order.
#pragma GCC unroll 16
      for (int row = 0; row < LANES; row++) {
        const Four four = four_of(words[row % 4], row / 4);
        const int room = std::is_integral_v<Width> ? STRIP<T> : std::min<int>(STRIP<T>, (LANES - row) * width);
        std::memcpy(rows + row * step + j, &four, room * sizeof(T));
      }
    });
    for_each_column<std::max<int>(1, 64 / sizeof(T) / LANES)>(width,
                                                              [&](int j) INLINED { prefetch_ahead(rows, j * LANES); });
  }
}
