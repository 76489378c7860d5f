"""`scatr info`: versions, what was built, and a self-test of each op."""

import platform
from importlib import metadata

from scatr import __version__
from scatr.cli import run
from scatr.errors import ScatrError

PACKAGES = ("torch", "numpy", "cupy-cuda12x", "cupy-cuda13x", "nuscenes-devkit")


def main() -> None:
    """Show versions and what was built, and compare each op with its PyTorch twin on each device."""
    _show("scatr", __version__)
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for name in PACKAGES:
        if package := next(iter(metadata.distributions(name=name)), None):
            _show(name, package.version)

    import torch

    from scatr.ops import _native, selftest

    levels = ", ".join(_native.cpu_levels())
    _show("CPU kernels", f"{_native.cpu_level()} (of {levels}); threads: {torch.get_num_threads()}")
    _show("CUDA kernels", "built" if _native.has_cuda() else "not built")
    gpus = {f"cuda:{i}": torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())}
    for device, name in (gpus or {"GPU": "none that torch can use"}).items():
        _show(device, name)

    print()
    failures = 0
    for device in ("cpu", *gpus):
        for op in selftest.CHECKS:
            problem = selftest.problem_with(op, device)
            print(f"{op:22}{device:8}{'ok' if problem is None else f'FAILED: {problem}'}")
            failures += problem is not None
    if failures:
        raise ScatrError(f"{failures} of the self-tests failed")


def _show(name: str, value: str) -> None:
    print(f"{name:17}{value}")


if __name__ == "__main__":
    run(main)
