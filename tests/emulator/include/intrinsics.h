// Vector types, atomics and the device functions that kernels use.
#pragma once

#include <math.h>

#include <type_traits>

#include "common/scalar.h"
#include "emulator.h"

#define EMULATOR_VECTORS(T, name)                                 \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };              \
  struct name##3 { T x, y, z; };                                  \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };        \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }      \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(unsigned, uint)

namespace emulator {

template <class T>
using Same = std::common_type_t<T>;  // takes no part in deducing T

// Other threads may run first, so that the order of atomics varies with the seed.
template <class T, class Update>
T atomic(T* address, Update update) {
  yield();
  const T old = *address;
  *address = update(old);
  return old;
}

}  // namespace emulator

#define EMULATOR_ATOMIC(name, updated)                             \
  template <class T>                                               \
  T name(T* address, emulator::Same<T> value) {                    \
    return emulator::atomic(address, [=](T old) { return updated; }); \
  }
EMULATOR_ATOMIC(atomicAdd, old + value)
EMULATOR_ATOMIC(atomicSub, old - value)
EMULATOR_ATOMIC(atomicMin, old < value ? old : value)
EMULATOR_ATOMIC(atomicMax, old > value ? old : value)
EMULATOR_ATOMIC(atomicOr, old | value)
EMULATOR_ATOMIC(atomicAnd, old & value)
EMULATOR_ATOMIC(atomicExch, value)
template <class T>
T atomicCAS(T* address, emulator::Same<T> expected, emulator::Same<T> value) {
  return emulator::atomic(address, [=](T old) { return old == expected ? value : old; });
}
inline void __threadfence() {}

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return b < a || a != a ? b : a;
}
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return b > a || a != a ? b : a;
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

inline int __float_as_int(float x) { return scatr::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return scatr::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return scatr::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return scatr::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return scatr::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return scatr::bit_cast<double>(x); }

#define __expf expf  // glibc declares this name but does not export it
