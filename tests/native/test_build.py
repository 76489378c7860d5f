"""The built extension: what it links to, and what the CUDA compiler said."""

import re
import subprocess
import sys

import pytest

from csrc import build
from scatr.errors import ScatrError
from scatr.ops import _native


def binutil(*command):
    return subprocess.check_output([*command, _native.extension().__file__], text=True)


def test_upgrading_torch_numpy_or_cuda_cannot_break_the_extension():
    libraries = set(re.findall(r"NEEDED.*\[(?:lib)?([a-z+]+)", binutil("readelf", "--dynamic")))
    assert "gomp" in libraries  # shared with torch, so that there is one pool of threads
    assert libraries <= {"c", "dl", "gcc", "gomp", "ld", "m", "pthread", "rt", "stdc++"}
    symbols = binutil("nm", "--dynamic", "--demangle")
    assert not re.findall(r"\b(?:torch|at|c10)::|PyArray|npy_| cuda[A-Z]", symbols)


def test_the_solver_runs_without_torch_and_torch_can_follow():
    program = """
import sys, numpy
from scatr import ops
cost = numpy.array([[[2.0, 1.0], [1.0, 2.0]]] * 64)
assert (ops.linear_assignment(cost) == [1, 0]).all() and "torch" not in sys.modules
import torch
assert ops.linear_assignment(torch.from_numpy(cost)).tolist() == [[1, 0]] * 64
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_missing_build_says_how_to_build(monkeypatch):
    monkeypatch.setitem(sys.modules, "scatr._C", None)
    with pytest.raises(ScatrError, match=r"not built.*setup\.py develop"):
        _native.extension.__wrapped__()


def test_an_unknown_cpu_level_is_refused(monkeypatch):
    monkeypatch.setenv("SCATR_CPU", "sse9")
    with pytest.raises(ScatrError, match="SCATR_CPU is 'sse9'"):
        _native.cpu_level.__wrapped__()


def test_architectures_are_read_as_torch_writes_them(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6;12.0+PTX")
    codes = [flag.partition(",code=")[2] for flag in build.architecture_flags()]
    assert codes == ["sm_86", "sm_120", "compute_120"]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Ampere")
    with pytest.raises(SystemExit, match="not 'Ampere'"):
        build.architecture_flags()


@pytest.mark.parametrize("source", sorted(build.CSRC.glob("*/*.cu")), ids=lambda path: path.parent.name)
def test_no_kernel_spills_registers(source):
    log = build.BUILD / f"{build.object_name(source, 'cuda')}.log"
    if not _native.has_cuda() or not log.exists():
        pytest.skip("needs a CUDA build made in this folder")
    kernels = re.findall(r"Function properties for (\S+)\n.* (\d+) bytes spill stores", log.read_text())
    assert kernels
    assert [(name, spilled) for name, spilled in kernels if spilled != "0"] == []
