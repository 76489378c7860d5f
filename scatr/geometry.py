"""Rigid transforms and boxes, in numpy and float64.

A box is (x, y, z, length, width, height, yaw): the geometric centre, the size with the length along the
heading, and the heading counter-clockwise from +x. A pose `a_from_b` is a 4 x 4 matrix that takes
points of frame b into frame a. Quaternions are (w, x, y, z).
"""

import numpy as np


def rotation_from_quaternion(quaternion: np.ndarray) -> np.ndarray:
    """[..., 4], of any length -> [..., 3, 3]."""
    unit = quaternion / np.linalg.norm(quaternion, axis=-1, keepdims=True)
    w, x, y, z = np.moveaxis(unit, -1, 0)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def yaw_from_quaternion(quaternion: np.ndarray) -> np.ndarray:
    """[..., 4], of any length -> [...]: the heading of the rotated x axis."""
    w, x, y, z = np.moveaxis(quaternion, -1, 0)
    return np.arctan2(2 * (x * y + z * w), w * w + x * x - y * y - z * z)


def quaternion_from_yaw(yaw: np.ndarray) -> np.ndarray:
    """[...] -> [..., 4]."""
    zero = np.zeros_like(yaw)
    return np.stack([np.cos(yaw / 2), zero, zero, np.sin(yaw / 2)], axis=-1)


def make_pose(translation: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
    """[..., 3] and [..., 4] -> [..., 4, 4]."""
    pose = np.zeros((*translation.shape[:-1], 4, 4))
    pose[..., :3, :3] = rotation_from_quaternion(quaternion)
    pose[..., :3, 3] = translation
    pose[..., 3, 3] = 1
    return pose


def is_rigid(pose: np.ndarray) -> np.ndarray:
    """[..., 4, 4] -> bool [...]: a rotation and a shift, to the precision of a few printed digits."""
    finite = np.isfinite(pose).all((-2, -1))
    pose = np.where(finite[..., None, None], pose, 0)
    rotation = pose[..., :3, :3]
    orthogonal = np.abs(rotation @ rotation.swapaxes(-1, -2) - np.eye(3)).max((-2, -1)) < 0.01
    return (
        orthogonal & (np.linalg.det(rotation) > 0) & (np.abs(pose[..., 3, :] - (0, 0, 0, 1)).max(-1) < 1e-6)
    )


def relative_pose(world_from_a: np.ndarray, world_from_b: np.ndarray) -> np.ndarray:
    """`a_from_b`. The origins are subtracted first, so large world coordinates cost no precision."""
    shifted = world_from_b.copy()
    shifted[..., :3, 3] -= world_from_a[..., :3, 3]
    shifted[..., :3, :] = np.linalg.inv(world_from_a[..., :3, :3]) @ shifted[..., :3, :]
    return shifted


def transform_points(a_from_b: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    """[N, 3] in frame b -> [N, 3] in frame a."""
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
    planar = np.linalg.inv(np.linalg.inv(linear)[:2, :2])
    centres = transform_points(world_from_sensor, boxes[:, :3])
    return _moved(centres, boxes, velocities, planar, _scale(linear))


def _scale(linear: np.ndarray) -> float:
    return float(np.cbrt(abs(np.linalg.det(linear))))


def _moved(
    centres: np.ndarray, boxes: np.ndarray, velocities: np.ndarray, planar: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    heading = planar @ np.stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])])
    yaw = np.arctan2(heading[1], heading[0])
    return np.column_stack([centres, boxes[:, 3:6] * scale, yaw]), velocities @ planar.T


def footprints(boxes: np.ndarray) -> np.ndarray:
    """[..., 7] -> [..., 4, 2]: the corners seen from above, counter-clockwise from the front left."""
    cos, sin = np.cos(boxes[..., 6:7]), np.sin(boxes[..., 6:7])
    along = boxes[..., 3:4] * np.array([0.5, -0.5, -0.5, 0.5])
    across = boxes[..., 4:5] * np.array([0.5, 0.5, -0.5, -0.5])
    offsets = np.stack([along * cos - across * sin, along * sin + across * cos], axis=-1)
    return boxes[..., None, :2] + offsets
