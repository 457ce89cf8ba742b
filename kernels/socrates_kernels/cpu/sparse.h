// A sparse matrix times a dense one, for rows with a few entries each, where torch's product is slow.
#pragma once
#include "matrix.h"
#include "threads.h"

// Row r has the entries from starts[r] to starts[r + 1].
struct SparseRows {
  const int64_t* starts;
  const int64_t* columns;
  const float* values;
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
