// SCATR_EXPORT(function) makes a function callable from Python without including pybind11,
// so that an op's files compile quickly and bindings.cpp compiles once.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "common/array.h"

namespace scatr {

// Where the running call does its work.
struct Context {
  int device;
  void* stream;
  int threads;
};
const Context& context();

// One argument, as bindings.cpp read it from Python.
struct Argument {
  enum Kind { kArray, kNumber, kNumbers } kind = kArray;
  Array array;
  double number = 0;
  int64_t integer = 0;
  std::vector<double> numbers;

  template <class T>
  T as() const {
    constexpr Kind wanted = std::is_same_v<T, Array> ? kArray : std::is_arithmetic_v<T> ? kNumber : kNumbers;
    SCATR_CHECK(kind == wanted, "argument %d is of the wrong kind", array.position);
    if constexpr (wanted == kArray) return array;
    else if constexpr (wanted == kNumbers) return T(numbers.begin(), numbers.end());
    else if constexpr (std::is_floating_point_v<T>) return T(number);
    else return T(integer);
  }
};

using Entry = int64_t (*)(const std::vector<Argument>&);

struct Export {
  Export(const char* backend, const char* name, Entry entry);
};

template <class Result, class... Parameters, size_t... I>
int64_t apply_arguments(Result (*function)(Parameters...), const std::vector<Argument>& arguments,
                        std::index_sequence<I...>) {
  if constexpr (std::is_void_v<Result>) return function(arguments[I].as<std::decay_t<Parameters>>()...), 0;
  else return function(arguments[I].as<std::decay_t<Parameters>>()...);
}

template <class Result, class... Parameters>
int64_t apply_arguments(Result (*function)(Parameters...), const std::vector<Argument>& arguments) {
  SCATR_CHECK(arguments.size() == sizeof...(Parameters), "takes %zu arguments, not %zu", sizeof...(Parameters),
              arguments.size());
  return apply_arguments(function, arguments, std::index_sequence_for<Parameters...>{});
}

}  // namespace scatr

// cpu.h and cuda.h each define the backend's name, and what must be alive during a call.
#define SCATR_EXPORT(function)                                                                     \
  static const ::scatr::Export export_##function(SCATR_BACKEND, #function,                         \
                                                 [](const std::vector<::scatr::Argument>& given) { \
                                                   SCATR_CALL_SCOPE;                               \
                                                   return ::scatr::apply_arguments(function, given); \
                                                 })
