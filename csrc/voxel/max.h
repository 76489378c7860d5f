// The maths of voxel_max. Floats are compared as integers, so that no type is ever converted or rounded.
#pragma once

#include "voxel/voxelize.h"

namespace scatr {
namespace {

template <class T>
struct Ordered {
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int16_t>;
  static constexpr int32_t kMagnitude = sizeof(T) == 4 ? 0x7fffffff : 0x7fff;  // all set is a NaN in every type
  static constexpr int32_t kInfinity = sizeof(T) == 4 ? 0x7f800000 : std::is_same_v<T, Half> ? 0x7c00 : 0x7f80;
  static constexpr int32_t kBelowAll = -kMagnitude;

  // In the order of the values, with NaN on top and the two zeros equal.
  // `bits` are sign-extended; I is int32_t or a vector of them.
  template <class I>
  SCATR_HOST_DEVICE static I rank(I bits) {
    const I size = bits & kMagnitude;
    return size > kInfinity ? size | kMagnitude : bits < 0 ? -size : size;
  }

  template <class I>
  SCATR_HOST_DEVICE static I bits(I rank) {
    return rank < 0 ? -rank | ~kMagnitude : rank;
  }
};

}  // namespace
}  // namespace scatr
