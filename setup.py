"""Hands the extension to csrc/build.py. Everything else is in pyproject.toml."""

import os
import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NVCC_WHEELS = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.*"


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        build = runpy.run_path(str(Path(__file__).parent / "csrc" / "build.py"))
        build["build_extension"](Path(self.get_ext_fullpath(extension.name)))


setup(
    ext_modules=[Extension("scatr._C", sources=[])],
    cmdclass={"build_ext": NinjaBuild},
    setup_requires=[NVCC_WHEELS] if os.environ.get("SCATR_CUDA") == "wheels" else [],
)
