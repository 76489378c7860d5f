// Prefix sums over a block and over the whole device. Integers only, so every order of addition agrees.
#pragma once

#include "common/cuda.h"

namespace scatr {

constexpr int kScanThreads = 256, kScanItemsPerThread = 4;
constexpr int kScanWorkspace = 1024;  // elements of T; also the most blocks

template <class T>
struct Prefix {
  T before, total;
};

// The whole one-dimensional block calls this, any number of times. Its size is a multiple of the warp's.
template <class T>
__device__ Prefix<T> block_exclusive_sum(T value) {
  __shared__ T warp_totals[kWarpSize];
  const T inclusive = warp_inclusive_sum(value);
  if (lane_index() == kWarpSize - 1) warp_totals[warp_index()] = inclusive;
  __syncthreads();
  Prefix<T> sums{T(inclusive - value), 0};
  for (int warp = 0; warp < int(blockDim.x) / kWarpSize; ++warp) {
    if (warp < warp_index()) sums.before += warp_totals[warp];
    sums.total += warp_totals[warp];
  }
  __syncthreads();  // before the next call overwrites the totals
  return sums;
}

template <class T, class Load>
__global__ void __launch_bounds__(kScanThreads) sum_spans(int64_t count, int64_t span, Load load, T* span_sums) {
  const int64_t begin = blockIdx.x * span, end = begin + span < count ? begin + span : count;
  T sum = 0;
#pragma unroll 4
  for (int64_t i = begin + threadIdx.x; i < end; i += kScanThreads) sum += load(i);
  sum = block_exclusive_sum(sum).total;
  if (threadIdx.x == 0) span_sums[blockIdx.x] = sum;
}

template <class T, class Load, class Store>
__global__ void __launch_bounds__(kScanThreads)
    scan_spans(int64_t count, int64_t span, Load load, Store store, const T* span_sums, T* total) {
  T carry = 0;
  for (unsigned block = threadIdx.x; block < blockIdx.x; block += kScanThreads) carry += span_sums[block];
  if (blockIdx.x > 0) carry = block_exclusive_sum(carry).total;
  const int64_t begin = blockIdx.x * span, end = begin + span < count ? begin + span : count;
  for (int64_t tile = begin; tile < end; tile += kScanThreads * kScanItemsPerThread) {
    const int64_t first = tile + threadIdx.x * kScanItemsPerThread;
    T values[kScanItemsPerThread], sum = 0;
#pragma unroll
    for (int k = 0; k < kScanItemsPerThread; ++k) sum += values[k] = first + k < end ? T(load(first + k)) : T(0);
    const Prefix<T> sums = block_exclusive_sum(sum);
    T before = carry + sums.before;
#pragma unroll
    for (int k = 0; k < kScanItemsPerThread; ++k) {
      if (first + k < end) store(first + k, before, values[k]);
      before += values[k];
    }
    carry += sums.total;
  }
  if (total && blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) *total = carry;
}

// Calls `store(i, load(0) + ... + load(i - 1), load(i))` for each i below `count`, and writes the whole sum to
// `total` unless that is null. Both are structs with a const __device__ operator(). `load(i)` runs twice, both
// times before `store(i)`, so a scan in place is fine. `workspace` is [kScanWorkspace] and needs no clearing.
// Two launches, and no block waits for another.
template <class T, class Load, class Store>
void exclusive_scan(int64_t count, Load load, Store store, T* workspace, T* total) {
  constexpr int64_t tile = kScanThreads * kScanItemsPerThread;
  const int64_t span = count ? ceil_div(count, tile * kScanWorkspace) * tile : tile;
  const unsigned blocks = count ? unsigned(ceil_div(count, span)) : 1;
  launch(sum_spans<T, Load>, blocks - 1, kScanThreads, 0, count, span, load, workspace);
  launch(scan_spans<T, Load, Store>, blocks, kScanThreads, 0, count, span, load, store, workspace, total);
}

}  // namespace scatr
