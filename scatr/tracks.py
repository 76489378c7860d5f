"""What a tracker reports for one frame."""

from dataclasses import dataclass, fields

import numpy as np


@dataclass(frozen=True)
class Tracks:
    """The N objects of one frame, in the world frame. Detections are tracks whose IDs are all -1."""

    ids: np.ndarray  # int64 [N]
    classes: np.ndarray  # str [N], such as "car"
    scores: np.ndarray  # float64 [N], in 0..1
    boxes: np.ndarray  # float64 [N, 7]: x, y, z, length, width, height, yaw
    velocities: np.ndarray  # float64 [N, 2], in m/s

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: np.ndarray | slice) -> "Tracks":
        """The objects that a mask, an index array or a slice selects."""
        return Tracks(*(getattr(self, field.name)[rows] for field in fields(self)))
