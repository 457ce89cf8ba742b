// Reading and storing the running targets. Every row reads t as it was before the batch.
#pragma once
#include "row_loss.h"
#include "threads.h"

// Read each row's target into `t`. Returns whether every row that counts has an index in range.
inline bool read_targets(const Batch& batch, int64_t ignore_index, int64_t first, int count, float* t) {
  const float* targets = batch.targets.data;
  if (!targets) {
    std::fill_n(t, count, 1.0f);
    return true;
  }
  if (!batch.index) {
    std::copy_n(targets + first, count, t);
    return true;
  }
  const uint64_t size = batch.targets.size;
  bool valid = true;
  auto missing = [&](int row, int length) {
    for (int i = row; i < row + length; i++) valid &= batch.labels[first + i] == ignore_index;
    return 1.0f;
  };
  if (batch.span == 1) {
    const int64_t* index = batch.index + first;
    for (int row = 0; row < count; row += 8) prefetch_ahead(index, row);
#pragma GCC unroll 4
    for (int row = 0; row < count; row++) t[row] = uint64_t(index[row]) < size ? targets[index[row]] : missing(row, 1);
    return valid;
  }
  for (int64_t row = 0, sample = first / batch.span; row < count; sample++) {
    const int length = int(std::min<int64_t>(count, (sample + 1) * batch.span - first) - row);
    const uint64_t slot = batch.index[sample];
    std::fill_n(t + row, length, slot < size ? targets[slot] : missing(int(row), length));
    row += length;
  }
  return valid;
}

// The mean of the values that are not NaN, or NaN if there are none.
inline float mean_of_moved(const float* moved, int64_t span) {
  LaneSums sum, number;
  for (int64_t row = 0; row < span; row += LANES) {
    const Floats t = load_some(moved + row, span - row);
    const Ints counted = (t == t) & (LANE_NUMBERS < int(std::min<int64_t>(span - row, LANES)));
    sum.add(counted ? t : ZERO);
    number.add(counted ? splat(1.0f) : ZERO);
  }
  return float(sum.total() / number.total());
}

// Store the targets from `begin` to `end`. Listing their rows takes no branch, and lets the cache misses overlap.
inline void store_own_targets(float* targets, const int64_t* index, const float* moved, int64_t rows, int64_t begin,
                              int64_t end) {
  constexpr int STEP = 4096;
  constexpr int AHEAD = 32;
  int own[STEP];
  for (int64_t first = 0; first < rows; first += STEP) {
    int count = 0;
    for (int row = 0, rows_here = int(std::min<int64_t>(STEP, rows - first)); row < rows_here; row++) {
      own[count] = row;
      count += uint64_t(index[first + row]) - begin < uint64_t(end - begin);
    }
    for (int i = 0; i < count; i++) {
      __builtin_prefetch(targets + index[first + own[std::min(i + AHEAD, count - 1)]], 1);
      if (float t = moved[first + own[i]]; t == t) targets[index[first + own[i]]] = t;
    }
  }
}

// Store in row order, so that the last of equal indices wins. Each thread stores only its own range of the targets.
inline void store_targets(const Batch& batch, const float* moved, int64_t rows, int threads) {
  const int64_t samples = rows / batch.span;
  float* targets = batch.targets.data;
  std::vector<float> means(batch.span > 1 ? samples : 0);
  if (batch.span > 1) {
    for_each_slice(samples, count_slices(samples, batch.span / 8, threads), threads,
                   [&](int, int64_t begin, int64_t end) {
                     for (int64_t sample = begin; sample < end; sample++)
                       means[sample] = mean_of_moved(moved + sample * batch.span, batch.span);
                   });
    moved = means.data();
  }
  const int64_t* index = batch.index;
  const uint64_t size = batch.targets.size;
  // Every thread must read the whole index, so more than one pays only where the targets miss the cache.
  const int slices = index && size < 1 << 20 ? 1 : count_slices(samples / 1024, 0, threads);
  for_each_slice(size, slices, threads, [&](int, int64_t begin, int64_t end) {
    if (!index) {
      for (int64_t row = begin; row < end; row++) targets[row] = moved[row] == moved[row] ? moved[row] : targets[row];
    } else if (slices == 1) {
      // A row that moved has an index in range.
#pragma GCC unroll 4
      for (int64_t row = 0; row < samples; row++)
        if (const float t = moved[row]; t == t) targets[index[row]] = t;
    } else {
      store_own_targets(targets, index, moved, samples, begin, end);
    }
  });
}
