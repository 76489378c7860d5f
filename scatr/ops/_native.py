"""Calls into `scatr._C` with torch tensors, numpy arrays or CuPy arrays, none of them copied.

Neither torch nor CuPy is imported here: whoever holds such an array has done so already.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from scatr.errors import ScatrError

Array = Any  # a torch.Tensor, numpy.ndarray or cupy.ndarray
Kernels = dict[str, Callable[[int, int, int, tuple[Any, ...]], int]]

# In the order of DType in csrc/common/array.h.
DTYPES = ("bool", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
HOST = -1  # the device index of main memory
_REBUILD = "run `python setup.py develop` in the source folder, or install it again with pip"

# Tests set this to run arrays in main memory through emulated CUDA kernels.
emulated_kernels: Kernels | None = None

_listener: ContextVar[Callable[..., None] | None] = ContextVar("listener", default=None)
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)


@cache
def extension() -> ModuleType:
    try:
        return import_module("scatr._C")
    except ImportError as error:
        raise ScatrError(f"SCATR's kernels are not built for this Python ({error}): {_REBUILD}") from error


def cpu_levels() -> list[str]:
    """The levels of vector instructions that were built and that this processor runs, slowest first."""
    return [level for level in extension().cpu_levels if level in extension().backends]


@cache
def cpu_level() -> str:
    """The level in use: `$SCATR_CPU`, or the fastest."""
    level = os.environ.get("SCATR_CPU") or cpu_levels()[-1]
    if level not in cpu_levels():
        raise ScatrError(f"SCATR_CPU is {level!r}, but this machine has {', '.join(cpu_levels())}")
    return level


def has_cuda() -> bool:
    """Whether the CUDA kernels were built. There may still be no GPU."""
    return "cuda" in extension().backends


def thread_count() -> int:
    """torch's thread count, or 0 for OpenMP's default. OpenMP's threads do not survive a fork."""
    if _forked:
        return 1
    return sys.modules["torch"].get_num_threads() if "torch" in sys.modules else 0


class _Numpy:
    """The extension reads these arrays itself, so they need no `describe`."""

    array_type = np.ndarray

    def device(self, array: Array) -> int:
        return HOST

    def empty(self, like: Array, shape: Sequence[int], dtype: Any) -> Array:
        return np.empty(shape, dtype)

    def contiguous(self, array: Array, dtype: str | None) -> Array:
        return np.ascontiguousarray(array, dtype)


class _CuPy:
    def __init__(self, module: ModuleType) -> None:
        self.module = module
        self.array_type = module.ndarray
        self.codes = {np.dtype(name): code for code, name in enumerate(DTYPES) if name != "bfloat16"}

    def device(self, array: Array) -> int:
        return array.device.id

    def stream(self, device: int) -> int:
        return self.module.cuda.get_current_stream(device).ptr

    def describe(self, array: Array) -> tuple[Any, ...]:
        return array.data.ptr, self.codes[array.dtype], array.shape, array.device.id, array.flags.c_contiguous

    def empty(self, like: Array, shape: Sequence[int], dtype: Any) -> Array:
        with like.device:
            return self.module.empty(shape, dtype)

    def contiguous(self, array: Array, dtype: str | None) -> Array:
        with array.device:  # a copy is made on the current device, which need not be the array's
            return self.module.ascontiguousarray(array, dtype)


class _Torch:
    def __init__(self, module: ModuleType) -> None:
        self.module = module
        self.array_type = module.Tensor
        self.codes = {getattr(module, name): code for code, name in enumerate(DTYPES)}

    def device(self, array: Array) -> int:
        if array.is_cuda:
            return array.get_device()
        if array.is_cpu:
            return HOST
        raise ScatrError(f"SCATR's kernels run on the CPU and on CUDA, not on {array.device}")

    def stream(self, device: int) -> int:
        # What torch's own compiled kernels call; torch.cuda.current_stream builds an object each time.
        return self.module._C._cuda_getCurrentRawStream(device)

    def describe(self, array: Array) -> tuple[Any, ...]:
        return (
            array.data_ptr(),
            self.codes[array.dtype],
            array.shape,
            self.device(array),
            array.is_contiguous(),
        )

    def empty(self, like: Array, shape: Sequence[int], dtype: Any) -> Array:
        return like.new_empty(shape, dtype=getattr(self.module, dtype) if isinstance(dtype, str) else dtype)

    def contiguous(self, array: Array, dtype: str | None) -> Array:
        return (array.to(getattr(self.module, dtype)) if dtype else array).contiguous()


