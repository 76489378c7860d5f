"""Fixtures that choose which kernels the ops run on."""

import zlib
from contextlib import nullcontext
from dataclasses import dataclass

import pytest

from scatr.ops import _native
from tests.emulator import emulate


@dataclass(frozen=True)
class Backend:
    name: str  # cpu, emulated or cuda
    device: str  # where to put tensors


@pytest.fixture(params=["cpu", "emulated", "cuda"])
def backend(request):
    """Runs the test on each backend. Ops on tensors put on `backend.device` use it, gradients included."""
    name = request.param
    if name == "cuda":
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU")
    with emulate(seed=zlib.crc32(request.node.name.encode())) if name == "emulated" else nullcontext():
        yield Backend(name, "cuda" if name == "cuda" else "cpu")


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def cpu_level(request, monkeypatch):
    """Runs the test on each level of vector instructions."""
    if request.param not in _native.cpu_levels():
        pytest.skip(f"{request.param} is not built, or not on this processor")
    monkeypatch.setenv("SCATR_CPU", request.param)
    _native.cpu_level.cache_clear()
    yield request.param
    _native.cpu_level.cache_clear()


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
