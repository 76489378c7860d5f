"""The streaming tracker over a long run: its pace, and that its memory stays flat."""

import time

import numpy as np
import pytest
import torch

from bench.data_probes import in_new_process, megabytes
from bench.harness import Result
from bench.timing import Timing
from scatr import Tracker
from tests.tracking.tiny import save_tiny_model


def stream(run, device, linker, frames):
    """-> seconds a frame, and the megabytes that host and GPU gain once a tenth of the frames have gone."""
    torch.set_num_threads(1)
    tracker, random = Tracker.load(run, device, linker=linker), np.random.default_rng(0)
    cloud = random.uniform([-25, -25, -2, 0], [25, 25, 1, 255], (40_000, 4)).astype(np.float32)
    held, pose, start = [], np.eye(4), time.perf_counter()
    for frame in range(frames):
        pose[0, 3] = frame / 2
        tracker.step(cloud[random.integers(10_000) :], pose, frame / 10)  # sizes vary, as a sensor's do
        if frame + 1 in (frames // 10, frames):
            held.append(megabytes("smaps_rollup", "Anonymous") + torch.cuda.memory_reserved() / 1e6)
    return (time.perf_counter() - start) / frames, held[1] - held[0]


@pytest.mark.parametrize("linker", ["queries", "simpletrack"])
def test_a_long_stream(race, tmp_path, linker, pytestconfig):
    """The model is tiny, so that the time is mostly the tracker's own."""
    if (race.device, race.threads) == ("cpu", 2):
        pytest.skip("memory does not depend on the threads")
    frames = race.pick(10_000 if pytestconfig.option.long else 2_000, quick=100)
    seconds, growth = in_new_process(stream, save_tiny_model(tmp_path), race.device, linker, frames)
    case = f"tiny model, {linker}, {frames:,} frames; memory {growth:+.1f} MB"
    race.results.append(
        Result("Tracker.step", case, race.device, 1, Timing(seconds), 1, "frames", None, None, [])
    )
    assert growth < 30  # the allocator may keep a few frames' worth; 1,800 sweeps would be 1 GB
