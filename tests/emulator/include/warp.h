// Barriers, shuffles and votes.
#pragma once

#include <cstring>

#include "emulator.h"

inline void __syncthreads() { emulator::barrier(false); }
inline int __syncthreads_count(int vote) { return emulator::barrier(vote); }
inline int __syncthreads_or(int vote) { return emulator::barrier(vote) > 0; }
inline int __syncthreads_and(int vote) { return emulator::barrier(!vote) == 0; }

namespace emulator {

template <class T>
T shuffle(unsigned mask, T value, int source) {
  T result;
  memset(&result, 0xff, sizeof result);  // what reading an absent lane gives
  exchange(mask, &value, sizeof value, source, &result);
  return result;
}

template <class Result, class T, class Step>
Result fold_lanes(unsigned mask, T value, Result result, Step step) {
  T values[warpSize];
  const unsigned present = gather(mask, value, values);
  for (int i = 0; i < warpSize; ++i)
    if (present >> i & 1) result = step(result, values[i], i);
  return result;
}

}  // namespace emulator

inline void __syncwarp(unsigned mask = ~0u) { emulator::shuffle(mask, 0, 0); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int delta, int width = warpSize) {
  const int lane = emulator::lane();
  return emulator::shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int delta, int width = warpSize) {
  const int lane = emulator::lane();
  return emulator::shuffle(mask, value, lane % width + delta < width ? lane + delta : lane);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
  const int lane = emulator::lane();
  return emulator::shuffle(mask, value, (lane ^ bits) / width <= lane / width ? lane ^ bits : lane);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return emulator::fold_lanes(mask, vote, 0u, [](unsigned bits, int v, int i) { return bits | unsigned(v != 0) << i; });
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  return emulator::fold_lanes(mask, value, 0u, [=](unsigned bits, T v, int i) { return bits | unsigned(v == value) << i; });
}

template <class T>
T __reduce_add_sync(unsigned mask, T value) {
  return emulator::fold_lanes(mask, value, T{}, [](T a, T b, int) { return a + b; });
}
template <class T>
T __reduce_min_sync(unsigned mask, T value) {
  return emulator::fold_lanes(mask, value, value, [](T a, T b, int) { return a < b ? a : b; });
}
template <class T>
T __reduce_max_sync(unsigned mask, T value) {
  return emulator::fold_lanes(mask, value, value, [](T a, T b, int) { return a > b ? a : b; });
}
inline unsigned __reduce_or_sync(unsigned mask, unsigned value) {
  return emulator::fold_lanes(mask, value, value, [](unsigned a, unsigned b, int) { return a | b; });
}
