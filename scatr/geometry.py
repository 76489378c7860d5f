"""Rigid transforms, boxes and what lies in them, in numpy and float64.

A box is (x, y, z, length, width, height, yaw): the geometric centre, the size with the length along the
heading, and the heading counter-clockwise from +x. A pose `a_from_b` is a 4 x 4 matrix that takes
points of frame b into frame a. Quaternions are (w, x, y, z).
"""

import math

import numpy as np

from scatr.errors import ScatrError


def rotation_from_quaternion(quaternion: np.ndarray) -> np.ndarray:
    """The matrices [..., 3, 3] of quaternions [..., 4] of any length."""
    unit = quaternion / np.linalg.norm(quaternion, axis=-1, keepdims=True)
    w, x, y, z = np.moveaxis(unit, -1, 0)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def quaternion_from_rotation(rotation: np.ndarray) -> np.ndarray:
    """The unit quaternions [..., 4], with w >= 0, of matrices [..., 3, 3]."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = np.moveaxis(rotation, (-2, -1), (0, 1))
    rows = [
        [xx + yy + zz, zy - yz, xz - zx, yx - xy],
        [zy - yz, xx - yy - zz, xy + yx, xz + zx],
        [xz - zx, xy + yx, yy - xx - zz, yz + zy],
        [yx - xy, xz + zx, yz + zy, zz - xx - yy],
    ]
    quaternion = np.linalg.eigh(np.moveaxis(np.array(rows), (0, 1), (-2, -1)))[1][..., -1]  # Bar-Itzhack
    return np.where(quaternion[..., :1] < 0, -quaternion, quaternion)


def yaw_from_quaternion(quaternion: np.ndarray) -> np.ndarray:
    """The heading [...] of the x axis once rotated by quaternions [..., 4] of any length."""
    w, x, y, z = np.moveaxis(quaternion, -1, 0)
    return np.arctan2(2 * (x * y + z * w), w * w + x * x - y * y - z * z)


def quaternion_from_yaw(yaw: np.ndarray) -> np.ndarray:
    """The quaternions [..., 4] of turns [...] about z."""
    zero = np.zeros_like(yaw)
    return np.stack([np.cos(yaw / 2), zero, zero, np.sin(yaw / 2)], axis=-1)


def make_pose(translation: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
    """The poses [..., 4, 4] of translations [..., 3] and quaternions [..., 4]."""
    pose = np.zeros((*translation.shape[:-1], 4, 4))
    pose[..., :3, :3] = rotation_from_quaternion(quaternion)
    pose[..., :3, 3] = translation
    pose[..., 3, 3] = 1
    return pose


def is_rigid(pose: np.ndarray) -> np.ndarray:
    """Which poses [..., 4, 4] are a rotation and a shift, to the precision of a few printed digits."""
    finite = np.isfinite(pose).all((-2, -1))
    pose = np.where(finite[..., None, None], pose, 0)
    rotation = pose[..., :3, :3]
    orthogonal = np.abs(rotation @ rotation.swapaxes(-1, -2) - np.eye(3)).max((-2, -1)) < 0.01
    affine = np.abs(pose[..., 3, :] - (0, 0, 0, 1)).max(-1) < 1e-6
    return orthogonal & (np.linalg.det(rotation) > 0) & affine


def inverse_pose(a_from_b: np.ndarray) -> np.ndarray:
    """`b_from_a` of one pose [4, 4], which may scale and mirror."""
    (rows, determinant), (x, y, z) = _adjugate(a_from_b[:3, :3]), a_from_b[:3, 3].tolist()
    moved = [[u, v, w, -(u * x + v * y + w * z)] for u, v, w in rows]
    return np.array([*moved, [0, 0, 0, determinant]]) / determinant


def relative_pose(world_from_a: np.ndarray, world_from_b: np.ndarray) -> np.ndarray:
    """`a_from_b`. The origins are subtracted first, so large world coordinates cost no precision."""
    shifted, linear = world_from_b.copy(), world_from_a[..., :3, :3]
    inverse = np.divide(*_adjugate(linear)) if linear.ndim == 2 else np.linalg.inv(linear)
    shifted[..., :3, 3] -= world_from_a[..., :3, 3]
    shifted[..., :3, :] = inverse @ shifted[..., :3, :]
    return shifted


def interpolate_poses(start: np.ndarray, stop: np.ndarray, share: np.ndarray) -> np.ndarray:
    """The poses [..., 4, 4] a `share` [...] of the way, at an even speed and rate of turn. It may pass 1."""
    turn = quaternion_from_rotation(start[..., :3, :3].swapaxes(-1, -2) @ stop[..., :3, :3])
    half, share = (
        np.arctan2(np.linalg.norm(turn[..., 1:], axis=-1), turn[..., 0])[..., None],
        share[..., None],
    )
    axis = turn[..., 1:] * share * np.sinc(share * half / np.pi) / np.sinc(half / np.pi)
    position = start[..., :3, 3] + share * (stop[..., :3, 3] - start[..., :3, 3])
    pose = make_pose(position, np.concatenate([np.cos(share * half), axis], axis=-1))
    pose[..., :3, :3] = start[..., :3, :3] @ pose[..., :3, :3]
    return pose


def transform_points(a_from_b: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    """Points [N, 3] of frame b, in frame a."""
    return xyz @ a_from_b[:3, :3].T + a_from_b[:3, 3]


def boxes_to_sensor(
    world_from_sensor: np.ndarray, boxes: np.ndarray, velocities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """World boxes [N, 7] and velocities [N, 2] as the sensor sees them. The pose may scale and mirror."""
    linear = np.linalg.inv(world_from_sensor[:3, :3])
    centres = (boxes[:, :3] - world_from_sensor[:3, 3]) @ linear.T
    return _moved(centres, boxes, velocities, linear[:2, :2], _scale(linear))


def boxes_to_world(
    world_from_sensor: np.ndarray, boxes: np.ndarray, velocities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The exact inverse of `boxes_to_sensor`, also for a tilted sensor: headings stay level in the world."""
    linear = world_from_sensor[:3, :3]
    if not linear[2, 2]:
        raise ScatrError("the sensor's z axis is level, so a yaw about it gives a box no heading")
    # The inverse of the planar part of `linear`'s inverse, which is its Schur complement.
    planar = linear[:2, :2] - linear[:2, 2:] * linear[2, :2] * (1 / linear[2, 2])
    centres = transform_points(world_from_sensor, boxes[:, :3])
    return _moved(centres, boxes, velocities, planar, _scale(linear))


