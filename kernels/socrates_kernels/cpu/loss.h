// The forward and backward pass that all the losses share.
#pragma once
#include <memory>

#include "rules.h"
#include "scores.h"
#include "sweep.h"

// What the gradient needs: a plane of `rows` words for each name, then the factor of the reduction.
// A column other than the three special ones gets SCALE * exp(z - PEAK).
enum Plane { PEAK, SCALE, LABEL_GRADIENT, IDK_GRADIENT, RIVAL_GRADIENT, LABEL, RIVAL, PLANES };

struct LossInputs {
  const int64_t *labels, *index;
  const float* weight;
  float* targets;
  int64_t num_targets;
};

struct alignas(64) LossSums {
  double loss = 0, weight = 0;
  bool out_of_range = false;
};

// Returns the rows' weighted losses.
INLINE Floats save_rows(float* saved, int64_t rows, int count, const Scan& s, const Probabilities& p,
                        const Terms& terms, Floats weight, bool authors) {
  // An ignored row gives 0 whatever it holds, and so does a zero weight times an infinite loss.
  Ints silent = (s.label < 0) | ((weight == 0.0f) & (terms.loss == terms.loss));
  Floats factor = abs(terms.loss) < INF ? weight : splat(NOT_A_NUMBER);
  auto put = [&](Plane plane, Floats x) { store_some(saved + plane * rows, x, count); };
  auto [loss, t, A, U, K] = terms;
  put(PEAK, p.peak);
  put(SCALE, silent ? ZERO : -factor * (A + U + K) * p.p_peak);
  put(LABEL_GRADIENT, silent ? ZERO : factor * (A * p.not_y - (U + K) * p.p_y));
  put(IDK_GRADIENT, silent ? ZERO : factor * (U * p.not_u - (A + K) * p.p_u));
  put(RIVAL_GRADIENT, silent ? ZERO : factor * (K * p.not_k - (A + U) * p.p_k));
  put(LABEL, Floats(s.label));
  put(RIVAL, Floats(authors ? s.rival : splat_int(-1)));
  return silent ? ZERO : weight * loss;
}

// Returns false, with the targets and the tally untouched, if a label or an index is out of range.
template <class T, bool METRICS>
bool loss_forward(const Matrix<T>& logits, const LossInputs& in, const LossSpec& spec, const Tally& tally,
                  float* loss, float* saved, int threads) {
  const int64_t rows = logits.rows, classes = logits.columns - spec.idk;
  const bool authors = spec.rule == SOCRATES_AUTHORS;
  const int shares = count_shares(rows, logits.columns, threads);
  std::vector<LossSums> sums(shares);
  std::vector<Bins> bins(METRICS ? shares : 0, Bins(tally, spec.idk));
  // Every row reads t as it was before the batch, so the new values wait here; NaN leaves t alone.
  std::unique_ptr<float[]> moved(new float[in.targets ? rows : 0]);
  prefer_huge_pages(saved, PLANES * rows * sizeof(float));
  if (in.targets) prefer_huge_pages(moved.get(), rows * sizeof(float));
  auto slot = [&](int64_t row) { return uint64_t(in.index ? in.index[row] : row); };

  for_each_share(rows, shares, threads, [&](int share, int64_t begin, int64_t end) {
    Scanner<T, METRICS> scanner(logits, {classes, 1.0f, authors});
    LossSums& sum = sums[share];
    // In a loop of their own, the scattered reads overlap.
    for (int64_t row = begin; in.targets && row < end; row++) {
      const bool inside = slot(row) < uint64_t(in.num_targets);
      moved[row] = inside ? in.targets[slot(row)] : 1;
      if (!inside && in.labels[row] != spec.ignore_index) sum.out_of_range = true;
    }
    for (int64_t first = begin; first < end; first += LANES) {
      const int count = int(std::min<int64_t>(LANES, end - first));
      auto [label, out_of_range] = load_labels(in.labels + first, count, classes, spec.ignore_index);
      Floats t = in.targets ? load_some(&moved[first], count) : splat(1.0f), weight = label >= 0 ? splat(1.0f) : ZERO;
      for (int lane = 0; in.weight && lane < count; lane++)
        if (label[lane] >= 0) weight[lane] = in.weight[label[lane]];
      sum.out_of_range |= out_of_range;

      Scan scan = scanner.scan(first, count, label);
      Probabilities p = probabilities(scan, spec.rule == FOCAL ? splat(-INF) : scan.idk_logit);
      Terms terms = apply_rule(p, spec, t, in.targets ? spec.momentum : 1);
      Floats row_loss = save_rows(saved + first, rows, count, scan, p, terms, weight, authors);

      if (in.targets)
        store_some(&moved[first], ((label >= 0) & (abs(terms.loss) < INF)) ? terms.t : splat(NOT_A_NUMBER), count);
      if (spec.reduction == NONE) store_some(loss + first, row_loss, count);
      // Sixteen huge losses must not overflow before the mean divides them.
      sum.loss += 16.0 * sum_lanes(row_loss * 0.0625f), sum.weight += sum_lanes(weight);
      if constexpr (METRICS) {
        Scores scores{scan, 1.0f};
        bins[share].add(scores, (label >= 0) & scores.has_softmax);
      }
    }
  });

  LossSums total;
  for (const LossSums& sum : sums) {
    if (sum.out_of_range) return false;
    total.loss += sum.loss, total.weight += sum.weight;
  }
  double factor = spec.reduction != MEAN ? 1 : total.weight == 0 ? 0 : 1 / total.weight;
  saved[PLANES * rows] = float(factor);
  if (spec.reduction != NONE) *loss = float(total.loss * factor);
  // One thread, in order: of rows with the same index, the last is kept.
  for (int64_t row = 0; in.targets && row < rows; row++)
    if (uint64_t at = slot(row); moved[row] == moved[row] && at < uint64_t(in.num_targets)) in.targets[at] = moved[row];
  for (const Bins& part : bins) part.commit();
  return true;
}

