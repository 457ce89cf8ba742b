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
