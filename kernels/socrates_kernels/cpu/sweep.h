// The one sweep that writes a matrix the size of the logits.
#pragma once
#include <type_traits>

#include "matrix.h"
#include "vector_math.h"

// Write compute(logits), or compute(logits, first column), along a row; `out` may be the row itself. A row
// shorter than a vector may spill into those that follow, but not past `limit`.
template <class T, class Compute>
INLINE void sweep_row(const RowReader<T>& reader, const T* row, int64_t columns, T* out, const T* limit,
                      Compute compute) {
  constexpr bool ANY_ORDER = std::is_invocable_v<Compute, Floats>;
  auto at = [&](Floats z, [[maybe_unused]] int64_t j) INLINED {
    if constexpr (ANY_ORDER) return compute(z);
    else return compute(z, j);
  };
  if (columns < LANES) return store_some(out, at(reader.load_past(row), 0), limit - out >= LANES ? LANES : columns);
  // The last vector overlaps the one before, so it is read before anything is written.
  const Floats last = load(row + columns - LANES);
  int64_t j = 0;
  if constexpr (ANY_ORDER) {
#pragma GCC unroll 2
    for (; j + 2 * LANES <= columns; j += 2 * LANES) {
      prefetch_pair(row, j);
      prefetch_pair(out, j);
      Pair z = load_pair(row + j);
      store_pair(out + j, {compute(z.first), compute(z.second)});
    }
  }
  for (; j + LANES <= columns; j += LANES) store(out + j, at(load(row + j), j));
  if (j < columns) store(out + columns - LANES, at(last, columns - LANES));
}
