// The one scan of the logits that every loss and metric starts from.
#pragma once
#include <cmath>

#include "matrix.h"
#include "vector_math.h"

// Up to LANES rows, one in each lane. All but idk_logit are over the real classes.
struct Scan {
  Floats top, second;    // the two largest logits
  Floats rest, squares;  // the sums of e and e^2 over all but the top, with e = exp((z - second) * scale)
  Floats label_logit, idk_logit;
  Ints label;  // -1 for none
  Ints rival;  // the first largest class other than the label: set where it ties with the label, or on request
};

struct ScanSpec {
  int64_t classes;
  float scale;  // 1 / temperature
  bool locate_rival;
};

struct TopTwo {
  Floats top = splat(-INF), second = splat(-INF);

  INLINE void add(Floats z) {
    second = max(min(z, top), second);
    top = max(z, top);
  }
  INLINE void merge(TopTwo other) {
    add(other.top);
    second = max(other.second, second);
  }
  template <int DISTANCE = LANES / 2>
  INLINE void merge_lanes() {
    merge({partner<DISTANCE>(top, Lanes{}), partner<DISTANCE>(second, Lanes{})});
    if constexpr (DISTANCE > 1) merge_lanes<DISTANCE / 2>();
  }
};

// Capped at the second logit, the top adds exactly 1. Taking it off again cancels nothing, as the second adds
// 1 too. So the sum of the others needs no column number, and never underflows.
template <bool METRICS>
struct Sums {
  Floats plain = ZERO, squares = ZERO;

  INLINE void add(Floats z, Floats second, float scale) {
    Floats e = exp(min(ZERO, z - second), METRICS ? scale : 1);
    plain += e;
    if constexpr (METRICS) squares += e * e;
  }
};

// METRICS adds the temperature and the squares, which the loss alone does without.
template <class T, bool METRICS>
class Scanner {
  static constexpr int NARROW = 128;        // up to here a lane takes a row; beyond, a vector takes a row
  static constexpr int BLOCK = 2048;        // stays in the first-level cache, and keeps float32 sums short
  RowReader<T> reader;
  int64_t columns;
  ScanSpec spec;

 public:
  Scanner(const Matrix<T>& logits, ScanSpec s) : reader(logits), columns(logits.columns), spec(s) {}

  INLINE Scan scan(int64_t first, int count, Ints label) {
    if (columns <= NARROW) return scan_narrow(first, count, label);
    Scan s{ZERO, ZERO, ZERO, ZERO, ZERO, splat(-INF), label, splat_int(-1)};
    for (int lane = 0; lane < count; lane++) scan_wide(reader.row(first + lane), lane, s);
    return s;
  }

 private:
  INLINE Scan scan_narrow(int64_t first, int count, Ints label) {
    Scan s;
    s.label = label, s.label_logit = ZERO, s.rival = splat_int(-1);
    const int width = int(columns), classes = int(spec.classes);
    Floats z[NARROW];
    reader.load_columns(first, count, z);

    TopTwo two;
    Ints column{};
    for (int j = 0; j < classes; j++, column += 1) {
      two.add(z[j]);
      s.label_logit = s.label == column ? z[j] : s.label_logit;
    }
    s.top = two.top, s.second = two.second;
    s.idk_logit = classes < width ? z[classes] : splat(-INF);

    s.rest = s.squares = splat(-1.0f);
    for (int start = 0; start < classes; start += 16) {
      Sums<METRICS> sums;
      for (int j = start; j < std::min(start + 16, classes); j++) sums.add(z[j], finite(two.second), spec.scale);
      s.rest += sums.plain, s.squares += sums.squares;
    }

    if (!spec.locate_rival && !(METRICS && any(s.label_logit == s.second))) return s;
    Floats rival_logit = ((s.label >= 0) & (s.label_logit == s.top)) ? s.second : s.top;
    for (int j = classes - 1; j >= 0; j--) {
      column -= 1;
      s.rival = ((z[j] == rival_logit) & (s.label != column)) ? column : s.rival;
    }
    return s;
  }

  // Visit a block, with -inf beyond its end.
  template <bool PREFETCH, class Visit>
  INLINE void for_each_pair(const T* block, int length, Visit visit) const {
    int64_t j = 0;
#pragma GCC unroll 2
    for (; j + 2 * LANES <= length; j += 2 * LANES) {
      if constexpr (PREFETCH) prefetch_pair(block, j);
      visit(load_pair(block + j));
    }
    auto partial = [&](int64_t at) {
      return at < length ? (LANE_NUMBERS < int(length - at) ? reader.load_past(block + at) : splat(-INF)) : splat(-INF);
    };
    if (j < length) visit(Pair{partial(j), partial(j + LANES)});
  }

  int find(const T* block, int length, float value, int skip) const {
    for (int j = 0; j < length; j += LANES) {
      Floats z = reader.load_past(block + j);
      if (!any(z == value)) continue;
      for (int lane = 0; lane < std::min(LANES, length - j); lane++)
        if (z[lane] == value && j + lane != skip) return j + lane;
    }
    return 0;
  }

  // An online softmax: each block is read from memory once, and from cache again.
  void scan_wide(const T* row, int lane, Scan& s) const {
    const int label = s.label[lane];
    const float scale = spec.scale;
    TopTwo all;
    double plain = 0, squares = 0;
    float rival_logit = -INF;

    for (int start = 0; start < spec.classes; start += BLOCK) {
      const T* block = row + start;
      const int length = int(std::min<int64_t>(BLOCK, spec.classes - start));
      TopTwo two, other, before = all;
      // Two chains of maxima hide each other's latency.
      for_each_pair<false>(block, length, [&](Pair z) { two.add(z.first), other.add(z.second); });
      two.merge(other);
      two.merge_lanes();
      all.merge(two);

      const Floats second = finite(all.second);
      if (start > 0 && all.second[0] > before.second[0]) {
        double shrink = std::exp((double(before.second[0]) - second[0]) * scale);
        double old_top = std::exp(std::min(double(before.top[0]) - second[0], 0.0) * scale);
        plain = (plain - 1) * shrink + old_top;
        squares = (squares - 1) * shrink * shrink + old_top * old_top;
      }
      Sums<METRICS> sums;
      for_each_pair<true>(block, length, [&](Pair z) {
        sums.add(z.first, second, scale), sums.add(z.second, second, scale);
      });
      plain += sum_lanes(sums.plain);
      if constexpr (METRICS) squares += sum_lanes(sums.squares);

      if (!METRICS && !spec.locate_rival) continue;
      float label_logit = label < 0 ? NOT_A_NUMBER : reader.load_past(row + label)[0];
      bool label_leads = label >= start && label < start + length && label_logit == two.top[0];
      float challenger = label_leads ? two.second[0] : two.top[0];
      if (challenger > rival_logit) {
        rival_logit = challenger;
        if (spec.locate_rival || challenger == label_logit)
          s.rival[lane] = start + find(block, length, challenger, label - start);
      }
    }
    s.top[lane] = all.top[0], s.second[lane] = all.second[0];
    s.rest[lane] = float(plain - 1), s.squares[lane] = float(squares - 1);
    if (label >= 0) s.label_logit[lane] = reader.load_past(row + label)[0];
    if (spec.classes < columns) s.idk_logit[lane] = reader.load_past(row + spec.classes)[0];
  }
};
