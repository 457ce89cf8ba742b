// Writing the gradient: in the backward pass from what was saved, or at once from what the scan kept.
#pragma once
#include "row_loss.h"
#include "sweep.h"
#include "threads.h"

// `saved` has a plane of one word a row for each field of RowGradient that the spec needs, then the factor of
// the reduction.
template <class Gradient, class Visit>
INLINE int for_each_plane(Gradient& g, const LossSpec& spec, Visit visit) {
  int plane = 0;
  visit(plane++, g.peak), visit(plane++, g.scale), visit(plane++, g.at_label), visit(plane++, g.at_idk), visit(plane++, g.label);
  if (spec.rule->needs_rival) visit(plane++, g.at_rival), visit(plane++, g.rival);
  if (spec.soft()) visit(plane++, g.floor);
  if (spec.mixed) visit(plane++, g.at_other), visit(plane++, g.other);
  return plane;
}

inline int count_planes(const LossSpec& spec) {
  RowGradient g;
  return for_each_plane(g, spec, [](int, auto&) {});
}

INLINE void save_group(float* saved, int64_t rows, int count, const RowGradient& g, const LossSpec& spec) {
  for_each_plane(g, spec, [&](int plane, auto values) __attribute__((always_inline)) {
    store_some(saved + plane * rows, Floats(values), count);
  });
}

INLINE RowGradient restore_group(const float* saved, int64_t rows, int count, Floats factor, const LossSpec& spec) {
  RowGradient g;
  g.floor = g.at_rival = g.at_other = ZERO, g.rival = g.other = Ints{};
  for_each_plane(g, spec, [&](int plane, auto& values) __attribute__((always_inline)) {
    values = std::decay_t<decltype(values)>(load_some(saved + plane * rows, count));
  });
  auto scale = [&](Floats& values) __attribute__((always_inline)) { values = plain_nans(factor * values); };
  scale(g.scale), scale(g.at_label), scale(g.at_idk);
  if (spec.rule->needs_rival) scale(g.at_rival);
  if (spec.soft()) scale(g.floor), scale(g.at_other);
  return g;
}

// Call put(columns, values) for the special columns. Where two coincide, the later is the right one.
template <class Put>
INLINE void for_each_special(const RowGradient& g, const LossSpec& spec, Put put) {
  if (spec.rule->needs_rival) put(g.rival, g.at_rival);
  if (spec.mixed) put(g.other, g.at_other);
  put(g.label, g.at_label);
}

INLINE void put_specials(const Tile& tile, int group, int64_t columns, const RowGradient& g, const LossSpec& spec) {
  for_each_special(g, spec, [&](const Ints& column, const Floats& values) __attribute__((always_inline)) {
    for (int lane = 0; lane < LANES; lane++) tile.at(group, column[lane], lane) = values[lane];
  });
  if (spec.idk) tile[group][columns - 1] = g.at_idk;
}

template <class T>
INLINE void put_specials(T* rows, int64_t row_stride, int count, int64_t columns, const RowGradient& g, const LossSpec& spec,
                         bool with_idk) {
  T rounded[LANES];
  int32_t column[LANES];
  auto for_each_row = [&](auto put) __attribute__((always_inline)) {
    if (count < LANES) for (int lane = 0; lane < count; lane++) put(lane);
    else for (int lane = 0; lane < LANES; lane++) put(lane);
  };
  for_each_special(g, spec, [&](const Ints& wanted, const Floats& values) __attribute__((always_inline)) {
    store(rounded, values), write(column, wanted);
    for_each_row([&](int lane) {
      if (uint32_t(column[lane]) < columns) rows[lane * row_stride + column[lane]] = rounded[lane];
    });
  });
  if (!with_idk) return;
  store(rounded, g.at_idk);
  for_each_row([&](int lane) { rows[lane * row_stride + columns - 1] = rounded[lane]; });
}

// An ignored row may hold NaN, which must not meet its scale of 0.
INLINE Floats from_logits(Floats z, Floats peak, Floats scale, Floats floor) { return scale * exp<false>(z - peak) - floor; }
INLINE Floats from_kept(Floats e, Floats at_top, Floats at_second, Floats floor) {
  return e >= 0.0f ? e * at_second - floor : at_top - floor;
}

