// A few rows turned on their side, so that a lane takes a row and a vector is a column.
#pragma once
#include <memory>

#include "matrix.h"

constexpr int NARROW = 128;      // Up to here a lane takes a row that lies along memory; beyond, a vector does.
constexpr int MOST_GROUPS = 32;  // A group is LANES rows.

INLINE int count_groups(int rows) { return (rows + LANES - 1) / LANES; }

template <class T>
bool by_lane(const Matrix<T>& m) {
  return m.planar || m.columns <= NARROW;
}

// Each step of the work runs over a whole tile before the next begins. The groups do not depend on each other,
// so the processor overlaps their long chains of arithmetic.
template <class T>
int tile_rows(const Matrix<T>& m) {
  // A plane is read in long bursts, but the tile must stay in the second-level cache.
  if (m.planar) return LANES * int(std::clamp<int64_t>((256 << 10) / (sizeof(Floats) * m.columns), 1, MOST_GROUPS));
  return LANES * int(std::clamp<int64_t>((8 << 10) / (sizeof(Floats) * m.columns), 1, 8));
}

class Tile {
  int64_t columns, stride;
  std::unique_ptr<Floats[]> vectors;

 public:
  // A group has room for whole squares, and for a column -1 that takes what is meant for no column.
  Tile(int64_t width, int rows)
      : columns(width), stride((width + LANES - 1) / LANES * LANES + 1), vectors(new Floats[count_groups(rows) * stride]) {
    for (int group = 0; group < count_groups(rows); group++) (*this)[group][-1] = ZERO;
  }

  INLINE Floats* operator[](int group) const { return &vectors[group * stride + 1]; }
  INLINE float& at(int group, int column, int lane) const { return reinterpret_cast<float*>((*this)[group] + column)[lane]; }

  template <class T>
  void load_rows(const Matrix<const T>& m, RowReader<T>& reader, int64_t first, int count) {
    const T* start = m.row(first);
    if (m.planar) return load_planes(start, m.column_stride, count);
    for (int group = 0; group * LANES < count; group++, start += LANES * m.row_stride)
      load_group(m, reader, start, std::min(LANES, count - group * LANES), (*this)[group]);
  }

  template <class T>
  void store_planes(const Matrix<T>& m, int64_t first, int count) const {
    const int whole = count / LANES;
    const int64_t step = m.column_stride;
    T* plane = m.row(first);
    for (int64_t j = 0; j < columns; j++, plane += step) {
      const T* ahead = plane_ahead(plane, j, step, count);
      const Floats* from = (*this)[0] + j;
      for (int group = 0; group < whole; group++, from += stride) {
        __builtin_prefetch(ahead + group * LANES, 1);
        store(plane + group * LANES, *from);
      }
      if (count % LANES) store_some(plane + whole * LANES, *from, count % LANES);
    }
  }

 private:
  // No hardware prefetcher follows this many streams. After the last planes come the next tile's first.
  template <class T>
  INLINE const T* plane_ahead(const T* plane, int64_t j, int64_t step, int count) const {
    constexpr int AHEAD = 2;
    return j + AHEAD < columns ? plane + AHEAD * step : plane + (AHEAD - columns) * step + count;
  }

  template <class T>
  INLINE void load_planes(const T* plane, int64_t step, int count) {
    const int whole = count / LANES;
    for (int64_t j = 0; j < columns; j++, plane += step) {
      const T* ahead = plane_ahead(plane, j, step, count);
      Floats* to = (*this)[0] + j;
      for (int group = 0; group < whole; group++, to += stride) {
        __builtin_prefetch(ahead + group * LANES);
        *to = load(plane + group * LANES);
      }
      if (count % LANES) *to = load_some(plane + whole * LANES, count % LANES);
    }
  }

  template <class T>
  INLINE void load_group(const Matrix<const T>& m, RowReader<T>& reader, const T* start, int count, Floats* z) {
    const int64_t width = columns, step = m.row_stride;
    if (m.column_stride == 1 && count == LANES && reader.has(start + (LANES - 1) * step, width + LANES)) {
      constexpr int STRIP = std::is_same_v<T, float> ? 4 : LANES;
      for (int64_t j = 0; j < width; j += STRIP) {
        Floats strip[STRIP];
#pragma GCC unroll 16
        for (int row = 0; row < STRIP; row++) {
          if constexpr (std::is_same_v<T, float>) strip[row] = load_fours(start + row * step + j, 4 * step);
          else strip[row] = load(start + row * step + j);
        }
        STRIP == 4 ? transpose_fours(strip) : transpose(strip);
#pragma GCC unroll 16
        for (int column = 0; column < STRIP; column++) z[j + column] = strip[column];
      }
      for (int64_t j = 0; j < LANES * width; j += 64 / sizeof(T)) prefetch_ahead(start, j);
      return;
    }
    for (int lane = 0; lane < LANES; lane++) {
      const T* from = reader.contiguous(start + std::min(lane, count - 1) * step);
      for (int64_t j = 0; j < width; j += LANES) z[j + lane] = reader.load_past(from + j);
    }
    for (int64_t j = 0; j < width; j += LANES) transpose(z + j);
  }
};

// Write column(j) for each j as `count` packed rows. They may spill into those that follow, but not past `limit`.
template <class Column>
INLINE void store_columns(float* start, int64_t width, int count, const float* limit, Column column) {
  if (count < LANES || limit - start < LANES * width + 4) {
    for (int64_t j = 0; j < width; j++) {
      const Floats values = column(j);
      for (int lane = 0; lane < count; lane++) start[lane * width + j] = values[lane];
    }
    return;
  }
  // The last strip goes first, and the rows in order, so that what spills into the next row is covered.
  for (int64_t j = (width - 1) / 4 * 4; j >= 0; j -= 4) {
    Floats strip[4] = {column(j), column(j + 1), column(j + 2), column(j + 3)};
    transpose_fours(strip);
    auto store_run = [&](auto run) __attribute__((always_inline)) {
      if constexpr (4 * run < LANES) {
#pragma GCC unroll 4
        for (int row = 0; row < 4; row++) store_four<run>(start + (4 * run + row) * width + j, strip[row]);
      }
    };
    store_run(std::integral_constant<int, 0>{}), store_run(std::integral_constant<int, 1>{});
    store_run(std::integral_constant<int, 2>{}), store_run(std::integral_constant<int, 3>{});
  }
  for (int64_t j = 0; j < LANES * width; j += 16) prefetch_ahead(start, j);
}

// The sum of add(sum, j) over the columns, in short runs that keep float32 accurate.
template <class Sum, class Add>
INLINE Sum sum_columns(int columns, Add add) {
  auto run = [&](int begin) __attribute__((always_inline)) {
    Sum sum{};
    for (int j = begin; j < std::min(begin + 16, columns); j++) add(sum, j);
    return sum;
  };
  if (columns <= 16) return run(0);
  Sum total{};
  for (int begin = 0; begin < columns; begin += 1024) {
    Sum part{};
    for (int j = begin; j < std::min(begin + 1024, columns); j += 16) part += run(j);
    total += part;
  }
  return total;
}