template <class T>
void loss_backward(const Matrix<T>& logits, const float* saved, const float* upstream, int64_t upstream_stride,
                   bool idk, T* gradient, int threads) {
  const int64_t rows = logits.rows, columns = logits.columns;
  prefer_huge_pages(gradient, rows * columns * sizeof(T));

  for_each_share(rows, count_shares(rows, columns, threads), threads, [&](int, int64_t begin, int64_t end) {
    RowReader<T> reader(logits);
    const PackedRows packed(logits);
    for (int64_t first = begin; first < end; first += LANES) {
      const int count = int(std::min<int64_t>(LANES, end - first));
      auto get = [&](Plane plane) { return load_some(saved + plane * rows + first, count); };
      Floats factor = splat(*upstream);
      for (int lane = 0; upstream_stride && lane < count; lane++) factor[lane] = upstream[(first + lane) * upstream_stride];
      factor *= saved[PLANES * rows];
      auto scaled = [&](Plane plane) { return plain_nans(factor * get(plane)); };
      const Floats peak = get(PEAK), scale = scaled(SCALE);
      const Ints label = Ints(get(LABEL)), rival = Ints(get(RIVAL));
      T at_label[LANES], at_idk[LANES], at_rival[LANES];
      store(at_label, scaled(LABEL_GRADIENT));
      store(at_idk, scaled(IDK_GRADIENT));
      store(at_rival, scaled(RIVAL_GRADIENT));

      // An ignored row may hold anything, and 0 times NaN is not 0.
      const bool together = packed.takes(count) && !any(scale == 0.0f);
      if (together)
        packed.sweep(reader.row(first), gradient + first * columns, peak, scale,
                     [](Floats z, Floats peaks, Floats scales) { return scales * exp(z - peaks); });
      for (int lane = 0; lane < count; lane++) {
        T* out = gradient + (first + lane) * columns;
        const float row_peak = peak[lane], row_scale = scale[lane];
        if (row_scale == 0) std::fill_n(out, columns, T{});
        else if (!together)
          sweep_row(reader, reader.row(first + lane), columns, out, gradient + end * columns,
                    [&](Floats z) { return row_scale * exp(z - row_peak); });
        if (uint32_t(rival[lane]) < columns) out[rival[lane]] = at_rival[lane];
        if (uint32_t(label[lane]) < columns) out[label[lane]] = at_label[lane];
        if (idk) out[columns - 1] = at_idk[lane];
      }
    }
  });
}
