// The metrics' pass over the logits.
#pragma once
#include "bins.h"
#include "threads.h"

INLINE void write_fields(const Fields& out, int64_t first, int count, const Scan& s, float scale) {
  Scores scores = scores_of(s, scale);
  if (out.idk_key || out.nll) scores.add_logarithm();
  int32_t prediction[LANES], correct[LANES];
  write(prediction, scores.correct ? s.label : s.rival);
  write(correct, scores.correct);
  count = std::min(count, LANES);
  if (out.prediction)
    for (int lane = 0; lane < count; lane++) out.prediction[first + lane] = prediction[lane];
  if (out.correct)
    for (int lane = 0; lane < count; lane++) out.correct[first + lane] = correct[lane];
  if (out.confidence) store_some(out.confidence + first, scores.confidence, count);
  if (out.confidence_key) store_some(out.confidence_key + first, scores.confidence_key(s), count);
  if (out.gap_key) store_some(out.gap_key + first, scores.gap_key(s), count);
  if (out.idk_key) store_some(out.idk_key + first, scores.idk_key(s), count);
  if (out.nll) store_some(out.nll + first, scores.nll(s), count);
  if (out.brier) store_some(out.brier + first, scores.brier(s), count);
}

// The first row that has a label out of range or no softmax.
struct Fault {
  int64_t row = -1;
  bool bad_label = false;

  bool found() const { return row >= 0; }
  void mark(const Tally& tally, const ScoreSpec& spec) const {
    tally.faults()[bad_label] = LAST_ROW - (spec.first_row + row);
  }
};

INLINE Fault first_fault(const Scan& s, Ints counted, Ints bad_label, int64_t first) {
  const Ints faulty = bad_label | (counted & ~has_softmax(s));
  if (!any(faulty)) return {};
  int lane = 0;
  while (!faulty[lane]) lane++;
  return {first + lane, bad_label[lane] != 0};
}

template <class T>
void score_rows(const Matrix<const T>& logits, const int64_t* labels, const ScoreSpec& spec, const Tally& tally,
                const Fields& out, int threads) {
  const ScanSpec scan_spec{logits.columns - spec.idk, float(1 / spec.temperature),
                           out.prediction ? Rivals::ALWAYS : Rivals::ON_TIE, tally.full || out.brier};
  const bool has_fields = out.prediction || out.correct || out.confidence || out.confidence_key || out.gap_key ||
                          out.idk_key || out.nll || out.brier;
  const int slices = count_slices(logits.rows, logits.columns, threads);
  std::vector<Bins> bins = Bins::for_each(slices, tally, spec.idk, logits.rows);
  std::vector<Fault> faults(slices);

  for_each_slice(logits.rows, slices, threads, [&](int slice, int64_t begin, int64_t end) {
    Scanner<T> scanner(logits, scan_spec);
    // The p-norm always works on transposed rows, so wide rows need a tile of their own.
    Tile wide(logits.columns, out.pnorm_key && !by_lane(logits) ? tile_rows(logits) : 0);
    Ints counted[MOST_GROUPS], bad_label[MOST_GROUPS];
    logits.for_each_tile(begin, end, tile_rows(logits), [&](int64_t first, int count) {
      if (faults[slice].found()) return;
      const int groups = count_groups(count);
      scanner.fetch(first, count);
      for_each_group(count, [&](int group, int size) INLINED {
        Labels read{splat_int(-1), Ints{}};
        if (labels) read = load_labels(labels + first + group * LANES, size, scan_spec.classes, spec.ignore_index);
        scanner.scans[group].label = read.label;
        bad_label[group] = read.out_of_range;
        counted[group] = labels ? read.label >= 0 : LANE_NUMBERS < size;
      });
      scanner.scan();
      for (int group = 0; group < groups; group++) {
        const Fault fault = first_fault(scanner.scans[group], counted[group], bad_label[group], first + group * LANES);
        if (!fault.found()) continue;
        faults[slice] = fault;
        return;
      }
      if (tally.bins || tally.resolution) bins[slice].add(scanner.scans, counted, groups, scan_spec.scale);
      for (int group = 0; has_fields && group < groups; group++)
        write_fields(out, first + group * LANES, count - group * LANES, scanner.scans[group], scan_spec.scale);
      if (!out.pnorm_key) return;
      if (!by_lane(logits)) wide.load_rows(logits, scanner.reader, first, count);
      for (int group = 0; group < groups; group++) {
        const Floats* z = by_lane(logits) ? scanner.tile[group] : wide[group];
        const Floats key = pnorm_key(z, int(scan_spec.classes), scanner.scans[group].top);
        store_some(out.pnorm_key + first + group * LANES, key, count - group * LANES);
      }
    });
  });

  for (const Fault& fault : faults)
    if (fault.found()) return fault.mark(tally, spec);
  for (const Bins& part : bins) part.commit();
}
