// A contiguous array that Python owns, and the checks on it.
#pragma once

#include <initializer_list>

#include "common/scalar.h"

namespace scatr {

// Raises ScatrError in Python. Takes a printf format. Never call it inside a parallel loop.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

#define SCATR_CHECK(condition, ...) ((condition) ? void() : ::scatr::fail(__VA_ARGS__))

// In the order of DTYPES in scatr/ops/_native.py.
enum class DType { Bool, UInt8, Int16, Int32, Int64, Float16, BFloat16, Float32, Float64 };

// Python has few unsigned types, so 16- to 64-bit words are stored as signed ones.
template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) return DType::Bool;
  else if constexpr (std::is_same_v<T, Half>) return DType::Float16;
  else if constexpr (std::is_same_v<T, BFloat16>) return DType::BFloat16;
  else if constexpr (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::Float32 : DType::Float64;
  else {
    static_assert(std::is_integral_v<T>, "Python has no array of this type");
    return sizeof(T) == 1 ? DType::UInt8 : sizeof(T) == 2 ? DType::Int16 : sizeof(T) == 4 ? DType::Int32 : DType::Int64;
  }
}

constexpr int64_t kAny = -1;  // in an expected shape

struct Array {
  static constexpr int kMaxDims = 8;
  void* pointer = nullptr;
  DType dtype = DType::Bool;
  int ndim = -1;     // -1 for None
  int position = 0;  // among the call's arguments, for messages
  int64_t shape[kMaxDims] = {};

  explicit operator bool() const { return ndim >= 0; }
  int64_t size(int dim) const;  // a negative `dim` counts from the end
  int64_t numel() const;

  // The elements, once their type (and shape) is checked; null for None.
  template <class T>
  T* data() const {
    if (*this && dtype != dtype_of<std::remove_const_t<T>>()) refuse_dtype();
    return static_cast<T*>(pointer);
  }
  template <class T>
  T* data(std::initializer_list<int64_t> expected_shape) const {
    if (*this) check_shape(expected_shape);
    return data<T>();
  }

  void check_shape(std::initializer_list<int64_t> expected) const;
  [[noreturn]] void refuse_dtype() const;
};

// Calls `body(T{})` for the T among `Types` that `array` holds.
template <class... Types, class Body>
void dispatch(const Array& array, Body&& body) {
  if (!((array.dtype == dtype_of<Types>() && (body(Types{}), true)) || ...)) array.refuse_dtype();
}

}  // namespace scatr
