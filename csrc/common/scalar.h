// Scalar types and maths shared by the CPU, CUDA and the emulator.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define SCATR_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SCATR_HOST_DEVICE inline
#endif

namespace scatr {

// Storage only: arithmetic is done in float.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class To, class From>
SCATR_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class A, class B>
SCATR_HOST_DEVICE constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

SCATR_HOST_DEVICE float to_float(float x) { return x; }
SCATR_HOST_DEVICE float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
SCATR_HOST_DEVICE float to_float(Half x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t sign = uint32_t(x.bits & 0x8000) << 16, rest = x.bits & 0x7fff;
  if (rest >= 0x7c00) return bit_cast<float>(sign | 0x7f800000 | rest << 13);  // infinity or NaN
  if (rest < 0x0400) return bit_cast<float>(sign | bit_cast<uint32_t>(rest * 0x1p-24f));  // subnormal
  return bit_cast<float>(sign | ((rest << 13) + ((127 - 15) << 23)));
#endif
}

// Rounds to nearest, ties to even.
template <class T>
SCATR_HOST_DEVICE T from_float(float x) {
  return x;
}

template <>
SCATR_HOST_DEVICE BFloat16 from_float<BFloat16>(float x) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  return {uint16_t(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
SCATR_HOST_DEVICE Half from_float<Half>(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000, rest = bit_cast<uint32_t>(x) & 0x7fffffff;
  const float size = bit_cast<float>(rest);
  if (!(size < 65536.f)) return {uint16_t(sign | (x != x ? 0x7e00 : 0x7c00))};
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so this addition does their rounding.
  if (size < 0x1p-14f) return {uint16_t(sign | (bit_cast<uint32_t>(size + 0.5f) & 0x7ff))};
  return {uint16_t(sign | (rest - ((127 - 15) << 23) + 0xfff + (rest >> 13 & 1)) >> 13)};
#endif
}

}  // namespace scatr
