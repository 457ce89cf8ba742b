// The numbers of socrates_kernels/interface.py.
#pragma once
#include <cstdint>

enum Rule { SOCRATES_PAPER, SOCRATES_AUTHORS, SAT, GAMBLERS, FOCAL };
enum Reduction { MEAN, SUM, NONE };
enum Dtype { FLOAT32, FLOAT16, BFLOAT16 };

constexpr double KEY_LOW = -12, KEY_HIGH = 40;
constexpr int64_t LAST_ROW = int64_t(1) << 62;

struct LossSpec {
  int64_t rule, idk, reduction, ignore_index;
  double gamma, momentum, reward;
};

struct Tally {
  int64_t* words;
  int64_t bins, resolution, full;
  double slack;

  int64_t* faults() const { return words; }
  double* totals() const { return reinterpret_cast<double*>(words + 2); }
  int64_t* counts() const { return words + 5 + 2 * bins; }
  int64_t* ranking() const { return counts() + 4 * bins; }
};

// The per-row outputs of a scan; null where not wanted.
struct Fields {
  int64_t* prediction;
  bool* correct;
  float *confidence, *confidence_key, *gap_key, *idk_key, *nll, *brier;
};
