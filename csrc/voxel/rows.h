// How the CUDA kernels cover a matrix: a team of neighbouring threads per row, each moving 16 bytes where it can.
#pragma once

#include "common/cuda.h"
#include "common/pack.h"

namespace scatr {
namespace {

constexpr int kRowThreads = 256;

struct Teams {
  int packs;  // in a row
  int lanes;  // threads in a team
  int count;  // teams in a block; a few threads may be left over

  explicit Teams(int64_t packs_)
      : packs(int(packs_)), lanes(packs < kRowThreads ? packs : kRowThreads), count(packs ? kRowThreads / lanes : 1) {
    SCATR_CHECK(packs_ < 1 << 27, "a row has too many channels");
  }

  unsigned blocks(int64_t rows) const {
    SCATR_CHECK(rows / count < INT32_MAX, "too many rows");
    return packs ? unsigned(ceil_div(rows, count)) : 0;
  }

  __device__ int team() const { return threadIdx.x / lanes; }
  __device__ int lane() const { return threadIdx.x % lanes; }

  // Calls `body(row, pack)` for this thread's share of block `block`.
  template <class Body>
  __device__ __forceinline__ void for_each(unsigned block, int64_t rows, Body body) const {
    const int64_t row = int64_t(block) * count + team();
    if (team() >= count || row >= rows) return;
#pragma unroll 1
    for (int pack = lane(); pack < packs; pack += lanes) body(row, pack);
  }
};

// Calls `body(width)` with a constant: 16 bytes' worth of T if the row length and the pointers allow, else 1.
template <class T, class Body>
void with_pack_width(int64_t row_length, const T* input, const T* output, const Body& body) {
  constexpr int wide = 16 / sizeof(T);
  if (row_length % wide == 0 && (uintptr_t(input) | uintptr_t(output)) % 16 == 0)
    body(std::integral_constant<int, wide>{});
  else
    body(std::integral_constant<int, 1>{});
}

}  // namespace
}  // namespace scatr
