"""Rays from one sensor against many primitives, for a LiDAR or a pinhole camera."""

from typing import NamedTuple

import numpy as np

from scatr.geometry import relative_pose
from scatr.ops import _native

BOX, CYLINDER, ELLIPSOID = range(3)


class Primitives(NamedTuple):
    """In its own frame each spans -1..1 on every axis, and a cylinder stands along z."""

    shapes: np.ndarray  # int32 [P]
    world_from_unit: np.ndarray  # float32 [P, 3, 4]; the first three columns are at right angles
    opacities: np.ndarray  # float32 [P]: the share of rays that stop at it


class Hits(NamedTuple):
    ranges: np.ndarray  # float32 [R, C]; `max_range` for a miss
    primitives: np.ndarray  # int32 [R, C]; -1 for a miss
    normals: np.ndarray  # float32 [3, R, C], outward and in the sensor's frame; 0 for a miss


def cast_rays(
    primitives: Primitives,
    world_from_sensor: np.ndarray,  # float64 [4, 4]
    directions: np.ndarray,  # float32 [3, R, C], of unit length, in the sensor's frame
    dither: np.ndarray,  # float32 [R, C], in 0..1: decides which rays pass through what is not opaque
    max_range: float,
) -> Hits:
    """Each ray's nearest hit. A primitive cannot be seen from inside.

    The rays of a column share one bearing about the sensor's z axis, and the columns turn clockwise from
    -x. So do the pixels of a camera that looks along +x with z up.
    """
    grid = directions.shape[1:]
    hits = Hits(np.empty(grid, np.float32), np.empty(grid, np.int32), np.empty((3, *grid), np.float32))
    sensor_from_world = relative_pose(world_from_sensor, np.eye(4))
    _native.call("cast_rays", *primitives, sensor_from_world, directions, dither, max_range, *hits)
    return hits
