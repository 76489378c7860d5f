"""A training step, a tracked frame and a busy machine, beside a built checkout of an earlier release.

    python -m pytest bench/test_release.py --beside CHECKOUT --run DEMO_RUN_OF_THAT_CHECKOUT

Each side is a process on the same two cores. They take turns, so that a host's drift falls on both. A time is
the median over the turns of a turn's mean.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

from bench.harness import OURS, Entry, Result
from bench.inputs import point_cloud

HERE = Path(__file__).resolve().parent
AVX2 = {"SCATR_CPU": "avx2", "ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
SAVE_PAPER_MODEL = """
import pathlib, sys
from bench.test_end_to_end import load_config, random_model
from scatr.model.file import save_model
config = load_config("nuscenes", ["model.backbone_checkpoint=random"])
save_model(pathlib.Path(sys.argv[1]), *random_model(config))
"""
TRAINING_TURN = 12  # steps; two clips


@contextmanager
def python(checkout, *arguments, threads=2, **settings):
    """A process on two cores that imports `checkout`, with no other setting of its threads."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    env |= {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": str(threads), **settings}
    command, pipes = (
        [sys.executable, *map(str, arguments)],
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
    )
    with subprocess.Popen(
        command, cwd=checkout, env=env, text=True, preexec_fn=lambda: os.sched_setaffinity(0, cores), **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def worker(checkout, *arguments, **options):
    return python(checkout, "-c", (HERE / "release_worker.py").read_text(), *arguments, **options)


def mean_seconds(process, steps):
    print(steps, file=process.stdin, flush=True)
    answer = process.stdout.readline()
    assert answer, "the worker has ended; its error is above"
    return np.mean([wall for wall, _ in json.loads(answer)])


@pytest.fixture
def take_turns(pytestconfig):
    def take_turns(processes, steps, turns=6):
        """Seconds a step for each. A turn starts with as many untimed steps, to settle after the other's."""
        if pytestconfig.option.quick:
            steps, turns = min(steps, 2), 1
        for process in processes:
            mean_seconds(process, 3 * steps if steps > 2 else steps)  # past the recording of a tape
        times = []
        for process in processes * turns:
            if steps > 1:
                mean_seconds(process, steps)
            times.append(mean_seconds(process, steps))
        return np.median(np.reshape(times, (turns, -1)), axis=0)

    return take_turns


@pytest.fixture(scope="module")
def release(pytestconfig):
    if not (pytestconfig.option.beside and pytestconfig.option.run):
        pytest.skip("needs --beside CHECKOUT, and its demo's run folder as --run")
    return pytestconfig.option.beside.resolve()


@pytest.fixture(scope="module")
def training(release, pytestconfig, tmp_path_factory):
    """Starts the release's demo recipe from its demo model, on scenes that it simulated."""
    run, data = pytestconfig.option.run.resolve(), tmp_path_factory.mktemp("data")
    scenes = 3 if pytestconfig.option.quick else 20
    with python(release, "-m", "scatr.simulate", data, "--scenes", scenes) as process:
        assert process.wait() == 0

    def start(checkout, *overrides, **options):
        folder = tmp_path_factory.mktemp("run")
        words = run / "config.toml", f"train.start_from={run}", "train.checkpoint_seconds=3600", *overrides
        cache = str(tmp_path_factory.mktemp("cache"))
        return worker(
            checkout,
            "train",
            *words,
            "--data",
            data,
            "--out",
            folder / "run",
            "--device",
            "cpu",
            SCATR_CACHE=cache,
            **options,
        )

    return start


@pytest.fixture
def record(results):
    def record(op, case, threads, frames, ours, peer, theirs, target):
        setting, peers = f"{threads} thread{'s' * (threads > 1)}", [Entry(peer, target, theirs)]
        results.append(
            Result(op, case, setting, frames, "frames", ours=Entry(OURS, wall_s=ours), peers=peers)
        )

    return record


@pytest.mark.parametrize(
    ("threads", "level"), [(2, "all instructions"), (2, "AVX2"), (1, "all instructions")]
)
def test_a_training_step(release, training, record, take_turns, threads, level):
    overrides, settings = (["train.precision=float32"], AVX2) if level == "AVX2" else ([], {})
    with ExitStack() as stack:
        sides = [
            stack.enter_context(training(checkout, *overrides, threads=threads, **settings))
            for checkout in (HERE.parent, release)
        ]
        ours, theirs = take_turns(sides, TRAINING_TURN)
    record("training step", f"demo, with its loader, {level}", threads, 2, ours, "the release", theirs, 2)


@pytest.mark.parametrize("threads", [2, 1])
@pytest.mark.parametrize(("size", "points"), [("demo", 35_000), ("demo", 120_000), ("paper", 35_000)])
def test_a_tracked_frame(release, record, take_turns, pytestconfig, tmp_path, threads, size, points):
    model, steps, sweeps = pytestconfig.option.run.resolve(), 20, tmp_path / "sweeps.npz"
    if size == "paper":
        model, steps = tmp_path / "model.safetensors", 1
        with python(release, "-c", SAVE_PAPER_MODEL, model) as process:
            assert process.wait() == 0
    np.savez(sweeps, *np.split(point_cloud(11 * points)[:, :4], 11))
    with ExitStack() as stack:
        sides = [
            stack.enter_context(worker(checkout, "track", model, sweeps, threads=threads))
            for checkout in (HERE.parent, release)
        ]
        ours, theirs = take_turns(sides, steps, turns=3 if size == "paper" else 8)
    record("Tracker.step", f"{size}, {points:,} points a sweep", threads, 1, ours, "the release", theirs, 2)


def test_a_busy_machine(training, record, take_turns):
    with ExitStack() as stack:
        default = stack.enter_context(training(HERE.parent))
        spinning = stack.enter_context(training(HERE.parent, GOMP_SPINCOUNT="300000"))  # libgomp's default
        quiet, always_spinning = take_turns([default, spinning], TRAINING_TURN)
        for _ in range(2):
            stack.enter_context(python(HERE, "-c", "while True: pass"))
        (busy,) = take_turns([default], TRAINING_TURN)
    record(
        "training step",
        "demo, on a quiet machine",
        2,
        2,
        quiet,
        "threads that always spin",
        always_spinning,
        0.95,
    )
    record("training step", "demo, beside two busy processes", 2, 2, busy, "itself, when quiet", quiet, 0.25)
