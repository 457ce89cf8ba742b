// The per-row rule of the metrics, and the bins that it fills.
#pragma once
#include <mutex>

#include "interface.h"
#include "scan.h"
#include "threads.h"

// The metrics' view of a scan. Each value is computed when asked for, so that ECE alone pays for no logarithm.
struct Scores {
  const Scan& s;
  float scale;
  Floats margin = (s.top - s.second) * scale, e_second = exp(-margin), excess = s.rest * e_second;
  Floats confidence = 1.0f / (1.0f + excess);
  Ints correct = (s.label >= 0) & (s.label_logit == s.top) & ((s.top > s.second) | (s.label < s.rival));
  Ints has_softmax = (abs(s.top) < INF) & (s.rest == s.rest) & (s.idk_logit < INF);

  INLINE Floats confidence_key() const { return margin - log(s.rest); }
  INLINE Floats gap_key() const { return margin + log(one_minus_exp(-margin) / (1.0f + s.rest)); }
  INLINE Floats idk_key() const { return (s.top - s.idk_logit) * scale + log1p(excess); }
  INLINE Floats nll() const { return (s.top - s.label_logit) * scale + log1p(excess); }

  INLINE Floats brier() const {
    Floats others = s.squares * e_second * e_second, q_y = exp((s.label_logit - s.top) * scale) * confidence;
    Floats square = confidence * confidence;
    return s.label_logit == s.top ? (excess * excess + others) * square : (1.0f + others) * square + 1.0f - 2.0f * q_y;
  }

  // With idk competing: the largest probability, and that of idk.
  INLINE std::pair<Floats, Floats> with_idk() const {
    Floats lesser = exp(-abs(s.top - s.idk_logit) * scale);
    Ints idk_wins = s.idk_logit > s.top;
    Floats p_peak = 1.0f / (1.0f + lesser + (idk_wins ? excess * lesser : excess));
    return {p_peak, idk_wins ? p_peak : lesser * p_peak};
  }
};

// Python threads may share a meter, and the kernels run without the interpreter lock.
inline std::mutex committing;

// One thread's part of a tally. Nothing reaches the tally until every row has proved sound.
class alignas(64) Bins {
  typedef double Doubles __attribute__((vector_size(16)));
  static constexpr int PADDING = 4;  // keeps two threads' bins off one cache line
  Tally tally;
  bool idk;
  int copies;
  double totals[3] = {};
  std::vector<Doubles> cells;       // rows and their confidence, by (convention, correct, bin, copy)
  std::vector<Ints> ranking_slots;  // cheaper than a private copy of the ranking bins, for a batch

  INLINE void add_confidence(int convention, Floats confidence, Ints correct, Ints counted) {
    const int bins = int(tally.bins);
    Ints edge = __builtin_convertvector((counted ? confidence : ZERO) * float(bins) + 0.5f, Ints);
    Floats limit = __builtin_convertvector(edge, Floats) / float(bins) * float(1 + tally.slack);
    Ints bin = confidence > limit ? edge : edge - 1;
    bin = bin < 0 ? Ints{} : bin < bins ? bin : splat_int(bins - 1);
    int32_t slots[LANES];
    Doubles rows[LANES];
    write(slots, bin + (correct & bins));
    confidence = counted ? confidence : ZERO;
    for (int lane = 0; lane < LANES; lane++) rows[lane] = Doubles{double(-counted[lane]), confidence[lane]};
    // Most rows share the last bin. With a copy for each lane, one addition need not wait for the one before.
    Doubles* own = &cells[2 * convention * bins * copies];
    for (int lane = 0; lane < LANES; lane++) own[slots[lane] * copies + (lane & (copies - 1))] += rows[lane];
  }

  INLINE void add_total(int which, Floats values, Ints counted) {
    double sum = 0;
    values = counted ? values : ZERO;
    for (int lane = 0; lane < LANES; lane++) sum += values[lane];
    totals[which] += sum;
  }

  INLINE void add_key(int score, Floats key, Ints correct, Ints counted) {
    const int resolution = int(tally.resolution);
    float keys[LANES];
    int32_t places[LANES];
    write(keys, min(splat(KEY_HIGH), max(key, splat(KEY_LOW))));
    for (int lane = 0; lane < LANES; lane++)
      places[lane] = std::min(int((keys[lane] - KEY_LOW) * resolution / (KEY_HIGH - KEY_LOW)), resolution - 1);
    ranking_slots.push_back(counted ? (2 * score - correct) * resolution + read<Ints>(places) : splat_int(-1));
  }

