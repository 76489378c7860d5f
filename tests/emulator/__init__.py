"""Runs the real .cu files on the CPU: compiles them with g++ into a second copy of the extension."""

import importlib.util
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from csrc import build
from scatr.ops import _native

HERE = Path(__file__).resolve().parent
COMPILE = [*build.CXX, *build.WARN, "-O1", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", f"-I{HERE}/include"]


def compile_module(name, sources):
    units = [build.Unit(s, build.object_name(s, name), [*COMPILE, "-xc++"]) for s in sources]
    units.append(build.Unit(HERE / "scheduler.cpp", "scheduler.o", [*COMPILE, "-O2"]))
    return build.link(name, units, [f"-Wl,-T,{HERE}/shared.ld"])


def load_module(path):
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}._C", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def real_kernels():
    return load_module(compile_module("emulated", sorted(build.CSRC.glob("*/*.cu"))))


@contextmanager
def emulate(module=None, seed=0):
    """Send every op on arrays in main memory to the emulated kernels. `seed` sets the threads' order."""
    previous = _native.emulated_kernels
    _native.emulated_kernels = (module or real_kernels()).backends["cuda"]
    try:
        _native.call("seed_emulator", np.empty(0), seed)
        yield
    finally:
        _native.emulated_kernels = previous
