// The bins that the metrics fill.
#pragma once
#include "score_rules.h"

// One thread's private bins. `commit` adds them to the tally, once every row is known to be valid.
class alignas(64) Bins {
  typedef double Cell __attribute__((vector_size(16)));  // rows, and their confidence
  static constexpr int PADDING = 4;                      // keeps two threads' bins off one cache line
  static constexpr int TILE = MOST_GROUPS * LANES;
  Tally tally;
  bool idk;
  int copies;
  LaneSums totals[3];
  std::vector<Cell> cells;  // by (convention, correct, bin, copy), then spare cells for the rows that do not count
  // A private copy of the ranking bins pays only for many rows. With fewer, their bin numbers are listed.
  std::vector<int64_t> ranking;
  std::vector<int32_t> ranking_slots;

  int spare_cell() const { return int(4 * tally.bins); }
  int spare_slot() const { return int(6 * tally.resolution); }

  // Most rows share the last bin. With several copies of it, one addition need not wait for the one before.
  INLINE Ints cell_of(int convention, Floats confidence, Ints correct, Ints counted) const {
    const int bins = int(tally.bins);
    Ints edge = __builtin_convertvector((counted ? confidence : ZERO) * float(bins) + 0.5f, Ints);
    Floats limit = __builtin_convertvector(edge, Floats) / float(bins) * float(1 + tally.slack);
    Ints bin = confidence > limit ? edge : edge - 1;
    bin = bin < 0 ? Ints{} : bin < bins ? bin : splat_int(bins - 1);
    bin = counted ? 2 * convention * bins + bin + (correct & bins) : splat_int(spare_cell());
    return copies == 1 ? bin : 4 * bin + (LANE_NUMBERS & 3);
  }

  INLINE void add_cells(const int32_t* slots, const float* confidence, int rows) {
    Cell* own = cells.data();
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) own[slots[row]] += Cell{1, confidence[row]};
  }

  INLINE Ints ranking_slot(int score, Floats key, Ints correct, Ints counted) const {
    const int resolution = int(tally.resolution);
    // Rounded up, so that a key on an edge is in the bin above it.
    const double bins_per_unit = resolution / (KEY_HIGH - KEY_LOW) * (1 + 0x1p-50);
    float keys[LANES];
    int32_t places[LANES];
    write(keys, min(splat(KEY_HIGH), max(key, splat(KEY_LOW))));
#pragma GCC unroll 1
    for (int lane = 0; lane < LANES; lane++)
      places[lane] = std::min(int((keys[lane] - KEY_LOW) * bins_per_unit), resolution - 1);
    return counted ? 2 * score * resolution + (correct & resolution) + read<Ints>(places) : splat_int(spare_slot());
  }

  INLINE void add_ranks(const int32_t* slots, int rows) {
    if (ranking.empty()) {
      ranking_slots.insert(ranking_slots.end(), slots, slots + rows);
      return;
    }
    int64_t* own = ranking.data();
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) own[slots[row]]++;
  }

 public:
  Bins(const Tally& t, bool has_idk, int64_t rows)
      : tally(t),
        idk(has_idk),
        copies(t.bins <= 32 ? 4 : 1),
        cells(t.words ? (spare_cell() + 1) * copies + PADDING : 0),
        ranking(t.resolution && rows > 4 * t.resolution ? spare_slot() + 1 : 0) {}

  static std::vector<Bins> for_each(int slices, const Tally& tally, bool has_idk, int64_t rows) {
    std::vector<Bins> all;
    all.reserve(slices);
    for (int slice = 0; slice < slices; slice++) all.emplace_back(tally, has_idk, rows / slices);
    return all;
  }

  void add(const Scan* scans, const Ints* counted, int groups, float scale) {
    Scores each[MOST_GROUPS];
    int32_t slots[TILE];
    float confidence[TILE];
    const int rows = groups * LANES;
    auto for_each_scan = [&](auto visit) INLINED {
      for (int group = 0; group < groups; group++) visit(each[group], scans[group], counted[group], group * LANES);
    };
    for (int group = 0; group < groups; group++) each[group] = scores_of(scans[group], scale);

    if (tally.bins) {
      for_each_scan([&](const Scores& x, const Scan&, Ints counts, int row) {
        write(slots + row, cell_of(0, x.confidence, x.correct, counts));
        write(confidence + row, x.confidence);
      });
      add_cells(slots, confidence, rows);
    }
    if (tally.full || tally.resolution)
      for (int group = 0; group < groups; group++) each[group].add_logarithm();
    if (tally.full) {
      for_each_scan([&](const Scores& x, const Scan& s, Ints counts, int) {
        totals[0].add(counts ? x.nll(s) : ZERO);
        totals[1].add(counts ? x.brier(s) : ZERO);
      });
    }
    if (tally.full && idk) {
      for_each_scan([&](const Scores& x, const Scan& s, Ints counts, int row) {
        auto [p_peak, p_u] = x.with_idk(s);
        write(slots + row, cell_of(1, p_peak, x.correct & (s.top >= s.idk_logit), counts));
        write(confidence + row, p_peak);
        totals[2].add(counts ? p_u : ZERO);
      });
      add_cells(slots, confidence, rows);
    }
    auto rank = [&](int score, auto key) INLINED {
      for_each_scan([&](const Scores& x, const Scan& s, Ints, int row) { write(confidence + row, key(x, s)); });
      for_each_scan([&](const Scores& x, const Scan&, Ints counts, int row) {
        write(slots + row, ranking_slot(score, load(confidence + row), x.correct, counts));
      });
      add_ranks(slots, rows);
    };
    if (tally.resolution) {
      rank(0, [](const Scores& x, const Scan& s) { return x.confidence_key(s); });
      rank(1, [](const Scores& x, const Scan& s) { return x.gap_key(s); });
      if (idk) rank(2, [](const Scores& x, const Scan& s) { return x.idk_key(s); });
    }
  }

  void commit() const {
    for (int i = 0; i < 3; i++) tally.totals()[i] += totals[i].total();
    const Cell* cell = cells.data();
    for (int part = 0; part < 4; part++) {
      for (int64_t bin = 0; bin < tally.bins; bin++) {
        Cell sum{};
        for (int copy = 0; copy < copies; copy++) sum += *cell++;
        tally.counts()[part * tally.bins + bin] += int64_t(sum[0]);
        tally.totals()[3 + part / 2 * tally.bins + bin] += sum[1];
      }
    }
    int64_t* shared = tally.ranking();
    const int slots = spare_slot();
    for (int slot = 0; !ranking.empty() && slot < slots; slot++) shared[slot] += ranking[slot];
    for (int32_t slot : ranking_slots)
      if (slot < slots) shared[slot]++;
  }
};