 public:
  Bins(const Tally& t, bool has_idk)
      : tally(t), idk(has_idk), copies(t.bins <= 32 ? 4 : 1), cells(t.words ? 4 * t.bins * copies + PADDING : 0) {}

  INLINE void add(const Scores& scores, Ints counted) {
    if (tally.bins) add_confidence(0, scores.confidence, scores.correct, counted);
    if (tally.full) {
      add_total(0, scores.nll(), counted);
      add_total(1, scores.brier(), counted);
    }
    if (tally.full && idk) {
      auto [p_peak, p_u] = scores.with_idk();
      add_confidence(1, p_peak, scores.correct & (scores.s.top >= scores.s.idk_logit), counted);
      add_total(2, p_u, counted);
    }
    if (tally.resolution) {
      add_key(0, scores.confidence_key(), scores.correct, counted);
      add_key(1, scores.gap_key(), scores.correct, counted);
      if (idk) add_key(2, scores.idk_key(), scores.correct, counted);
    }
  }

  void commit() const {
    if (!tally.words) return;
    std::lock_guard guard(committing);
    for (int i = 0; i < 3; i++) tally.totals()[i] += totals[i];
    const Doubles* cell = cells.data();
    for (int part = 0; part < 4; part++) {
      for (int64_t bin = 0; bin < tally.bins; bin++) {
        Doubles sum{};
        for (int copy = 0; copy < copies; copy++) sum += *cell++;
        tally.counts()[part * tally.bins + bin] += int64_t(sum[0]);
        tally.totals()[3 + part / 2 * tally.bins + bin] += sum[1];
      }
    }
    int64_t* ranking = tally.ranking();
    for (const Ints& slots : ranking_slots)
      for (int lane = 0; lane < LANES; lane++)
        if (slots[lane] >= 0) ranking[slots[lane]]++;
  }
};

INLINE void write_fields(const Fields& out, int64_t first, int count, const Scores& scores) {
  int32_t prediction[LANES], correct[LANES];
  write(prediction, scores.correct ? scores.s.label : scores.s.rival), write(correct, scores.correct);
  count = std::min(count, LANES);
  if (out.prediction) for (int lane = 0; lane < count; lane++) out.prediction[first + lane] = prediction[lane];
  if (out.correct) for (int lane = 0; lane < count; lane++) out.correct[first + lane] = correct[lane];
  if (out.confidence) store_some(out.confidence + first, scores.confidence, count);
  if (out.confidence_key) store_some(out.confidence_key + first, scores.confidence_key(), count);
  if (out.gap_key) store_some(out.gap_key + first, scores.gap_key(), count);
  if (out.idk_key) store_some(out.idk_key + first, scores.idk_key(), count);
  if (out.nll) store_some(out.nll + first, scores.nll(), count);
  if (out.brier) store_some(out.brier + first, scores.brier(), count);
}

template <class T>
void score_rows(const Matrix<T>& logits, const int64_t* labels, bool idk, double temperature, const Tally& tally,
                int64_t first_row, const Fields& out, int threads) {
  const ScanSpec spec{logits.columns - idk, float(1 / temperature), out.prediction != nullptr};
  const int shares = count_shares(logits.rows, logits.columns, threads);
  std::vector<Bins> bins(shares, Bins(tally, idk));
  std::vector<std::pair<int, int64_t>> faults(shares, {-1, 0});

  for_each_share(logits.rows, shares, threads, [&](int share, int64_t begin, int64_t end) {
    Scanner<T, true> scanner(logits, spec);
    for (int64_t first = begin; first < end; first += LANES) {
      const int count = int(std::min<int64_t>(LANES, end - first));
      Ints label = splat_int(-1), counted = LANE_NUMBERS < count;
      if (labels) label = load_labels(labels + first, count, spec.classes, -1).label;
      Scan scan = scanner.scan(first, count, label);
      Scores scores{scan, spec.scale};
      Ints bad_label = labels ? label < 0 : Ints{}, faulty = counted & (~scores.has_softmax | bad_label);
      if (any(faulty)) {
        int lane = 0;
        while (!faulty[lane]) lane++;
        faults[share] = {bad_label[lane] ? 1 : 0, first + lane};
        return;
      }
      bins[share].add(scores, counted);
      write_fields(out, first, count, scores);
    }
  });

  for (auto [kind, row] : faults) {
    if (kind < 0) continue;
    tally.faults()[kind] = LAST_ROW - (first_row + row);
    return;
  }
  for (const Bins& part : bins) part.commit();
}