// Finish a tile's gradient from what its scan kept.
inline void write_kept(const Tile& tile, const Matrix<float>& out, int64_t first, int count, const float* limit,
                       const RowResults* results, const LossSpec& spec) {
  const int64_t columns = out.columns, classes = columns - spec.idk;
  for (int group = 0; group * LANES < count; group++) {
    const RowResults& r = results[group];
    const Floats floor = spec.soft() ? r.gradient.floor : ZERO, at_top = r.at_top, at_second = r.at_second;
    Floats* e = by_lane(out) ? tile[group] : nullptr;
    if (out.planar) {
#pragma GCC unroll 2
      for (int64_t j = 0; j < classes; j++) e[j] = from_kept(e[j], at_top, at_second, floor);
      put_specials(tile, group, columns, r.gradient, spec);
      continue;
    }
    float* rows = out.row(first + group * LANES);
    const int some = std::min(LANES, count - group * LANES);
    if (by_lane(out)) {
      store_columns(rows, columns, some, limit, [&, at_idk = r.gradient.at_idk](int64_t j) __attribute__((always_inline)) {
        return j < classes ? from_kept(e[j], at_top, at_second, floor) : at_idk;
      });
      put_specials(rows, columns, some, columns, r.gradient, spec, false);
      continue;
    }
    for (int lane = 0; lane < some; lane++) {
      auto finish = [top = splat(at_top[lane]), second = splat(at_second[lane]), less = splat(floor[lane])](Floats e) {
        return from_kept(e, top, second, less);
      };
      float* row = rows + lane * columns;
      const Floats last = load(row + classes - LANES);
#pragma GCC unroll 4
      for (int64_t j = 0; j + LANES <= classes; j += LANES) store(row + j, finish(load(row + j)));
      store(row + classes - LANES, finish(last));
    }
    put_specials(rows, columns, some, columns, r.gradient, spec, spec.idk);
  }
  if (out.planar) tile.store_planes(out, first, count);
}

struct Upstream {
  const float* values;
  int64_t stride;
};

// `out` may be the logits.
template <class T>
void loss_backward(const Matrix<const T>& logits, const float* saved, Upstream upstream, const LossSpec& spec,
                   const Matrix<T>& out, int threads) {
  const int64_t rows = logits.rows, columns = logits.columns;
  const float reduction = saved[count_planes(spec) * rows];
  if (out.data != logits.data) prefer_huge_pages(out.data, rows * columns * sizeof(T));

  auto restore = [&](int64_t first, int count) __attribute__((always_inline)) {
    Floats factor = splat(*upstream.values);
    for (int lane = 0; upstream.stride && lane < count; lane++) factor[lane] = upstream.values[(first + lane) * upstream.stride];
    return restore_group(saved + first, rows, count, factor * reduction, spec);
  };
  auto along_planes = [&](int64_t begin, int64_t end) {
    RowReader<T> reader(logits);
    Tile tile(columns, tile_rows(logits));
    logits.for_each_tile(begin, end, tile_rows(logits), [&](int64_t first, int count) {
      tile.load_rows(logits, reader, first, count);
      for (int group = 0; group * LANES < count; group++) {
        const RowGradient g = restore(first + group * LANES, std::min(LANES, count - group * LANES));
        Floats* z = tile[group];
        for (int64_t j = 0; j < columns - spec.idk; j++) z[j] = from_logits(z[j], g.peak, g.scale, g.floor);
        put_specials(tile, group, columns, g, spec);
      }
      tile.store_planes(out, first, count);
    });
  };
  auto along_rows = [&](int64_t begin, int64_t end) {
    RowReader<T> reader(logits);
    const PackedRows packed(columns, logits.packed() && out.packed());
    logits.for_each_tile(begin, end, LANES, [&](int64_t first, int count) __attribute__((always_inline)) {
      const RowGradient g = restore(first, count);
      const T* from = logits.row(first);
      T* to = out.row(first);
      if (packed.takes(count) && spec.soft())
        packed.sweep(from, to, [&](Floats z, Ints row) { return from_logits(z, pick(g.peak, row), pick(g.scale, row), pick(g.floor, row)); });
      else if (packed.takes(count))
        packed.sweep(from, to, [&](Floats z, Ints row) { return from_logits(z, pick(g.peak, row), pick(g.scale, row), ZERO); });
      else
        for (int lane = 0; lane < count; lane++) {
          T* row = to + lane * out.row_stride;
          const Floats peak = splat(g.peak[lane]), scale = splat(g.scale[lane]), floor = splat(g.floor[lane]);
          if (scale[0] == 0 && floor[0] == 0) std::fill_n(row, columns, T{});
          else sweep_row(reader, reader.contiguous(from + lane * logits.row_stride), columns, row, row + columns,
                         [&](Floats z) { return from_logits(z, peak, scale, floor); });
        }
      put_specials(to, out.row_stride, count, columns, g, spec, spec.idk);
    });
  };
  for_each_share(rows, count_shares(rows, columns, threads), threads, [&](int, int64_t begin, int64_t end) {
    logits.planar ? along_planes(begin, end) : along_rows(begin, end);
  });
}
