// Strided access to logits and labels, prefetching, and huge pages.
#pragma once
#include <algorithm>
#include <type_traits>
#include <vector>

#include "dtypes.h"
#include "interface.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

// The hardware prefetcher stops at each 4 KB page, and is idle while a block is worked on in cache.
template <class T>
INLINE void prefetch_ahead(const T* row, int64_t column, int bytes = 4096) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(row) + column * sizeof(T) + bytes));
}

template <class T>
INLINE void prefetch_pair(const T* row, int64_t column) {
  for (int line = 0; line < 2 * LANES; line += 64 / sizeof(T)) prefetch_ahead(row, column + line);
}

// A view of 2-D or 3-D logits as rows. They come in runs of `run` rows, which are `row_stride` apart within a run.
template <class T>
struct Matrix {
  T* data;
  int64_t rows, columns, run, run_stride, row_stride, column_stride;
  bool planar;

  explicit Matrix(const View& view) : data(static_cast<T*>(view.data)), planar(view.planar()) {
    const auto& shape = view.shape;
    const auto& strides = view.strides;
    const bool flat = view.dimensions == 2;
    columns = shape[1];
    column_stride = strides[1];
    run = shape[flat ? 0 : 2];
    row_stride = strides[flat ? 0 : 2];
    rows = flat ? run : shape[0] * run;
    run_stride = flat ? 0 : strides[0];
  }

  // Contiguous memory in the layout of `other`'s gradient.
  template <class Other>
  Matrix(T* memory, const Matrix<Other>& other)
      : data(memory),
        rows(other.rows),
        columns(other.columns),
        run(other.run),
        run_stride(run * columns),
        row_stride(other.planar ? 1 : columns),
        column_stride(other.planar ? run : 1),
        planar(other.planar) {}

  INLINE T* row(int64_t number) const {
    return number < run ? data + number * row_stride : data + number / run * run_stride + number % run * row_stride;
  }
  T* end() const { return row(rows - 1) + (columns - 1) * column_stride + 1; }
  bool packed() const { return column_stride == 1 && row_stride == columns; }

  // Call visit(first, count) for at most `size` rows at a time, all of one run.
  template <class Visit>
  INLINE void for_each_tile(int64_t first, int64_t last, int64_t size, Visit visit) const {
    while (first < last) {
      const int64_t stop = std::min(last, (first / run + 1) * run);
      for (; first < stop; first = std::min(first + size, stop)) visit(first, int(std::min(size, stop - first)));
    }
  }
};

// Prefetches the next tile in quarters of a group, spread over the steps of the work on this one.
// One burst would exceed the cache misses that a core can have in flight, and stall it.
class Lookahead {
  const char* tile = nullptr;
  int64_t next = 0;  // in bytes, as is `quarter`; may point past the tensor
  int64_t quarter = 0;

 public:
  Lookahead() = default;

  // Planes, and rows that lie far apart, are not prefetched.
  template <class T>
  Lookahead(const Matrix<const T>& m, const T* start, int count) {
    if (m.column_stride != 1 || m.row_stride > 2 * m.columns) return;
    const int64_t row_bytes = m.row_stride * sizeof(T);
    tile = reinterpret_cast<const char*>(start);
    next = count * row_bytes;
    quarter = row_bytes * LANES / 4;
  }

  INLINE void prefetch(int quarters) {
#pragma GCC unroll 1
    for (int64_t line = 0; line < quarters * quarter; line += 64) prefetch_ahead(tile, next + line, 0);
    next += quarters * quarter;
  }
};

// Gives one thread each row as contiguous memory, gathering the row first if its columns are strided.
template <class T>
class RowReader {
  Matrix<const T> matrix;
  std::vector<T> gathered;
  const T* end;

 public:
  explicit RowReader(const Matrix<const T>& m) : matrix(m), gathered(m.column_stride == 1 ? 0 : m.columns + LANES) {
    end = gathered.empty() ? m.end() : gathered.data() + gathered.size();
  }

  INLINE const T* contiguous(const T* start) {
    if (matrix.column_stride == 1) return start;
    for (int64_t j = 0; j < matrix.columns; j++) gathered[j] = start[j * matrix.column_stride];
    return gathered.data();
  }
  INLINE const T* row(int64_t number) { return contiguous(matrix.row(number)); }

  // Whether `count` elements from here lie within the tensor.
  INLINE bool has(const T* from, int64_t count) const { return end - from >= count; }

  // A vector that may run past the row, but never past the tensor. The caller ignores the surplus lanes.
  INLINE Floats load_past(const T* from) const {
    return __builtin_expect(has(from, LANES), 1) ? load(from) : load_last(from);
  }

 private:
  __attribute__((noinline, cold)) Floats load_last(const T* from) const { return load_some(from, end - from); }
};

template <class T>
INLINE float element(const T* at) {
  if constexpr (std::is_same_v<T, float>) return *at;
  T alone[LANES] = {*at};
  return load(alone)[0];
}

struct Labels {
  Ints label;         // -1 where ignored, out of range or beyond `count`
  Ints out_of_range;  // set where a label is out of range and not ignored
};

template <int HALF, int... LANE>
INLINE Ints halves(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  return Ints(shuffle<(2 * LANE + HALF)...>(a, b));
}

INLINE Labels load_labels(const int64_t* from, int count, int64_t classes, std::optional<int64_t> ignore_index) {
  for (int line = 0; line < LANES; line += 8) prefetch_ahead(from, line);
  int64_t padded[LANES];
  if (count < LANES) {
    std::fill(std::copy_n(from, count, padded), padded + LANES, 0);
    from = padded;
  }
  const Floats a = read<Floats>(from);
  const Floats b = read<Floats>(from + LANES / 2);
  const Ints low = halves<0>(a, b, Lanes{});
  const Ints high = halves<1>(a, b, Lanes{});
  const Ints outside = ((high | low >> 31) != 0) | (low > int32_t(classes - 1));
  Ints unwanted = LANE_NUMBERS >= count;
  if (ignore_index) unwanted |= ((low ^ int32_t(*ignore_index)) | (high ^ int32_t(*ignore_index >> 32))) == 0;
  return {Ints(set_bits_where(unwanted | outside, Floats(low))), Ints(zero_where(unwanted, Floats(outside)))};
}

// Faulting in a fresh output 4 KB at a time costs five times as much as filling it.
inline void prefer_huge_pages([[maybe_unused]] void* output, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t HUGE_PAGE = 2 << 20;
  uintptr_t start = reinterpret_cast<uintptr_t>(output);
  uintptr_t first = (start + HUGE_PAGE - 1) & -HUGE_PAGE;
  uintptr_t last = (start + bytes) & -HUGE_PAGE;
  if (bytes >= 2 * HUGE_PAGE) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}
