// The forward and backward passes of a plain softmax.
#pragma once
#include "scan.h"
#include "sweep.h"
#include "threads.h"

// Scan the rows, then call finish(reader, row, row number, its largest column, softmax of a vector, limit).
template <class T, class Finish>
void for_each_softmax(const Matrix<const T>& logits, float scale, bool locate, T* out, int threads, Finish finish) {
  const int64_t rows = logits.rows;
  const int64_t columns = logits.columns;
  // Few enough rows at a time that they are still in cache for the sweep.
  const int step = int(std::clamp<int64_t>(65536 / columns, 1, LANES));
  prefer_huge_pages(out, rows * columns * sizeof(T));

  for_each_slice(rows, count_slices(rows, columns, threads), threads, [&](int, int64_t begin, int64_t end) {
    Scanner<T> scanner(logits, {columns, scale, locate ? Rivals::ALWAYS : Rivals::NEVER});
    RowReader<T>& reader = scanner.reader;
    Scan& s = scanner.scans[0];
    for (int64_t first = begin; first < end; first += step) {
      const int count = int(std::min<int64_t>(step, end - first));
      scanner.fetch(first, count);
      s.label = splat_int(-1);
      scanner.scan();
      Floats p_top = abs(s.top) < INF ? 1.0f / (1.0f + s.rest * exp((s.second - s.top) * scale)) : splat(NOT_A_NUMBER);
      for (int lane = 0; lane < count; lane++) {
        auto softmax = [top = s.top[lane], p = p_top[lane], scale](Floats z) { return p * exp(z - top, scale); };
        finish(reader, reader.row(first + lane), first + lane, std::max(s.rival[lane], 0), softmax,
               out + end * columns);
      }
    }
  });
}

template <class T>
void softmax_forward(const Matrix<const T>& logits, double temperature, T* out, int threads) {
  auto finish = [&](const RowReader<T>& reader, const T* row, int64_t number, int, auto softmax, const T* limit) {
    sweep_row(reader, row, logits.columns, out + number * logits.columns, limit, softmax);
  };
  for_each_softmax(logits, float(1 / temperature), false, out, threads, finish);
}

// p (g - sum of p g) cancels in a peaked row, so g is measured from its value at the largest column.
template <class T>
void softmax_backward(const Matrix<const T>& logits, const T* upstream, double temperature, T* out, int threads) {
  const int64_t columns = logits.columns;
  const float scale = float(1 / temperature);
  const RowReader<T> upstreams(Matrix<const T>(upstream, logits));
  auto finish = [&](const RowReader<T>& reader, const T* row, int64_t number, int best, auto softmax, const T* limit) {
    const T* g = upstream + number * columns;
    const float origin = upstreams.load_past(g + best)[0];
    double sum = 0;
    for (int64_t j = 0; j < columns; j += LANES) {
      Floats term = softmax(reader.load_past(row + j)) * (upstreams.load_past(g + j) - origin);
      sum += sum_lanes(LANE_NUMBERS < int32_t(columns - j) ? term : ZERO);
    }
    sweep_row(reader, row, columns, out + number * columns, limit, [&, mean = float(sum)](Floats z, int64_t j) {
      return softmax(z) * (upstreams.load_past(g + j) - origin - mean) * scale;
    });
  };
  for_each_softmax(logits, scale, true, out, threads, finish);
}
