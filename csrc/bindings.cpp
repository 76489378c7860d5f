// The Python module: `backends[backend][name](device, stream, threads, arguments)` for each SCATR_EXPORT.
// scatr/ops/_native.py is its only caller.
#include <omp.h>
#include <pybind11/pybind11.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "common/export.h"

namespace py = pybind11;

namespace scatr {
namespace {

struct Function {
  const char* backend;
  const char* name;
  Entry entry;
};

std::vector<Function>& functions() {
  static std::vector<Function> all;
  return all;
}

thread_local Context current_context;

// An array arrives as (pointer, dtype, shape, device, is contiguous).
void read_array(const py::tuple& fields, int device, Array& array) {
  const py::tuple shape = fields[2];
  SCATR_CHECK(shape.size() <= Array::kMaxDims, "argument %d has too many dimensions", array.position);
  SCATR_CHECK(fields[3].cast<int>() == device, "argument %d is on another device than the first", array.position);
  SCATR_CHECK(fields[4].cast<bool>(), "argument %d is not contiguous", array.position);
  array.pointer = reinterpret_cast<void*>(fields[0].cast<uintptr_t>());
  array.dtype = DType(fields[1].cast<int>());
  array.ndim = int(shape.size());
  for (int i = 0; i < array.ndim; ++i) array.shape[i] = shape[i].cast<int64_t>();
}

void read_argument(py::handle value, int device, Argument& argument) {
  if (value.is_none()) return;
  if (py::isinstance<py::tuple>(value)) {
    read_array(py::reinterpret_borrow<py::tuple>(value), device, argument.array);
  } else if (py::isinstance<py::list>(value)) {
    argument.kind = Argument::kNumbers;
    for (py::handle item : value) argument.numbers.push_back(item.cast<double>());
  } else {
    SCATR_CHECK(PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr()) || !py::hasattr(value, "__len__"),
                "argument %d is not the same kind of array as the first", argument.array.position);
    argument.kind = Argument::kNumber;
    argument.number = value.cast<double>();
    if (PyIndex_Check(value.ptr())) argument.integer = value.cast<int64_t>();
  }
}

int64_t call(const Function& function, int device, uintptr_t stream, int threads, const py::list& values) {
  try {
    std::vector<Argument> arguments(values.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      arguments[i].array.position = int(i) + 1;
      read_argument(values[i], device, arguments[i]);
    }
    current_context = {device, reinterpret_cast<void*>(stream), threads ? threads : omp_get_max_threads()};
    py::gil_scoped_release unlocked;
    return function.entry(arguments);
  } catch (const std::invalid_argument& error) {
    const py::object type = py::module_::import("scatr.errors").attr("ScatrError");
    PyErr_Format(type.ptr(), "%s: %s", function.name, error.what());
    throw py::error_already_set();
  }
}

// The levels of vector instructions that this processor runs, slowest first. They match LEVELS in build.py.
py::list cpu_levels() {
  py::list levels;
  levels.append("baseline");
#ifdef __x86_64__
#define HAS(feature) __builtin_cpu_supports(feature)
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);  // HAS knows it from g++ 11 on
  if (!(HAS("avx2") && HAS("fma") && f16c && HAS("bmi") && HAS("bmi2"))) return levels;
  levels.append("avx2");
  if (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")) levels.append("avx512");
#endif
  return levels;
}

}  // namespace

const Context& context() { return current_context; }

Export::Export(const char* backend, const char* name, Entry entry) { functions().push_back({backend, name, entry}); }

}  // namespace scatr

PYBIND11_MODULE(_C, module) {
  py::dict backends;
  for (const scatr::Function& function : scatr::functions()) {
    backends.attr("setdefault")(function.backend, py::dict())[function.name] =
        py::cpp_function([function](int device, uintptr_t stream, int threads, const py::list& values) {
          return scatr::call(function, device, stream, threads, values);
        });
  }
  module.attr("backends") = backends;
  module.attr("cpu_levels") = scatr::cpu_levels();
}
