// Divides rows among threads. OpenMP puts the work on the threads that torch already keeps spinning.
#pragma once
#include <algorithm>
#include <atomic>
#include <new>

#include "simd.h"

// An x86 core takes over 100 cycles for each subnormal result, and confident rows are full of them.
class FlushSubnormals {
#ifdef X86
  unsigned before = _mm_getcsr();

 public:
  FlushSubnormals() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(before); }
#endif
};

// The OpenMP threads do not exist in a forked child, which would wait for them for ever.
inline bool forked = false;

inline int count_slices(int64_t rows, int64_t columns, int64_t threads) {
  constexpr int64_t WORTH_A_THREAD = 16384;
  constexpr int64_t COST_OF_A_ROW = 24;
  int64_t slices = std::min({threads, rows, rows * (columns + COST_OF_A_ROW) / WORTH_A_THREAD});
  return forked ? 1 : int(std::max<int64_t>(slices, 1));
}

// Call work(slice, first row, end row) for each slice. The split is fixed, so sums repeat bit for bit.
template <class Work>
void for_each_slice(int64_t rows, int slices, [[maybe_unused]] int threads, Work work) {
  std::atomic<bool> out_of_memory = false;
  auto run = [&](int slice) {
    [[maybe_unused]] FlushSubnormals flush;
    try {
      work(slice, rows * slice / slices, rows * (slice + 1) / slices);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  };
  if (slices == 1) {
    run(0);
  } else {
    // A team of another size than torch's would make OpenMP end threads and start them again.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (int slice = 0; slice < slices; slice++) run(slice);
  }
  if (out_of_memory) throw std::bad_alloc();
}
