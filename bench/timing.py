"""Interleaved timing, and the machine's memory bandwidth."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from time import perf_counter

import torch

Call = Callable[[], object]

BATCH_S = 0.01  # short calls are repeated for this long, to time them together
MIN_ROUNDS = 3
PATIENCE_S = 2.0  # on the CPU, calls that overrun their budget by this much get fewer rounds
GPU_CYCLES_PER_S = 2e9  # roughly; it only sizes a pause


@dataclass(frozen=True)
class Timing:
    """Seconds per call, in the fastest round."""

    wall_s: float
    device_s: float | None = None

    @property
    def seconds(self) -> float:
        """What ratios compare: device time on a GPU, wall time on the CPU."""
        return self.wall_s if self.device_s is None else self.device_s


def _wall_seconds(call: Call, repeats: int, on_gpu: bool) -> float:
    finish = torch.cuda.synchronize if on_gpu else lambda: None
    finish()
    start = perf_counter()
    for _ in range(repeats):
        call()
    finish()
    return (perf_counter() - start) / repeats


def timed(call: Call, device: str) -> tuple[object, Timing]:
    """One call's result and wall time."""
    results = []
    seconds = _wall_seconds(lambda: results.append(call()), 1, device == "cuda")
    return results[0], Timing(seconds)


def _device_seconds(call: Call, repeats: int, wall_s: float) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The GPU pauses while the host queues the calls, so that the events do not time Python.
    # A call that waits for the GPU still pays for the host's work after that.
    torch.cuda._sleep(int(min(1.5 * repeats * wall_s, 0.05) * GPU_CYCLES_PER_S))
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def time_interleaved(
    calls: Sequence[Call], device: str, budget_s: float, rounds: int = MIN_ROUNDS, wall_only: bool = False
) -> list[Timing]:
    """Time warmed-up calls in turns, so that a change in the machine's speed touches them all alike."""
    on_gpu = device == "cuda"
    deadline = perf_counter() + budget_s
    walls = [[_wall_seconds(call, 1, on_gpu)] for call in calls]
    devices: list[list[float]] = [[] for _ in calls]
    last_start = math.inf if on_gpu else deadline + PATIENCE_S
    while perf_counter() < (last_start if len(walls[0]) < rounds else deadline):
        for call, wall, events in zip(calls, walls, devices, strict=True):
            repeats = max(1, int(BATCH_S / min(wall)))
            wall.append(_wall_seconds(call, repeats, on_gpu))
            if on_gpu and not wall_only:  # few repeats: the queue of launches is of limited length
                events.append(_device_seconds(call, min(repeats, 10), min(wall)))
    return [Timing(min(wall), min(events, default=None)) for wall, events in zip(walls, devices, strict=True)]


@cache
def memory_bandwidth(device: str, threads: int) -> float:
    """Bytes per second, read plus written, of a copy too large for any cache."""
    assert threads == torch.get_num_threads()
    source = torch.ones(2**27, device=device)
    target = torch.zeros_like(source)
    (timing,) = time_interleaved([lambda: target.copy_(source)], device, budget_s=0.2)
    return 2 * source.nbytes / timing.seconds
