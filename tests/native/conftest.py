from pathlib import Path

import pytest

from csrc import build
from scatr.ops import _native
from tests import emulator

PROBE = Path(__file__).resolve().parent / "probe"


@pytest.fixture(scope="session")
def cpu_probe_module():
    units = build.cpu_units([PROBE / "cpu.cpp"], list(build.LEVELS))
    return emulator.load_module(build.link("cpu_probe", units))


@pytest.fixture
def cpu_probe(cpu_probe_module, monkeypatch):
    """Puts probe/cpu.cpp in the extension's place."""
    monkeypatch.setattr(_native, "extension", lambda: cpu_probe_module)
    _native.cpu_level.cache_clear()
    yield
    _native.cpu_level.cache_clear()


@pytest.fixture(scope="session")
def cuda_probe():
    return emulator.load_module(emulator.compile_module("cuda_probe", [PROBE / "cuda.cu"]))
