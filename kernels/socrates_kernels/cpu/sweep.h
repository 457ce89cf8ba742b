// The one sweep that writes a matrix the size of the logits.
#pragma once
#include "matrix.h"
#include "vector_math.h"

// Write compute(logits, first column) along a row. The last vector spills into the rows that follow, which
// are written later, but never past `limit`, where another thread's rows begin.
template <class T, class Compute>
INLINE void sweep_row(const RowReader<T>& reader, const T* row, int64_t columns, T* out, const T* limit,
                      Compute compute) {
  int64_t j = 0;
#pragma GCC unroll 2
  for (; j + LANES <= columns; j += LANES) {
    prefetch_ahead(row + j);
    prefetch_ahead(out + j);
    store(out + j, compute(load(row + j), j));
  }
  if (j == columns) return;
  Floats last = compute(reader.load_past(row + j), j);
  if (limit - (out + j) >= LANES) store(out + j, last);
  else store_some(out + j, last, columns - j);
}
