"""Build, test, sanitize, train and benchmark on an offline GPU machine, within 9 minutes.

It starts before the project's dependencies are unpacked, so it needs the standard library only.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tools.stages import Outcome, Stage, last_lines, run_together, summary

ROOT = Path(__file__).resolve().parent.parent
PACK = ROOT / "gpu-pack"
LIMIT_S = 525
REHEARSAL_SLACK = 8  # the limits are for a GPU machine, with its many cores
# The others run on the CPU alone, or have no GPU target and would use up the time.
BENCHMARKS = ("assignment", "voxel", "attention", "sparse", "end_to_end")
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


def gpu_architecture() -> str | None:
    """As TORCH_CUDA_ARCH_LIST writes it. Building for this one alone is quicker."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=20)
    return None if answer.returncode else " ".join(sorted(set(answer.stdout.split())))


def install(kind: str, scratch: Path, required: bool) -> list[Stage]:
    """Install one folder of the pack, if it is there, without touching the machine's own packages.

    A rehearsal does not require it, as the pack may be for another Python.
    """
    files = sorted((PACK / kind).glob("*"))
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    command = [*pip, "--no-cache-dir", f"--target={scratch / kind}", *map(str, files)]
    return [Stage(f"install {kind}", command, required=required)] if files else []


def op_checks(on_gpu: bool) -> list[Stage]:
    if not on_gpu:
        return [
            Stage("op tests on cpu", [*PYTEST, "tests/ops", "-k", "cpu"]),
            Stage("AddressSanitizer", [*PYTEST, "tests/native/test_sanitizer.py", "-k", "clean"]),
        ]
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    options = ["--error-exitcode=1", "--report-api-errors=no", "--kernel-name", "kns=scatr"]
    # Without torch's cache each tensor is its own allocation, so overruns show. Graphs need that cache.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    tests = [*PYTEST, "tests/ops", "-k", "cuda and not (graph or compile or opcheck or emulated)"]
    return [
        Stage("op tests on cuda", [*PYTEST, "tests/ops", "-k", "(cuda or cupy) and not emulated"]),
        *(
            Stage(f"compute-sanitizer {tool}", [sanitizer, f"--tool={tool}", *options, *tests], uncached)
            for tool in ("memcheck", "racecheck", "synccheck")
        ),
    ]


def trainings(on_gpu: bool, scratch: Path) -> list[Stage]:
    train = [sys.executable, "-m", "scatr.train", "configs/demo.toml", f"train.steps={100 if on_gpu else 3}"]
    train += ["train.validations=1"]
    plain = Stage("training", [*train, "--out", scratch / "run"])
    # Two micro-batches, as the second replay must not spoil the first one's gradients.
    compiled = [*train, "train.compile=true", "train.accumulate=2", "--out", str(scratch / "compiled")]
    return [plain, Stage("compiled training", compiled, required=False)] if on_gpu else [plain]


def plan(on_gpu: bool, scratch: Path, out: Path) -> list[tuple[float, list[Stage]]]:
    """Phases, each with the seconds that it may take. The benchmarks run alone, in the time left."""
    build = Stage("build", [sys.executable, "csrc/build.py"])
    checks = [
        Stage("info", [sys.executable, "-m", "scatr.info"]),
        Stage("no spills", [*PYTEST, "tests/native/test_build.py", "-k", "spills"]),
        *op_checks(on_gpu),
        *trainings(on_gpu, scratch),
    ]
    selection = ["-k", "cuda and not (cpu1 or cpu2)"] if on_gpu else ["-k", "cpu1", "--quick"]
    selection += [f"bench/test_{name}.py" for name in BENCHMARKS]
    selection += [f"--run={scratch / 'run'}"]
    return [
        (120, [build, *install("wheels", scratch, required=on_gpu)]),
        (180, [*checks, *install("sources", scratch, required=False)]),
        (LIMIT_S, [Stage("benchmarks", [*PYTEST, *selection, f"--report={out}"])]),
    ]


def write_report(out: Path, on_gpu: bool, outcomes: list[Outcome]) -> str:
    """Writes report.md and log.txt, and returns the report's first part."""
    title = "GPU check" if on_gpu else "GPU check: a rehearsal on the CPU, as no GPU was found"
    benchmarks = (out / "bench.md").read_text() if (out / "bench.md").exists() else "No benchmark finished.\n"
    head = f"# {title}\n\n{summary(outcomes)}\n{benchmarks}"
    (out / "report.md").write_text(head + last_lines(outcomes))
    (out / "log.txt").write_text("".join(f"===== {o.stage.name}\n{o.output}\n" for o in outcomes))
    return head


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-report" / time.strftime("%Y%m%d-%H%M%S"))
    out = parser.parse_args().out.resolve()
    if (out / "report.md").exists():
        sys.exit(f"error: {out} already holds a report")
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)

    architecture = gpu_architecture()
    on_gpu = architecture is not None
    slack = 1 if on_gpu else REHEARSAL_SLACK
    outcomes: list[Outcome] = []
    with TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        paths = [ROOT, scratch / "wheels", scratch / "sources", os.environ.get("PYTHONPATH")]
        os.environ.update(
            PYTHONPATH=os.pathsep.join(str(path) for path in paths if path), PYTHONUNBUFFERED="1"
        )
        if architecture:
            os.environ.setdefault("TORCH_CUDA_ARCH_LIST", architecture)
        for limit_s, stages in plan(on_gpu, scratch, out):
            print(f"Running: {', '.join(stage.name for stage in stages)}", flush=True)
            outcomes += run_together(stages, min(slack * limit_s, start + slack * LIMIT_S - time.monotonic()))
            head = write_report(out, on_gpu, outcomes)
    print(f"\n{head}\nThe report is {out / 'report.md'}")
    sys.exit(any(outcome.status != "passed" and outcome.stage.required for outcome in outcomes))


if __name__ == "__main__":
    main()
