"""What the paper's model asks of a GPU, counted without one. Nothing here is a GPU's time.

`pytest bench/test_gpu_counts.py --long` prints the table. docs/benchmarks.md says what a count covers.
"""

import ctypes
import time
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from bench.counting import FakeGpu
from bench.inputs import point_cloud
from bench.test_end_to_end import OBJECTS, RECIPES, SWEEP_POINTS, random_model, tracking_step
from scatr import Tracker
from scatr.data.nuscenes.classes import CONVENTIONS
from scatr.model.backbones.lidar import LidarBackbone, SparseBackbone
from scatr.ops import _native
from scatr.runtime.device import to_device
from scatr.runtime.distributed import Distributed
from scatr.training.batch import collate
from scatr.training.config import load_config
from scatr.training.plan import Plan
from scatr.training.trainer import Trainer
from tests.training.tiny import frame

pytestmark = pytest.mark.long
CPU = torch.device("cpu")


def paper(*overrides):
    name, *own = RECIPES["paper"]
    config = load_config(name, [*own, *overrides])
    points = point_cloud(config.points.sweeps * SWEEP_POINTS)
    points[:, 3] = np.random.default_rng(0).uniform(0, 255, len(points))  # the recorded sweeps may have none
    return config, *random_model(config), points


def voxel_counts(model, points, frames=1):
    return [frames * len(coords) for coords in model.prepare(LidarBackbone.collate([points])).stages]


@pytest.fixture
def show(capsys):
    def show(work, figures, **targets):
        with capsys.disabled():
            print(f"\n{work} (counted without a GPU)")
            for name, value in figures.items():
                goal = targets.get(name.partition(",")[0].replace(" ", "_"))
                verdict = "" if goal is None else f"at most {goal}: {'met' if value <= goal else 'MISSED'}"
                print(f"  {name:<16}{round(value, 2):>10,}  {verdict}")

    return show


def in_units(counts):
    sizes = {f"{name}, MB": counts[name] / 1e6 for name in ("uploaded", "downloaded", "touched")}
    return {name: counts[name] for name in ("launches", "in graphs", "waits")} | sizes


def test_a_tracked_frame(show):
    config, card, model, points = paper()
    gpu = FakeGpu(voxel_counts(model.fold(), points))
    gpu.move(model)
    with gpu.running():
        sweeps = np.split(points[:, :4].copy(), config.points.sweeps)
        step = tracking_step(Tracker(card, model, precision="bf16"), sweeps)
        step()
        counts = gpu.measure(step)
    assert counts["in graphs"]
    show("A tracked frame", in_units(counts), launches=100, waits=2)


def test_a_training_step(show, tmp_path):
    config, card, model, points = paper("train.precision=bf16")  # which "auto" is on a GPU
    frames = config.train.batch_size
    gpu = FakeGpu(voxel_counts(model.train(), points, frames))
    batch = collate([frame(OBJECTS, inputs=points)] * frames, LidarBackbone)
    dataset = SimpleNamespace(conventions=CONVENTIONS)
    plan = Plan(dataset, LidarBackbone, [], [], "", card, config.clips, frames, steps=100_000)
    gpu.move(model)
    ready = []

    def load():
        uploaded = to_device(batch, CPU)
        ready[:] = [uploaded._replace(inputs=model.prepare(uploaded.inputs))]

    with gpu.running(), patch("scatr.training.trainer.initial_model", return_value=model):
        with patch.object(torch.nn.Module, "to", lambda module, _: module):
            trainer = Trainer(config, plan, tmp_path, CPU, Distributed())
        loading = gpu.measure(load)
        trainer.train_step(ready)
        counts = gpu.measure(lambda: trainer.train_step(ready))
    assert counts["in graphs"]
    show(f"A training step of {frames} frames", in_units(counts), launches=1800, waits=0)
    show("Its loader, on a stream of its own", in_units(loading))


def test_the_hosts_part_of_a_tracked_frame(show):
    """Fake tensors are slow, so these are real. Kernels and replays do nothing, and the map is small, so that
    the copies which a GPU would make take no time. The sweep and the queries have their real sizes."""
    config, card, model, points = paper("model.point_range=-3,-3,-5,3,3,3")

    def few_voxels(device, stream, threads, arguments):
        (ctypes.c_int32 * 2).from_address(arguments[-1][0])[:] = 16, 0

    def record(work):
        with (
            patch.object(SparseBackbone, "_sparse", lambda *_: torch.zeros(1, 256, 10, 10)),
            patch.object(_native, "emulated_kernels", None),
        ):
            return lambda: None, work()

    kernels = defaultdict(lambda: lambda *_: 0, voxelize=few_voxels)
    with (
        patch("scatr.runtime.device.GPU_TYPES", ("cpu",)),
        patch(
            "scatr.runtime.graphs.Recorder",
            lambda _: SimpleNamespace(warm_up=id, record=record, feed=torch.Tensor.copy_),
        ),
        patch("scatr.ops.device_points.torch", SimpleNamespace(cat=lambda clouds: clouds[0])),
        patch.object(_native, "emulated_kernels", kernels),
    ):
        tracker = Tracker(card, model.fold(), precision="bf16")
        tracker.threshold = 0.0  # so that it reports as many objects as it may
        step = tracking_step(tracker, np.split(points[:, :4].copy(), config.points.sweeps))
        seconds = []
        for _ in range(200):
            start = time.thread_time()
            step()
            seconds.append(time.thread_time() - start)
    figures = {"host work, ms": 1e3 * float(np.median(seconds)), "at best, ms": 1e3 * min(seconds)}
    show("A tracked frame", figures, host_work=2)
