"""The streaming tracker."""

import math
import os
from collections import deque
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from scatr.data.points import standard_points
from scatr.data.sweeps import Sweep, merge_sweeps
from scatr.device import choose_device
from scatr.errors import ScatrError
from scatr.geometry import is_rigid
from scatr.model.file import ModelCard, load_model
from scatr.model.network import Scatr
from scatr.tracking.baselines import baseline_named
from scatr.tracking.follower import FollowedFrame, Follower
from scatr.tracks import Tracks


class Tracker:
    """Follows the objects in one sensor's sweeps, given in order of time.

    `points` is [N, 3 or more] (x, y, z, intensity) in the sensor frame, as a numpy, torch or CuPy array.
    `world_from_lidar` is the sensor's pose [4, 4], and `timestamp` is in seconds.
    """

    def __init__(self, card: ModelCard, model: Scatr) -> None:
        self.card = card
        self._follower = Follower(card, model)
        self.reset()

    @classmethod
    def load(
        cls,
        run_or_file: str | os.PathLike[str],
        device: str | torch.device | None = None,
        *,
        linker: str | None = None,
    ) -> "Tracker":
        """From a run folder or a model file. The device is CUDA where available, else the CPU.

        `linker` replaces the model's `tracking.linker`.
        """
        card, model = load_model(run_or_file)
        if linker:
            card = replace(card, tracking=replace(card.tracking, linker=linker))
        return cls(card, model.to(choose_device(device)))

    def reset(self) -> None:
        """Forget all sweeps and tracks, as before a new recording. IDs start again from 0."""
        self.frame: FollowedFrame | None = None  # every query of the last step
        self._sweeps: deque[Sweep] = deque(maxlen=self.card.points.sweeps)
        linker = self.card.tracking.linker
        self._linker = None if linker == "queries" else baseline_named(linker)()

    def add_sweep(self, points: Any, world_from_lidar: Any, timestamp: float) -> None:
        """Store a sweep that lies between steps. Tracks do not advance."""
        time = float(timestamp)
        if not math.isfinite(time):
            raise ScatrError(f"the timestamp is {time}")
        if self._sweeps and time <= self._sweeps[-1].time:
            raise ScatrError(
                f"time must run forwards, but {time} follows {self._sweeps[-1].time}. "
                "Call reset() before a new recording."
            )
        self._sweeps.append(Sweep(standard_points(_on_host(points)), _checked_pose(world_from_lidar), time))

    def step(self, points: Any, world_from_lidar: Any, timestamp: float) -> Tracks:
        """Store a sweep and advance the tracks to it -> the objects in view, in the world frame."""
        self.add_sweep(points, world_from_lidar, timestamp)
        _, pose, time = self._sweeps[-1]
        self.frame = self._follower.follow(
            merge_sweeps(self._sweeps, self.card.points), pose, time, self.frame
        )
        tracks = self._follower.tracks(self.frame)
        return tracks if self._linker is None else self._linker.step(tracks, time)

    def detections(self) -> Tracks:
        """The last step's best boxes of every class, with no threshold and no IDs."""
        if self.frame is None:
            raise ScatrError("there are no detections before the first step")
        return self._follower.detections(self.frame)


def _on_host(array: Any) -> np.ndarray:
    if isinstance(array, torch.Tensor):
        return array.detach().to("cpu", torch.promote_types(array.dtype, torch.float32)).numpy()
    return array.get() if hasattr(array, "__cuda_array_interface__") else np.asarray(array)


def _checked_pose(pose: Any) -> np.ndarray:
    matrix = _on_host(pose).astype(np.float64)
    if matrix.shape != (4, 4):
        raise ScatrError(f"world_from_lidar must be [4, 4], not {list(matrix.shape)}")
    if not is_rigid(matrix):
        raise ScatrError(
            "world_from_lidar is not rigid: it must be a rotation and a shift, over a row 0 0 0 1"
        )
    return matrix
