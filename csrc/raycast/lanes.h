// The ray caster and the shader work on a vector of rays at a time.
#pragma once

#include <cmath>

#include "common/cpu.h"

namespace scatr {
inline namespace SCATR_LEVEL {

using Floats = Vec<float>;
using Ints = Vec<int32_t>;
constexpr int kWidth = kLanes<float>;

inline Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
inline Floats greater(Floats a, Floats b) { return a > b ? a : b; }
inline Floats root(Floats v) {
  for (int i = 0; i < kWidth; ++i) v[i] = std::sqrt(v[i]);
  return v;
}

}  // namespace SCATR_LEVEL
}  // namespace scatr
