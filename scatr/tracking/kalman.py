"""SimpleTrack's constant-velocity Kalman filter, for many boxes at once.

The state is a box and its centre's velocity; the box is measured; process and measurement noise are identity
matrices. The 10 x 10 covariance then stays block-diagonal, with one 2 x 2 block repeated for x, y and z and
one variance repeated for size and yaw, so four numbers per box hold all of it.
"""

from typing import NamedTuple

import numpy as np

INITIAL_BOX_VARIANCE = 10.0
INITIAL_VELOCITY_VARIANCE = 10_000.0


class BoxFilters(NamedTuple):
    """N filters, each as it was at its own last measurement."""

    boxes: np.ndarray  # [N, 7]
    velocities: np.ndarray  # [N, 3]
    covariances: np.ndarray  # [N, 4]: of position, position with velocity, velocity, and size or yaw
    times: np.ndarray  # [N], in seconds

    def select(self, rows: np.ndarray) -> "BoxFilters":
        return BoxFilters(*(field[rows] for field in self))

    def predict(self, timestamp: float) -> np.ndarray:
        """[N, 7]: the boxes expected at `timestamp`."""
        boxes = self.boxes.copy()
        boxes[:, :3] += self.velocities * (timestamp - self.times)[:, None]
        return boxes

    def update(self, measured: np.ndarray, timestamp: float) -> "BoxFilters":
        """The filters after seeing the boxes `measured` [N, 7] at `timestamp`."""
        dt = timestamp - self.times
        position, cross, velocity, shape = self.covariances.T
        position = position + dt * (2 * cross + dt * velocity) + 1
        cross = cross + dt * velocity
        velocity, shape = velocity + 1, shape + 1
        position_gain, velocity_gain = position / (position + 1), cross / (position + 1)
        shape_gain = shape / (shape + 1)

        innovation = measured - self.predict(timestamp)
        # Detectors confuse front and back, so the prediction is turned to face the measurement's way.
        innovation[:, 6] = _wrap(innovation[:, 6], np.pi)
        gains = np.repeat(np.column_stack([position_gain, shape_gain]), (3, 4), axis=1)
        boxes = measured - (1 - gains) * innovation
        boxes[:, 6] = _wrap(boxes[:, 6], 2 * np.pi)
        return BoxFilters(
            boxes,
            self.velocities + velocity_gain[:, None] * innovation[:, :3],
            np.column_stack([position_gain, velocity_gain, velocity - velocity_gain * cross, shape_gain]),
            np.full(len(boxes), timestamp),
        )


def start_filters(boxes: np.ndarray, timestamp: float) -> BoxFilters:
    """Filters at rest on `boxes` [N, 7]."""
    count = len(boxes)
    covariance = [INITIAL_BOX_VARIANCE, 0, INITIAL_VELOCITY_VARIANCE, INITIAL_BOX_VARIANCE]
    return BoxFilters(boxes, np.zeros((count, 3)), np.tile(covariance, (count, 1)), np.full(count, timestamp))


def join_filters(*parts: BoxFilters) -> BoxFilters:
    return BoxFilters(*(np.concatenate(fields) for fields in zip(*parts, strict=True)))


def _wrap(angle: np.ndarray, period: float) -> np.ndarray:
    return (angle + period / 2) % period - period / 2
