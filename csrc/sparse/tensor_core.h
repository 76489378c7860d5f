// Asynchronous copies and tensor-core products (sm_80 and later). The emulator has its own instructions.
//
// A product's depth is 32 bytes whatever the type: 16 halves or 8 floats. Counted in 32-bit words the
// operands of the two instructions then lie alike, so one kernel serves float, Half and BFloat16.
#pragma once

#include "common/cuda.h"

namespace scatr {

struct __align__(16) Chunk {
  uint32_t words[4];
};

// A warp's operand of 16 lines (rows of the left matrix, columns of the right) by 32 bytes of depth.
// Word i of lane l is word `l % 4 + 4 * (i / 2)` of line `l / 4 + 8 * (i % 2)`.
struct Operand {
  uint32_t words[4];
};

// A warp's 16 x 8 sums. Value i of lane l is at row `l / 4 + 8 * (i / 2)`, column `2 * (l % 4) + i % 2`.
struct Sums {
  float values[4];
};

#ifdef __CUDACC__

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts to copy 16 bytes from global to shared memory, or zeros unless `wanted`.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(wanted ? 16 : 0));
}
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the last `Pending`.
template <int Pending>
__device__ __forceinline__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

#define SCATR_LDMATRIX(mode)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])                        \
               : "r"(shared_address(row))                                              \
               : "memory")

// Word i comes from the 8 x 8 matrix of halves whose 16-byte rows lanes 8i to 8i + 7 point at.
template <bool Transpose>
__device__ __forceinline__ Operand load_matrices(const void* row) {
  Operand operand;
  uint32_t* w = operand.words;
  if constexpr (Transpose) SCATR_LDMATRIX(".trans");
  else SCATR_LDMATRIX("");
  return operand;
}

#define SCATR_MMA(shape, type)                                                                    \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                             \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                     \
      : "+f"(sums.values[0]), "+f"(sums.values[1]), "+f"(sums.values[2]), "+f"(sums.values[3])    \
      : "r"(left.words[0]), "r"(left.words[1]), "r"(left.words[2]), "r"(left.words[3]),           \
        "r"(right.words[half]), "r"(right.words[half + 2]))

// sums += left x one `half` of right's 16 lines. Floats are cut to TF32.
template <class T>
__device__ __forceinline__ void mma(Sums& sums, const Operand& left, const Operand& right, int half) {
  if constexpr (std::is_same_v<T, float>) SCATR_MMA("m16n8k8", "tf32");
  else if constexpr (std::is_same_v<T, Half>) SCATR_MMA("m16n8k16", "f16");
  else SCATR_MMA("m16n8k16", "bf16");
}

#else
#include "emulated_tensor_core.h"
#endif

// Each float as a TF32 number and a remainder.
struct SplitOperand {
  Operand high, low;

  __device__ __forceinline__ explicit SplitOperand(const Operand& operand) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high.words[i] = (operand.words[i] + 0x1000) & 0xffffe000;
      low.words[i] = __float_as_uint(__uint_as_float(operand.words[i]) - __uint_as_float(high.words[i]));
    }
  }
};

// A 16 x 16 product. Floats take three TF32 products, which together have nearly float's precision.
template <class T>
__device__ __forceinline__ void add_product(Sums (&sums)[2], const Operand& left, const Operand& right) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (std::is_same_v<T, float>) {
      const SplitOperand a(left), b(right);
      Sums product = {};  // Tensor cores round sums towards zero, which would bias a long one.
      mma<T>(product, a.low, b.high, half);
      mma<T>(product, a.high, b.low, half);
      mma<T>(product, a.high, b.high, half);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[half].values[i] += product.values[i];
    } else {
      mma<T>(sums[half], left, right, half);
    }
  }
}

// A warp's [16 M, 16 N] sums.
template <class T, int M, int N>
struct WarpTile {
  Sums sums[M][N][2] = {};

  // `left(m)` and `right(n)` load the operands of 16 rows and of 16 columns.
  template <class Left, class Right>
  __device__ __forceinline__ void add(Left left, Right right) {
    Operand rows[M];
#pragma unroll
    for (int m = 0; m < M; ++m) rows[m] = left(m);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const Operand columns = right(n);
#pragma unroll
      for (int m = 0; m < M; ++m) add_product<T>(sums[m][n], rows[m], columns);
    }
  }

  // Calls `visit(row, column, sum, sum of the next column)` on what this lane holds.
  template <class Visit>
  __device__ __forceinline__ void for_each_pair(Visit visit) const {
#pragma unroll
    for (int n = 0; n < 2 * N; ++n)
#pragma unroll
      for (int m = 0; m < 2 * M; ++m) {
        const float* pair = sums[m / 2][n / 2][n % 2].values + m % 2 * 2;
        visit(8 * m + lane_index() / 4, 8 * n + lane_index() % 4 * 2, pair[0], pair[1]);
      }
  }
};

// Runs `load(buffer)`, then `compute(buffer)`, `steps` times, with the copies `Buffers - 1` steps ahead.
template <int Buffers, class Load, class Compute>
__device__ __forceinline__ void pipeline(int steps, Load load, Compute compute) {
#pragma unroll
  for (int step = 0; step < Buffers - 1; ++step) {
    if (step < steps) load(step);
    commit_copies();
  }
  for (int step = 0; step < steps; ++step) {
    wait_copies<Buffers - 2>();
    __syncthreads();  // This step's buffer is full, and no warp still reads the previous step's.
    if (step + Buffers - 1 < steps) load((step + Buffers - 1) % Buffers);
    commit_copies();
    compute(step % Buffers);
  }
}

}  // namespace scatr
