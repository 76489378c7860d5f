"""Measurements of the data reader that need a process of their own. Memory is read from Linux's /proc."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from scatr.data import open_dataset


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def megabytes(file, field):
    return int(re.search(rf"^{field}:\s+(\d+) kB", Path("/proc/self", file).read_text(), re.M)[1]) / 1e3


def _cost(call):
    """Seconds, and megabytes at the peak beyond what the imports took."""
    before, start = megabytes("status", "VmRSS"), time.perf_counter()
    call()
    return time.perf_counter() - start, megabytes("status", "VmHWM") - before


def open_ours(folder):
    return _cost(lambda: open_dataset(folder).select(None))


def open_devkit(folder):
    from nuscenes import NuScenes

    return _cost(lambda: NuScenes("v1.0-trainval", str(folder), verbose=False))


def worker_growth(stream, frames):
    """The megabytes of its own that a worker gains over `frames` samples, after as many to warm up."""
    held = []
    for first in (0, frames):
        for i in range(first, first + frames):
            stream.sample(*divmod(i, stream.slots))
        held.append(megabytes("smaps_rollup", "Anonymous"))
    return held[1] - held[0]


def cost_of_scenes(receive):
    """The megabytes of its own that a worker spends on receiving scenes and reading all their fields."""
    before = megabytes("smaps_rollup", "Anonymous")
    scenes = receive()
    for scene in scenes:
        assert all(scene.sweeps.files)
        assert scene.labels.boxes.any()
        assert scene.sweeps.world_from_lidar.any()
    return megabytes("smaps_rollup", "Anonymous") - before