def _scale(linear: np.ndarray) -> float:
    return math.cbrt(abs(_adjugate(linear)[1]))


def _adjugate(linear: np.ndarray) -> tuple[list[list[float]], float]:
    """Of a matrix [3, 3], with its determinant. For one so small, LAPACK's call costs more than this."""
    (a, b, c), (d, e, f), (g, h, i) = linear.tolist()
    rows = [
        [e * i - f * h, c * h - b * i, b * f - c * e],
        [f * g - d * i, a * i - c * g, c * d - a * f],
        [d * h - e * g, b * g - a * h, a * e - b * d],
    ]
    return rows, a * rows[0][0] + b * rows[1][0] + c * rows[2][0]


def _moved(
    centres: np.ndarray, boxes: np.ndarray, velocities: np.ndarray, planar: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    heading = planar @ np.array([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])])
    yaw = np.arctan2(heading[1], heading[0])
    return np.concatenate([centres, boxes[:, 3:6] * scale, yaw[:, None]], axis=1), velocities @ planar.T


def footprints(boxes: np.ndarray) -> np.ndarray:
    """The corners [..., 4, 2] of boxes [..., 7] from above, counter-clockwise from the front left."""
    cos, sin = np.cos(boxes[..., 6:7]), np.sin(boxes[..., 6:7])
    along = boxes[..., 3:4] * np.array([0.5, -0.5, -0.5, 0.5])
    across = boxes[..., 4:5] * np.array([0.5, 0.5, -0.5, -0.5])
    offsets = np.stack([along * cos - across * sin, along * sin + across * cos], axis=-1)
    return boxes[..., None, :2] + offsets


