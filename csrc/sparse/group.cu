// In the voxels' order, a tile of outputs uses nearly every tap. Putting together the outputs that use
// the same planes of the window lets the convolution's tiles skip taps. No sum depends on this order.
#include "common/scan.h"
#include "sparse/sizes.h"

namespace scatr {
namespace {

constexpr int kKinds = 1 << 9, kThreads = kKinds;
constexpr int kPerThread = 8, kSpan = kThreads * kPerThread;  // outputs that are sorted together

// A bit for each of the z, y and x planes of a 3 x 3 x 3 window that holds a neighbour.
__device__ __forceinline__ int kind_of(const int32_t* neighbours, int taps, int64_t outputs) {
  int kind = 0;
#pragma unroll
  for (int tap = 0; tap < kMaxTaps; ++tap)
    if (tap < taps && __ldg(neighbours + tap * outputs) >= 0) kind |= 256 >> tap / 9 | 32 >> tap / 3 % 3 | 4 >> tap % 3;
  return kind;
}

// A counting sort of each span.
__global__ __launch_bounds__(kThreads) void order_kernel(const int32_t* neighbours, int taps, int64_t outputs,
                                                         int32_t* order) {
  __shared__ int starts[kKinds];
  const int64_t first = int64_t{blockIdx.x} * kSpan;
  starts[threadIdx.x] = 0;
  __syncthreads();
  int kinds[kPerThread], ranks[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int64_t output = first + i * kThreads + threadIdx.x;
    kinds[i] = output < outputs ? kind_of(neighbours + output, taps, outputs) : -1;
    if (kinds[i] >= 0) ranks[i] = atomicAdd(starts + kinds[i], 1);
  }
  __syncthreads();
  starts[threadIdx.x] = block_exclusive_sum(starts[threadIdx.x]).before;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    if (kinds[i] >= 0) order[first + starts[kinds[i]] + ranks[i]] = first + i * kThreads + threadIdx.x;
}

__global__ void permute_kernel(const int32_t* neighbours, const int32_t* order, int64_t outputs, int32_t* grouped) {
  const int64_t column = global_thread_index(), row = blockIdx.y * outputs;
  if (column < outputs) grouped[row + column] = neighbours[row + order[column]];
}

// [K, W] -> [K + 1, W]: the map with its columns reordered, then the output that each column is of.
void sparse_group(Array neighbours, Array grouped) {
  const int64_t taps = neighbours.size(0), outputs = neighbours.size(1);
  const int32_t* from = neighbours.data<int32_t>({taps, outputs});
  int32_t *to = grouped.data<int32_t>({taps + 1, outputs}), *order = to + taps * outputs;
  launch(order_kernel, ceil_div(outputs, kSpan), kThreads, 0, from, int(taps), outputs, order);
  launch(permute_kernel, dim3(ceil_div(outputs, kThreads), taps), kThreads, 0, from, order, outputs, to);
}
SCATR_EXPORT(sparse_group);

}  // namespace
}  // namespace scatr