_LIBRARIES: dict[type, _Numpy | _CuPy | _Torch] = {}


def _library(array: Array) -> _Numpy | _CuPy | _Torch:
    if known := _LIBRARIES.get(type(array)):
        return known
    for name, make in (("numpy", lambda _: _Numpy()), ("torch", _Torch), ("cupy", _CuPy)):
        if name in sys.modules and isinstance(array, (library := make(sys.modules[name])).array_type):
            return _LIBRARIES.setdefault(type(array), library)
    raise ScatrError(f"expected a torch tensor, numpy array or CuPy array, not {type(array).__name__}")


def _kernels(device: int) -> Kernels:
    if device == HOST:
        return extension().backends[cpu_level()]
    if not has_cuda():
        raise ScatrError(
            f"this array is on a GPU, but SCATR was built without CUDA: put nvcc on the PATH, then {_REBUILD}"
        )
    return extension().backends["cuda"]


def call(name: str, *arguments: Any) -> int:
    """Run the function exported as `name`, on the device and current stream of the first argument.

    Arguments are contiguous arrays of one kind, None, numbers, or flat sequences of numbers.
    """
    if isinstance(arguments[0], np.ndarray):
        return call_on_host(name, arguments)
    library: Any = _library(arguments[0])
    device = library.device(arguments[0])
    array_type, describe = library.array_type, library.describe
    try:  # a description is only an address: `arguments` keeps each array alive
        values = tuple([describe(value) if isinstance(value, array_type) else value for value in arguments])
    except KeyError as error:
        raise ScatrError(f"{name}: arrays of {error.args[0]} are not supported") from None
    if device == HOST:
        if listener := _listener.get():
            listener(name, *arguments)
        return call_on_host(name, values)
    return _kernels(device)[name](device, library.stream(device), 1, values)


def call_on_host(name: str, arguments: tuple[Any, ...]) -> int:
    """`call`, once any tensor among the arguments has been replaced by its description."""
    return (emulated_kernels or _kernels(HOST))[name](HOST, 0, thread_count(), arguments)


def bound(name: str, *arguments: Any) -> Callable[[], int]:
    """`call` on these tensors in main memory, described once. The caller keeps them alive."""
    library: Any = _library(arguments[0])
    described = (library.describe(value) if is_torch(value) else value for value in arguments)
    return partial(call_on_host, name, tuple(described))


@contextmanager
def listening(listener: Callable[..., None]) -> Iterator[None]:
    """`listener` gets the arguments of each `call` that this thread makes on tensors in main memory."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def empty(like: Array, shape: Sequence[int], dtype: Any = None) -> Array:
    """An uninitialised array of `like`'s kind and device. `dtype` is a name in DTYPES, or else `like`'s."""
    return _library(like).empty(like, shape, like.dtype if dtype is None else dtype)


def contiguous(array: Array, dtype: str | None = None) -> Array:
    """`array` in row-major order, and as `dtype` if given, copied only if need be. None stays None."""
    return None if array is None else _library(array).contiguous(array, dtype)


_numpy_name = cache(str)  # numpy takes microseconds to print a dtype


def dtype_name(array: Array) -> str:
    dtype = array.dtype
    return _numpy_name(dtype) if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def is_torch(array: Array) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def uses_cuda_kernels(array: Array) -> bool:
    """Whether `call` takes `array` to the .cu files, which may want other workspaces than the CPU code."""
    return emulated_kernels is not None or _library(array).device(array) != HOST
