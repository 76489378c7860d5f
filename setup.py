"""Hands the extension to csrc/build.py. Everything else is in pyproject.toml."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

from setuptools import Command, Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
NVCC_WHEELS = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.*"


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        build = runpy.run_path(str(ROOT / "csrc" / "build.py"))
        build["build_extension"](Path(self.get_ext_fullpath(extension.name)))


class Develop(Command):
    """`pip install -e .` with any setuptools. Before version 80, its own does not fetch the build tools."""

    description = "install in editable mode, with pip"
    user_options = [("no-deps", "N", "do not install dependencies")]  # noqa: RUF012
    boolean_options = ("no-deps",)

    def initialize_options(self) -> None:
        self.no_deps = False

    def finalize_options(self) -> None:
        pass

    def run(self) -> None:
        command = [sys.executable, "-m", "pip", "install", "--editable", str(ROOT)]
        if status := subprocess.call([*command, "--no-deps"] if self.no_deps else command):
            sys.exit(status)


setup(
    license="Apache-2.0",  # pyproject.toml has no form of it that old and new setuptools both accept
    ext_modules=[Extension("scatr._C", sources=[])],
    cmdclass={"build_ext": NinjaBuild, "develop": Develop},
    setup_requires=[NVCC_WHEELS] if os.environ.get("SCATR_CUDA") == "wheels" else [],
)
