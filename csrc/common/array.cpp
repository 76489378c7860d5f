#include "common/array.h"

#include <cstdarg>
#include <cstdio>
#include <stdexcept>
#include <string>

namespace scatr {
namespace {

std::string shape_text(const int64_t* sizes, size_t ndim) {
  std::string text;
  for (size_t i = 0; i < ndim; ++i) text += (i ? ", " : "") + (sizes[i] == kAny ? "any" : std::to_string(sizes[i]));
  return "[" + text + "]";
}

}  // namespace

void fail(const char* format, ...) {
  char message[512];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw std::invalid_argument(message);
}

int64_t Array::size(int dim) const {
  SCATR_CHECK(-ndim <= dim && dim < ndim, "argument %d has too few dimensions", position);
  return shape[dim < 0 ? dim + ndim : dim];
}

int64_t Array::numel() const {
  int64_t count = *this ? 1 : 0;
  for (int i = 0; i < ndim; ++i) count *= shape[i];
  return count;
}

void Array::check_shape(std::initializer_list<int64_t> expected) const {
  SCATR_CHECK(*this, "argument %d must not be None", position);
  bool same = size_t(ndim) == expected.size();
  for (int i = 0; same && i < ndim; ++i) same = expected.begin()[i] == kAny || expected.begin()[i] == shape[i];
  SCATR_CHECK(same, "argument %d has shape %s, but needs %s", position, shape_text(shape, ndim).c_str(),
              shape_text(expected.begin(), expected.size()).c_str());
}

void Array::refuse_dtype() const {
  const char* names[] = {"bool", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"};
  fail("argument %d cannot be %s", position, *this ? names[int(dtype)] : "None");
}

}  // namespace scatr
