"""A user's points, in the columns and scale that models are trained on."""

import numpy as np

from scatr.errors import ScatrError

MAX_POINTS = 10_000_000  # in one sweep


def standard_points(points: np.ndarray, source: str = "points") -> np.ndarray:
    """[N, 3 or more] -> a new float32 [N, 4]: x, y, z, intensity in 0..255.

    Missing intensity is 0, and fractions of 1 are scaled up. Further columns, such as the ring, are ignored.
    """
    if points.ndim != 2 or points.shape[1] < 3 or points.dtype.kind not in "fiu":
        raise ScatrError(
            f"{source}: expected numbers [N, 3 or more], not {points.dtype} {list(points.shape)}"
        )
    if len(points) > MAX_POINTS:
        raise ScatrError(f"{source}: {len(points):,} points, and the limit is {MAX_POINTS:,} a sweep")
    standard = np.zeros((len(points), 4), np.float32)
    standard[:, :3] = points[:, :3]
    if points.shape[1] > 3 and len(points):
        intensity = np.nan_to_num(points[:, 3], nan=0, posinf=0, neginf=0)
        is_fraction = intensity.max() <= 1 and (intensity % 1).any()
        standard[:, 3] = intensity * 255 if is_fraction else intensity
    return standard
