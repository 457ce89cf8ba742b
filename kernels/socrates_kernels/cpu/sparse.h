// The two jobs on sparse matrices at which torch is slow: the product of short rows, and the transpose.
#pragma once
#include "matrix.h"
#include "threads.h"

// Row r has the entries from starts[r] to starts[r + 1].
struct SparseRows {
  int64_t rows;
  int32_t* starts;
  int32_t* columns;
  float* values;
};

// COUNT vectors of a row of the product, from column j. The sums stay in registers.
template <int COUNT>
INLINE void sum_entries(const SparseRows& sparse, int64_t row, const float* dense, int64_t width, int64_t j,
                        float* to) {
  Floats sums[COUNT] = {};
  for (int64_t entry = sparse.starts[row]; entry < sparse.starts[row + 1]; entry++) {
    const float* from = dense + sparse.columns[entry] * width + j;
    for (int i = 0; i < COUNT; i++) sums[i] += sparse.values[entry] * load(from + i * LANES);
  }
  for (int i = 0; i < COUNT; i++) store(to + j + i * LANES, sums[i]);
}

// `dense` and `out` are packed, and equally wide.
inline void sparse_product(const SparseRows sparse, const float* dense, const Matrix<float>& out, int threads) {
  const int64_t width = out.columns;
  for_each_slice(out.rows, count_slices(out.rows, width, threads), threads, [&](int, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++) {
      float* to = out.data + row * width;
      int64_t j = 0;
      for (; j + 4 * LANES <= width; j += 4 * LANES) sum_entries<4>(sparse, row, dense, width, j, to);
      // The last vector overlaps the one before.
      for (; width >= LANES && j < width; j += LANES)
        sum_entries<1>(sparse, row, dense, width, std::min(j, width - LANES), to);
      for (; j < width; j++) {
        float sum = 0;
        for (int64_t entry = sparse.starts[row]; entry < sparse.starts[row + 1]; entry++)
          sum += sparse.values[entry] * dense[sparse.columns[entry] * width + j];
        to[j] = sum;
      }
    }
  });
}

// A counting sort by column, which keeps the order of the rows and leaves out zeros.
// Each thread takes its own range of the columns.
inline void sparse_transpose(const SparseRows from, const SparseRows to, int threads) {
  const int slices = count_slices(to.rows, from.starts[from.rows] / std::max<int64_t>(to.rows, 1), threads);
  auto for_each_entry = [&](auto visit) {
    for_each_slice(to.rows, slices, threads, [&](int, int64_t begin, int64_t end) {
      for (int32_t row = 0; row < from.rows; row++)
        for (int32_t entry = from.starts[row], stop = from.starts[row + 1]; entry < stop; entry++)
          if (const int32_t column = from.columns[entry]; begin <= column && column < end && from.values[entry] != 0)
            visit(row, column, entry);
    });
  };
  // Each of these counts a column's entries, then points at its next free place, and so ends as its end.
  int32_t* next = to.starts + 1;
  std::fill_n(to.starts, to.rows + 1, 0);
  for_each_entry([&](int32_t, int32_t column, int32_t) { next[column]++; });
  int32_t total = 0;
  for (int64_t column = 0; column < to.rows; column++) total += std::exchange(next[column], total);
  for_each_entry([&](int32_t row, int32_t column, int32_t entry) {
    const int32_t place = next[column]++;
    to.columns[place] = row;
    to.values[place] = from.values[entry];
  });
}
