"""Compile `scatr._C` with ninja. Used by setup.py and the emulator; run it to rebuild in place."""

import argparse
import fcntl
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from pathlib import Path

import pybind11

CSRC = Path(__file__).resolve().parent
BUILD = CSRC.parent / "build" / f"native-{sysconfig.get_config_var('SOABI')}"
MODULE_FILE = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"

CXX = [*shlex.split(os.environ.get("CXX", "g++")), "-std=c++17", "-fPIC", "-fvisibility=hidden", f"-I{CSRC}"]
OPTIMISE = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"]
WARN = ["-Wall", "-Wno-psabi", "-Wno-unknown-pragmas"]
PRECOMPILED = "common/precompiled.h"
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mpopcnt"]
# Slowest first. Of an inline function that several levels share, the linker keeps the first copy.
LEVELS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    LEVELS |= {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}
# GPUs go by compute capability times ten. Code for one also runs on later minor versions, but not on Jetsons.
DEFAULT_GPUS = [75, 80, 86 if platform.machine() == "x86_64" else 87, 90, 100, 120]
# The only values of __CUDA_ARCH__ at which the source differs. nvcc's slow front end runs once for each.
GENERATIONS = (75, 80, 90)
TENSOR_CORE_GENERATION = 80  # what sparse/tensor_core.h needs
CUDA_ADVICE = " nvcc must be of CUDA 12 or 13 and accept $CXX. SCATR_CUDA=0 builds for the CPU alone."


@dataclass(frozen=True)
class Unit:
    """One compilation. Its messages are also kept, in `OUTPUT.log`."""

    source: Path
    output: str  # relative to BUILD
    command: Sequence[str]
    header: "Unit | None" = None  # precompiled first


def object_name(source: Path, variant: str) -> str:
    return f"{variant}/{source.parent.name}/{source.name}.o"


def binding_units() -> list[Unit]:
    includes = [f"-isystem{pybind11.get_include()}", f"-isystem{sysconfig.get_path('include')}"]
    return [
        Unit(CSRC / "bindings.cpp", "bindings.o", [*CXX, *WARN, "-O1", "-DNDEBUG", *includes]),
        Unit(CSRC / "common/array.cpp", "array.o", [*CXX, *WARN, "-O1"]),
    ]


def cpu_units(sources: Sequence[Path], levels: Sequence[str]) -> list[Unit]:
    units = []
    for level in levels:
        command = [*CXX, *WARN, *OPTIMISE, "-fopenmp", *LEVELS[level], f"-DSCATR_LEVEL={level}"]
        header = Unit(CSRC / PRECOMPILED, f"{level}/{PRECOMPILED}.gch", [*command, "-xc++-header"])
        command += ["-iquote", level, "-include", PRECOMPILED]
        units += [Unit(source, object_name(source, level), command, header) for source in sources]
    return units


def cuda_units(sources: Sequence[Path], nvcc: Path) -> list[Unit]:
    host = list(takewhile(lambda word: word[0] != "-", CXX))[-1]  # of "ccache g++", g++
    command = [str(nvcc), "-ccbin", host, "-std=c++17", "-O3", f"-I{CSRC}", "--expt-relaxed-constexpr"]
    command += ["-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all"]
    command += ["--resource-usage", "-lineinfo"]
    known = re.findall(r"sm_(\d+)", subprocess.check_output([nvcc, "--list-gpu-code"], text=True))
    gpus = choose_gpus([int(gpu) for gpu in known])
    units = []
    for source in sources:
        oldest = TENSOR_CORE_GENERATION if "tensor_core.h" in source.read_text() else GENERATIONS[0]
        flags = architecture_flags([gpu for gpu in gpus if gpu >= oldest] or [oldest])
        units.append(Unit(source, object_name(source, "cuda"), [*command, *flags]))
    return units


def choose_gpus(known: Sequence[int]) -> list[int]:
    """Those of TORCH_CUDA_ARCH_LIST, or of the default, that the kernels support and that nvcc knows."""
    wanted = []
    for name in os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", name)):
            sys.exit(f"error: TORCH_CUDA_ARCH_LIST takes numbers, as in '8.6 9.0', not {name!r}")
        wanted.append(int(match[1] + match[2]))
    gpus = set()
    for gpu in wanted or DEFAULT_GPUS:
        if gpu < GENERATIONS[0]:
            print(f"scatr: leaving out compute capability {gpu / 10}: the kernels need 7.5")
        elif gpu in known:
            gpus.add(gpu)
        else:
            print(f"scatr: this nvcc does not know compute capability {gpu / 10}, which will run from PTX")
            gpus.add(generation_of(gpu))
    if not gpus:
        sys.exit(
            "error: TORCH_CUDA_ARCH_LIST names no GPU of 7.5 or later. SCATR_CUDA=0 builds without CUDA."
        )
    return sorted(gpus)


def generation_of(gpu: int) -> int:
    return max(generation for generation in GENERATIONS if generation <= gpu)


