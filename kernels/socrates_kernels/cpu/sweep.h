// The one sweep that writes a matrix the size of the logits.
#pragma once
#include <type_traits>

#include "matrix.h"
#include "vector_math.h"

// Write compute(logits), or compute(logits, first column), along a row. The last vector spills into the rows
// that follow, which are written later, but never past `limit`, where another thread's rows begin.
template <class T, class Compute>
INLINE void sweep_row(const RowReader<T>& reader, const T* row, int64_t columns, T* out, const T* limit,
                      Compute compute) {
  constexpr bool ANY_ORDER = std::is_invocable_v<Compute, Floats>;
  int64_t j = 0;
  if constexpr (ANY_ORDER) {
#pragma GCC unroll 2
    for (; j + 2 * LANES <= columns; j += 2 * LANES) {
      prefetch_pair(row, j), prefetch_pair(out, j);
      Pair z = load_pair(row + j);
      store_pair(out + j, {compute(z.first), compute(z.second)});
    }
  }
  for (; j < columns; j += LANES) {
    Floats values = reader.load_past(row + j);
    if constexpr (ANY_ORDER) values = compute(values);
    else values = compute(values, j);
    if (limit - (out + j) >= LANES) store(out + j, values);
    else store_some(out + j, values, columns - j);
  }
}

// LANES short rows that follow each other in memory fill a whole number of vectors, where each row alone would
// waste part of its last.
class PackedRows {
  static constexpr int WIDEST = 3 * LANES;
  Ints row_of[WIDEST];  // for each lane of each vector
  int columns;

 public:
  template <class T>
  explicit PackedRows(const Matrix<T>& m)
      : columns(m.columns <= WIDEST && m.column_stride == 1 && m.row_stride == m.columns ? int(m.columns) : 0) {
    for (int j = 0; j < columns; j++)
      row_of[j] = __builtin_convertvector(
          (__builtin_convertvector(LANE_NUMBERS + j * LANES, Floats) + 0.5f) / float(columns), Ints);
  }

  bool takes(int count) const { return columns && count == LANES; }

  // Write compute(logits, their rows' `a`, their rows' `b`).
  template <class T, class Compute>
  INLINE void sweep(const T* rows, T* out, Floats a, Floats b, Compute compute) const {
#pragma GCC unroll 2
    for (int64_t j = 0; j < columns; j++) {
      prefetch_ahead(rows, j * LANES), prefetch_ahead(out, j * LANES);
      store(out + j * LANES, compute(load(rows + j * LANES), pick(a, row_of[j]), pick(b, row_of[j])));
    }
  }
};
