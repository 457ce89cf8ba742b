// Reading the labels of mixup and cutmix: see Kernels.read_mixed.
#pragma once
#include <cmath>

#include "matrix.h"
#include "threads.h"

struct Peaks {
  int count = 0;
  int64_t column[2] = {-1, -1};
  float height[2] = {};
};

// Returns false where an entry is below the floor, or a third is above it.
INLINE bool find_peaks(const RowReader<float>& reader, const float* w, int64_t classes, float floor, Peaks& peaks) {
  const float slack = float(FLAT) * floor;
  auto flat = [&](Floats x) { return abs(x - floor) <= slack; };
  auto inspect = [&](int64_t begin, int64_t end) {
    for (int64_t j = begin; j < end; j++) {
      if (std::abs(w[j] - floor) <= slack) continue;
      if (peaks.count == 2 || !(w[j] > floor)) return false;
      peaks.column[peaks.count] = j;
      peaks.height[peaks.count++] = w[j] - floor;
    }
    return true;
  };
  int64_t j = 0;
  auto by_vector = [&](int64_t end) {
    for (; j < end; j += LANES)
      if (any(~flat(reader.load_past(w + j))) && !inspect(j, std::min(j + LANES, classes))) return false;
    return true;
  };
  while (j + 4 * LANES <= classes) {
    prefetch_pair(w, j);
    prefetch_pair(w, j + 2 * LANES);
    if (!any(~(flat(load(w + j)) & flat(load(w + j + LANES)) & flat(load(w + j + 2 * LANES)) &
               flat(load(w + j + 3 * LANES)))))
      j += 4 * LANES;
    else if (!by_vector(j + 4 * LANES)) return false;
  }
  return by_vector(classes);
}

inline void read_mixed(const Matrix<const float>& labels, int64_t classes, const Mixed& out, int threads) {
  for_each_slice(labels.rows, count_slices(labels.rows, labels.columns, threads), threads,
                 [&](int, int64_t begin, int64_t end) {
                   RowReader<float> reader(labels);
                   for (int64_t row = begin; row < end; row++) {
                     const float* w = reader.row(row);
                     // There are at most two peaks, so the least of any three entries is the floor.
                     const float least = *std::min_element(w, w + std::min<int64_t>(classes, 3));
                     const float floor = classes > 2 ? least : 0;
                     Peaks peaks;
                     bool valid = least >= 0 && find_peaks(reader, w, classes, floor, peaks) && peaks.count > 0;
                     const int higher = peaks.height[1] > peaks.height[0];
                     const float total = peaks.height[0] + peaks.height[1] + float(classes) * floor;
                     const float idk = labels.columns > classes ? w[classes] : 0;
                     valid &= idk >= 0 && idk <= least * float(1 + FLAT) && idk < floor + peaks.height[higher];
                     valid &= std::abs(total + idk - 1) <= float(SUM_TOLERANCE);
                     out.labels[row] = valid ? peaks.column[higher] : -1;
                     out.other[row] = peaks.column[!higher];
                     float* shares = out.shares + 3 * row;
                     shares[0] = peaks.height[higher] / total;
                     shares[1] = peaks.height[!higher] / total;
                     shares[2] = float(classes) * floor / total;
                   }
                 });
}