def architecture_flags(gpus: Sequence[int]) -> list[str]:
    """Machine code for each GPU, and each generation's PTX, which the driver compiles for any later GPU."""
    flags = []
    for generation, members in groupby(gpus, generation_of):
        codes = [*(f"sm_{gpu}" for gpu in members), f"compute_{generation}"]
        flags.append(f"-gencode=arch=compute_{generation},code=[{','.join(codes)}]")
    return flags


def find_nvcc() -> Path | None:
    """nvcc from CUDA_HOME, the PATH or /usr/local/cuda, unless SCATR_CUDA is `0` (none) or `wheels`."""
    choice = os.environ.get("SCATR_CUDA")
    if choice == "0":
        return None
    if choice == "wheels":
        folders = [f"{entry}/nvidia/cu13/bin" for entry in sys.path]
    elif choice:
        sys.exit(f"error: SCATR_CUDA is 0, wheels or unset, not {choice!r}")
    else:
        folders = [f"{os.environ['CUDA_HOME']}/bin"] if os.environ.get("CUDA_HOME") else []
        folders += [*os.get_exec_path(), "/usr/local/cuda/bin"]
    found = shutil.which("nvcc", path=os.pathsep.join(folders))
    if choice and not found:
        sys.exit("error: SCATR_CUDA=wheels found no nvcc wheel; `pip install .` fetches them for its build")
    return Path(found).resolve() if found else None


def static_runtime_flags(nvcc: Path) -> list[str]:
    """Link the CUDA runtime statically, so that the module imports where there is no CUDA at all."""
    # nvcc may be a wrapper script, so ask it where its toolkit is.
    plan = subprocess.run([nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True).stderr
    homes = re.findall(r"^#\$ TOP=(.+)$", plan, re.MULTILINE)
    folders = [f"-L{home}/{lib}" for home in homes for lib in ("lib64", "lib")]
    return [*folders, "-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL"]


def link(name: str, units: Sequence[Unit], flags: Sequence[str] = ()) -> Path:
    """Bring the units up to date and link them, with the bindings, into `BUILD/name/MODULE_FILE`."""

    def shell(words: Sequence[str]) -> str:
        return shlex.join(words).replace("$", "$$")

    def escaped(path: Path) -> str:
        return re.sub(r"([$ :])", r"$\1", str(path))

    units = [*binding_units(), *units]
    lines = [
        "rule compile",
        "  command = $run -MD -MF $out.d -c $in -o $out 2>$out.log; status=$$?;"
        " grep -Ev '^ptxas info|bytes stack frame' $out.log; exit $$status",
        "  depfile = $out.d",
        "  description = compile $out",
        "rule link",
        f"  command = {shell(CXX)} -shared $in -o $out -lgomp {shell(flags)}",
        "  description = link $out",
    ]
    headers = {unit.header.output: unit.header for unit in units if unit.header}
    for unit in [*headers.values(), *units]:
        needs = f" | {unit.header.output}" if unit.header else ""
        lines += [
            f"build {unit.output}: compile {escaped(unit.source)}{needs}",
            f"  run = {shell(unit.command)}",
        ]
    lines.append(f"build {name}/{MODULE_FILE}: link {' '.join(unit.output for unit in units)}")
    run_ninja("\n".join(lines) + "\n")
    return BUILD / name / MODULE_FILE


def run_ninja(script: str) -> None:
    ninja = shutil.which("ninja", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if not ninja:
        sys.exit("error: the build needs ninja: pip install ninja")
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:  # test processes share the folder
        fcntl.flock(lock, fcntl.LOCK_EX)
        (BUILD / "build.ninja").write_text(script)
        subprocess.run([ninja, "-j", jobs], cwd=BUILD, check=True)


def build_extension(levels: Sequence[str] = tuple(LEVELS)) -> Path:
    """Build the module into the source folder's `scatr/`, and return its path."""
    if not shutil.which(CXX[0]):
        sys.exit(
            f"error: the build needs a C++17 compiler, and {CXX[0]} was not found: install g++ or set CXX"
        )
    units, flags = cpu_units(sorted(CSRC.glob("*/cpu*.cpp")), levels), []
    if nvcc := find_nvcc():
        units, flags = cuda_units(sorted(CSRC.glob("*/*.cu")), nvcc) + units, static_runtime_flags(nvcc)
    print(f"scatr: building for {', '.join(levels)}" + (f" and CUDA ({nvcc})" if nvcc else ", without CUDA"))
    try:
        built = link("module", units, flags)
    except subprocess.CalledProcessError:
        sys.exit("error: the build failed, as shown above." + (CUDA_ADVICE if nvcc else ""))
    destination = CSRC.parent / "scatr" / MODULE_FILE
    destination.unlink(missing_ok=True)  # a running process keeps the file that it loaded
    shutil.copy(built, destination)
    return destination


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--level", choices=LEVELS, help="compile the CPU code for this level alone")
    level = parser.parse_args().level
    build_extension([level] if level else list(LEVELS))
