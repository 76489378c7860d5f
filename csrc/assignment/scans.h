// The two vector loops of the CPU solver.
#pragma once

#include "assignment/assignment.h"
#include "common/simd.h"

namespace scatr::assignment {
namespace {

// The first pass over the costs is bound by memory, and the processor's own prefetcher stops at each page.
constexpr int kPrefetchBytes = 2048;

template <typename T>
struct Least {
  T value;
  int index;  // the lowest that has the value, or kNone if no value is below infinity
};

// A running minimum per lane, which ignores NaN. Indices are floats too, so that one comparison selects both.
template <typename T>
struct LaneMinima {
  Vec<T> value = broadcast(T(kFar)), index = broadcast(T(kNone));

  void offer(Vec<T> values, Vec<T> indices) {
    index = values < value ? indices : index;
    value = values < value ? values : value;
  }

  Least<T> least(const LaneMinima& other = {}) const {
    const T least = reduce_min(other.value < value ? other.value : value);
    const Vec<T> ours = value == least ? index : T(kFar), theirs = other.value == least ? other.index : T(kFar);
    return {least, int(reduce_min(theirs < ours ? theirs : ours))};
  }
};

template <typename T>
Vec<T> indices_from(int first) {
  static constexpr T kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kIndices) + T(first);
}

// The least finite cost[i] among the `count` columns where barred[i] is 0 rather than infinity.
template <typename T>
Least<T> cheapest(const T* cost, const T* barred, int count) {
  constexpr int kWidth = kLanes<T>;
  if (count < kWidth) {
    Least<T> least{T(kFar), kNone};
    for (int i = 0; i < count; ++i)
      if (is_allowed(cost[i]) && cost[i] + barred[i] < least.value) least = {cost[i], i};
    return least;
  }
  const auto allowed = [&](int i) {
    const Vec<T> values = load(cost + i);
    return values * 0 + load(barred + i) + values;  // the product turns minus infinity into NaN
  };
  // Two running minima hide the latency of compare-and-select. The last vector overlaps the one before it.
  LaneMinima<T> even, odd;
  int i = 0;
  for (Vec<T> indices = indices_from<T>(0); i + 2 * kWidth <= count; i += 2 * kWidth, indices += T(2 * kWidth)) {
    for (int line = 0; line < 2 * kVectorBytes; line += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(cost + i) + kPrefetchBytes + line);
    even.offer(allowed(i), indices);
    odd.offer(allowed(i + kWidth), indices + T(kWidth));
  }
  if (i + kWidth < count) even.offer(allowed(i), indices_from<T>(i));
  odd.offer(allowed(count - kWidth), indices_from<T>(count - kWidth));
  return even.least(odd);
}

// One step of Dijkstra's search, from the row that holds column `from`. The arrays are padded to whole vectors.
struct Step {
  const double* length;  // [count]: the row's edges
  const double* price;   // [count]
  double* distance;      // [count]
  double* previous;      // [count]: the column before each on its shortest chain
  double offset;
  int from, count;
};

// Shortens the distances that the step's row improves, and returns the nearest column. NaN distances stay.
inline Least<double> relax(const Step step) {
  LaneMinima<double> nearest;
  Vec<double> indices = indices_from<double>(0);
  for (int i = 0; i < step.count; i += kLanes<double>, indices += double(kLanes<double>)) {
    const Vec<double> known = load(step.distance + i), previous = load(step.previous + i);
    const Vec<double> offered = load(step.length + i) + step.offset + load(step.price + i);
    const Vec<double> distance = offered < known ? offered : known;
    store(step.previous + i, offered < known ? broadcast(double(step.from)) : previous);
    store(step.distance + i, distance);
    nearest.offer(distance, indices);
  }
  return nearest.least();
}

}  // namespace
}  // namespace scatr::assignment
