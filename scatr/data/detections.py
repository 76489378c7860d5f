"""A detector's boxes as a model's input: in the sensor frame, with scores made comparable.

What a score says depends on the detector, so each frame also carries what the stream has shown of it so far.
Those cues are worked out in csrc/boxes/cpu_detections.cpp.
"""

from typing import NamedTuple

import numpy as np

from scatr.errors import ScatrError
from scatr.geometry import inverse_pose
from scatr.ops import _native
from scatr.tracks import Tracks, numbered

CUES, CONTEXT = 4, 9
MAX_BOXES = 2000  # in a frame; the work grows with the square


class BoxFrame(NamedTuple):
    """One frame's N detections, in the sensor frame."""

    states: np.ndarray  # float32 [N, 10], as in `scatr.model.queries`; unknown velocities are NaN
    cues: np.ndarray  # float32 [N, CUES]: the score as a logit, in its range, and over its floor and mean
    classes: np.ndarray  # int64 [N], into `class_names`
    context: np.ndarray  # float32 [CONTEXT]: the stream's view, reach and scores so far
    class_names: tuple[str, ...]  # in a stream this only grows


class DetectorStatistics(NamedTuple):
    """What a stream's frames have shown of its detector."""

    class_names: tuple[str, ...] = ()
    numbers: np.ndarray = np.array([np.inf, -np.inf, 0, 1, *[0] * 6])  # the kernel's `Statistics`
    places: np.ndarray = np.empty((0, 3))  # x, y and class of the last frame's boxes

    def observe(
        self, detections: Tracks, world_from_lidar: np.ndarray
    ) -> tuple["DetectorStatistics", BoxFrame]:
        """The statistics after one frame's detections, in the world frame, and the model's input."""
        if len(detections) > MAX_BOXES:
            raise ScatrError(f"a frame has {len(detections):,} detections; the limit is {MAX_BOXES:,}")
        codes = {name: code for code, name in enumerate(self.class_names)}
        classes = numbered(detections.classes.tolist(), codes)
        count = len(classes)
        after = DetectorStatistics((*codes,), self.numbers.copy(), np.empty((count, 3)))
        states, cues = np.empty((count, 10), np.float32), np.empty((count, CUES), np.float32)
        context, pose = np.empty(CONTEXT, np.float32), inverse_pose(world_from_lidar)
        columns = detections.boxes, detections.velocities, detections.scores
        given = (np.ascontiguousarray(values, np.float64) for values in columns)
        outputs = after.numbers, after.places, states, cues, context
        _native.call("observe_detections", *given, classes, pose, self.places, *outputs)
        return after, BoxFrame(states, cues, classes, context, after.class_names)


def checked_detections(
    boxes: np.ndarray, classes: np.ndarray, scores: np.ndarray, velocities: np.ndarray | None
) -> Tracks:
    """A caller's arrays as detections. Classes may be names or whole numbers, which become text."""
    count = len(boxes) if boxes.ndim else 0
    velocities = np.full((count, 2), np.nan) if velocities is None else velocities
    given = {
        "boxes": (boxes, (count, 7)),
        "scores": (scores, (count,)),
        "velocities": (velocities, (count, 2)),
    }
    for name, (values, shape) in given.items():
        if values.dtype.kind not in "fiu" or (values.shape != shape and (count or values.size)):
            raise ScatrError(f"{name} must be numbers {list(shape)}, not {values.dtype} {list(values.shape)}")
    if classes.shape != (count,):
        raise ScatrError(
            f"classes must name each of the {count} boxes, but have the shape {list(classes.shape)}"
        )
    boxes, scores, velocities = (values.reshape(shape).astype(np.float64) for values, shape in given.values())
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise ScatrError("a box or a score is NaN or infinite")
    if (boxes[:, 3:6] < 0).any():
        raise ScatrError("a size is negative: a box is x, y, z, length, width, height, yaw")
    return Tracks(np.full(count, -1), classes.astype(str), scores, boxes, velocities)


def moved_states(states: np.ndarray, a_from_b: np.ndarray) -> np.ndarray:
    """Box states [N, 10] of frame b in frame a, which may be scaled and mirrored."""
    moved = np.empty(states.shape, np.float32)
    _native.call("move_states", states, np.ascontiguousarray(a_from_b, np.float64), moved)
    return moved
