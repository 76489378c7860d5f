"""One training frame, as the clip reader hands it to the trainer."""

from dataclasses import dataclass

import numpy as np

from scatr.data.images import Views


@dataclass(frozen=True)
class Sample:
    """Everything is in the current, augmented sensor frame."""

    seen: np.ndarray | Views  # points are float32 [N, 5]: x, y, z, intensity in 0..255, age in seconds
    boxes: np.ndarray  # float32 [M, 7], as in `scatr.geometry`
    velocities: np.ndarray  # float32 [M, 2], forwards in time even in a reversed clip; NaN where unknown
    classes: np.ndarray  # int64 [M], into the model's classes
    ids: np.ndarray  # int64 [M], from 0, constant along the clip
    starts_clip: bool  # no frame came before, so the two fields below are the identity and 0
    current_from_previous: np.ndarray  # float32 [4, 4], rigid
    elapsed: float  # seconds since the previous frame; negative in a reversed clip
