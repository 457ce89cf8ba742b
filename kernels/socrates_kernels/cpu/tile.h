// A few rows, transposed so that each SIMD lane holds a row and each vector a column.
#pragma once
#include <memory>

#include "strips.h"

constexpr int NARROW = 128;      // Contiguous rows up to this width are transposed; wider ones are not.
constexpr int MOST_GROUPS = 32;  // A group is LANES rows.

INLINE int count_groups(int rows) { return (rows + LANES - 1) / LANES; }

// Call visit(group, its number of rows). For the whole groups that is a constant.
template <class Visit>
INLINE void for_each_group(int rows, Visit visit) {
  for (int group = 0; group < rows / LANES; group++) visit(group, LANES);
  if (rows % LANES) visit(rows / LANES, rows % LANES);
}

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
  return LANES * int(std::clamp<int64_t>((8 << 10) / (sizeof(Floats) * m.columns), 1, 16));
}

class Tile {
  int64_t columns, stride;
  std::unique_ptr<Floats[]> vectors;

 public:
  // Each group is padded to whole transposes and strips. A spare column -1 absorbs the accesses of rows with no column.
  Tile(int64_t width, int rows)
      : columns(width),
        stride(((width - 1) | (std::max(LANES, 8) - 1)) + 2),
        vectors(new Floats[count_groups(rows) * stride]) {
    for (int group = 0; group < count_groups(rows); group++) (*this)[group][-1] = ZERO;
  }

  INLINE Floats* operator[](int group) const { return &vectors[group * stride + 1]; }

  // Read or write one entry of each row. Lanes are accessed through memory, which is faster than extracting them.
  INLINE void gather(int group, const Ints& column, Floats& to) const {
    const float* from = reinterpret_cast<const float*>((*this)[group]);
    for (int lane = 0; lane < LANES; lane++) lanes_of(to)[lane] = from[int64_t(lanes_of(column)[lane]) * LANES + lane];
  }
  INLINE void scatter(int group, const Ints& column, const Floats& from) const {
    float* to = reinterpret_cast<float*>((*this)[group]);
    for (int lane = 0; lane < LANES; lane++) to[int64_t(lanes_of(column)[lane]) * LANES + lane] = lanes_of(from)[lane];
  }

  // Load `count` rows. Prefetches `quarters` fourths of the next tile, and returns a Lookahead for the remainder.
  template <class T>
  Lookahead load_rows(const Matrix<const T>& m, RowReader<T>& reader, int64_t first, int count, int quarters = 4) {
    const T* start = m.row(first);
    if (m.planar) {
      load_planes(start, m.column_stride, count);
      return Lookahead{};
    }
    Lookahead ahead(m, start, count);
    const int64_t step = m.row_stride;
    int whole = m.column_stride == 1 ? count / LANES : 0;
    while (whole && !reader.has(start + (whole * LANES - 1) * step, columns + STRIP<T>)) whole--;
    if (step == columns && columns <= WIDEST_CONSTANT)
      with_width(columns,
                 [&](auto width) { load_strips(start, width, width, whole, (*this)[0], stride, ahead, quarters); });
    else load_strips(start, int(columns), step, whole, (*this)[0], stride, ahead, quarters);
    for (int row = whole * LANES; row < count; row += LANES)
      load_group(reader, start + row * step, step, std::min(LANES, count - row), (*this)[row / LANES]);
    return ahead;
  }

  // Store the tile in a matrix that is planar or has contiguous rows.
  template <class T>
  void store_rows(const Matrix<T>& m, int64_t first, int count) const {
    if (m.planar) return store_planes(m, first, count);
    T* start = m.row(first);
    const int whole = count / LANES;
    with_width(columns, [&](auto width) { store_strips((*this)[0], stride, whole, width, start); });
    for (int64_t j = 0; count % LANES && j < columns; j++) {
      T rounded[LANES];
      store(rounded, (*this)[whole][j]);
      for (int row = whole * LANES; row < count; row++) start[row * columns + j] = rounded[row % LANES];
    }
  }

 private:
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

  // No hardware prefetcher follows this many streams. Past the last plane, wrap around to the next tile.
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

  // The general case: any strides, and possibly fewer rows than lanes.
  template <class T>
  void load_group(RowReader<T>& reader, const T* start, int64_t step, int count, Floats* z) {
    for (int lane = 0; lane < LANES; lane++) {
      const T* from = reader.contiguous(start + std::min(lane, count - 1) * step);
      for (int64_t j = 0; j < columns; j += LANES) z[j + lane] = reader.load_past(from + j);
    }
    for (int64_t j = 0; j < columns; j += LANES) transpose(z + j);
  }
};
