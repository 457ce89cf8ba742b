// Reading the inputs, and hints to the memory system.
#pragma once
#include <algorithm>
#include <vector>

#include "dtypes.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

// The hardware prefetcher stops at each 4 KB page, and rests while a block is worked on in cache.
template <class T>
INLINE void prefetch_ahead(const T* row, int64_t column) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(row) + column * sizeof(T) + 4096));
}

template <class T>
INLINE void prefetch_pair(const T* row, int64_t column) {
  for (int line = 0; line < 2 * LANES; line += 64 / sizeof(T)) prefetch_ahead(row, column + line);
}

template <class T>
struct Matrix {
  const T* data;
  int64_t rows, columns, row_stride, column_stride;
};

// Gives one thread each row as contiguous memory, gathering the row first if its columns are strided.
template <class T>
class RowReader {
  Matrix<T> matrix;
  std::vector<T> gathered;
  const T* end;

 public:
  explicit RowReader(const Matrix<T>& m) : matrix(m), gathered(m.column_stride == 1 ? 0 : m.columns + LANES) {
    end = gathered.empty() ? m.data + (m.rows - 1) * m.row_stride + m.columns : gathered.data() + gathered.size();
  }

  INLINE const T* row(int64_t number) {
    const T* start = matrix.data + number * matrix.row_stride;
    if (matrix.column_stride == 1) return start;
    for (int64_t j = 0; j < matrix.columns; j++) gathered[j] = start[j * matrix.column_stride];
    return gathered.data();
  }

  // A vector that may run past the row, but never past the tensor. The caller ignores the surplus lanes.
  INLINE Floats load_past(const T* from) const {
    return __builtin_expect(end - from >= LANES, 1) ? load(from) : load_last(from);
  }

  // Each column of `count` rows as a vector, into room for a whole number of squares of LANES vectors.
  INLINE void load_columns(int64_t first, int count, Floats* z) {
    const int64_t width = matrix.columns, stride = matrix.row_stride;
    const T* start = matrix.data + first * stride;
    if (matrix.column_stride == 1 && count == LANES && end - (start + (LANES - 1) * stride) >= width + LANES) {
      for (int64_t j = 0; j < width; j += LANES) {
        Floats square[LANES];
#pragma GCC unroll 16
        for (int lane = 0; lane < LANES; lane++) square[lane] = load(start + lane * stride + j);
        transpose(square);
#pragma GCC unroll 16
        for (int lane = 0; lane < LANES; lane++) z[j + lane] = square[lane];
      }
      for (int64_t j = 0; j < LANES * width; j += 64 / sizeof(T)) prefetch_ahead(start, j);
      return;
    }
    for (int lane = 0; lane < LANES; lane++) {
      const T* from = row(first + std::min(lane, count - 1));
      for (int64_t j = 0; j < width; j += LANES) z[j + lane] = load_past(from + j);
    }
    for (int64_t j = 0; j < width; j += LANES) transpose(z + j);
  }

 private:
  __attribute__((noinline, cold)) Floats load_last(const T* from) const { return load_some(from, end - from); }
};

struct Labels {
  Ints label;  // -1 where ignored, out of range or beyond `count`
  bool out_of_range;
};

INLINE Labels load_labels(const int64_t* from, int count, int64_t classes, int64_t ignore_index) {
  int32_t label[LANES];
  int64_t out_of_range = 0;
  auto check = [&](int lane) {
    int64_t value = from[lane], wanted = value != ignore_index, in_range = uint64_t(value) < uint64_t(classes);
    label[lane] = wanted & in_range ? int32_t(value) : -1;
    out_of_range |= wanted & ~in_range;
  };
  // With a fixed length the compiler vectorises the loop.
  if (count == LANES) {
#pragma GCC unroll 1
    for (int lane = 0; lane < LANES; lane++) check(lane);
  } else {
    std::fill_n(label, LANES, -1);
    for (int lane = 0; lane < count; lane++) check(lane);
  }
  return {read<Ints>(label), out_of_range != 0};
}

// Faulting in a fresh output 4 KB at a time costs five times as much as filling it.
inline void prefer_huge_pages([[maybe_unused]] void* output, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t HUGE_PAGE = 2 << 20;
  uintptr_t start = reinterpret_cast<uintptr_t>(output);
  uintptr_t first = (start + HUGE_PAGE - 1) & -HUGE_PAGE, last = (start + bytes) & -HUGE_PAGE;
  if (bytes >= 2 * HUGE_PAGE) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}