_GRID = 256  # cells of 1 m a side; the grid wraps around, so it serves any range


def points_in_boxes(points: np.ndarray, boxes: np.ndarray) -> list[np.ndarray]:
    """For each of `boxes` [M, 7], the ascending rows of `points` [N, 3 or more] inside it."""
    corners = footprints(boxes)
    low, high = corners.min(axis=1) - 0.01, corners.max(axis=1) + 0.01
    rows = np.flatnonzero(_in_covered_cells(points, low, high))
    rows = rows[np.argsort(points[rows, 0])]
    x, y, z = np.ascontiguousarray(points.take(rows, axis=0)[:, :3].T)
    slabs = np.searchsorted(x, np.stack([low[:, 0], high[:, 0]], axis=1)).tolist()
    headings = np.stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])], axis=1).tolist()
    inside = []
    for box, (cos, sin), (start, stop) in zip(boxes.tolist(), headings, slabs, strict=True):
        dx, dy = x[start:stop] - box[0], y[start:stop] - box[1]
        mask = np.abs(dx * cos + dy * sin) <= box[3] / 2
        mask &= np.abs(dy * cos - dx * sin) <= box[4] / 2
        mask &= np.abs(z[start:stop] - box[2]) <= box[5] / 2
        inside.append(np.sort(rows[start:stop][mask]))
    return inside


def _in_covered_cells(points: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """bool [N]: a quick first sieve, true at least for the points in the rectangles `low`..`high` [M, 2]."""
    covered = np.zeros((2 * _GRID, 2 * _GRID), bool)
    first = low.astype(np.int64)
    counts = np.minimum(high.astype(np.int64) - first + 1, _GRID)
    for (i, j), (across, along) in zip((first % _GRID).tolist(), counts.tolist(), strict=True):
        covered[i : i + across, j : j + along] = True
    covered = covered.reshape(2, _GRID, 2, _GRID).any(axis=(0, 2))
    with np.errstate(invalid="ignore"):  # a non-finite point lands in some cell, and fails the exact test
        i, j = (points[:, axis].astype(np.int32) & (_GRID - 1) for axis in range(2))
    return covered.take(i * _GRID + j)


def collisions(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """bool [A, B]: whether boxes `a` [A, 7] and `b` [B, 7] overlap, seen from above. NaN overlaps nothing."""
    reach = (np.hypot(a[:, 3], a[:, 4])[:, None] + np.hypot(b[:, 3], b[:, 4])) / 2
    hit = (a[:, None, 0] - b[:, 0]) ** 2 + (a[:, None, 1] - b[:, 1]) ** 2 < reach**2
    i, j = np.nonzero(hit)
    hit[i, j] = ~(_separates(a[i], b[j]) | _separates(b[j], a[i]))
    return hit


def _separates(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """bool [K]: whether a side of each box of `a` [K, 7] has its partner in `b` wholly beyond it."""
    dx, dy = (b[:, :2] - a[:, :2]).T
    cos, sin = np.cos(a[:, 6]), np.sin(a[:, 6])
    parallel, crossed = np.abs(np.cos(b[:, 6] - a[:, 6])), np.abs(np.sin(b[:, 6] - a[:, 6]))
    along = 2 * np.abs(dx * cos + dy * sin) >= a[:, 3] + b[:, 3] * parallel + b[:, 4] * crossed
    across = 2 * np.abs(dy * cos - dx * sin) >= a[:, 4] + b[:, 3] * crossed + b[:, 4] * parallel
    return along | across
