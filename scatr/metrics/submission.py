"""A tracker's or detector's output for a set of frames."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from scatr.classes import ATTRIBUTES
from scatr.errors import ScatrError, some_of
from scatr.metrics.boxes import Boxes
from scatr.tracks import Tracks

Kind = Literal["tracking", "detection"]

MAX_BOXES_PER_FRAME = 500
LIDAR_ONLY = {
    "use_camera": False,
    "use_lidar": True,
    "use_radar": False,
    "use_map": False,
    "use_external": False,
}

# CenterPoint's rule: an object's attribute when it is still, and when it is faster than this many m/s.
_MOVING_SPEED = 0.2
_STILL_AND_MOVING = {
    "car": ("vehicle.parked", "vehicle.moving"),
    "truck": ("vehicle.parked", "vehicle.moving"),
    "trailer": ("vehicle.parked", "vehicle.moving"),
    "construction_vehicle": ("vehicle.parked", "vehicle.moving"),
    "bus": ("vehicle.stopped", "vehicle.moving"),
    "pedestrian": ("pedestrian.standing", "pedestrian.moving"),
    "motorcycle": ("cycle.without_rider", "cycle.with_rider"),
    "bicycle": ("cycle.without_rider", "cycle.with_rider"),
}


@dataclass(frozen=True)
class Submission:
    """The content of a nuScenes results file. Order matters: the scorer breaks ties by it."""

    kind: Kind
    meta: Mapping[str, Any]
    tokens: tuple[str, ...]  # [F]
    class_names: tuple[str, ...]
    boxes: Boxes  # by frame; `frames` indexes `tokens` and `classes` indexes `class_names`
    source: str = "the submission"  # what messages call it

    def __post_init__(self) -> None:
        finite = np.isfinite(self.boxes.boxes)
        for what, sound in (
            ("centre", finite[:, :3].all(axis=1)),
            ("size", finite[:, 3:6].all(axis=1)),
            ("rotation", finite[:, 6]),
            ("score", np.isfinite(self.boxes.scores)),
        ):
            if not sound.all():
                tokens = name_frames(self.boxes.frames[~sound], self.tokens)
                raise ScatrError(f"{self.source} has a NaN or infinite {what} in sample {tokens}")

    @staticmethod
    def from_frames(
        frames: Mapping[str, Tracks], kind: Kind, meta: Mapping[str, Any] | None = None
    ) -> "Submission":
        """Gather each token's objects. A frame keeps its 500 best, which is all that the benchmark allows.

        IDs stay as given, so the caller keeps them apart within a scene. Detections lose theirs, and gain
        an attribute from their class and speed.
        """
        codes: dict[str, int] = {}
        boxes = Boxes.join(
            [_frame_boxes(f, _best(tracks), codes) for f, tracks in enumerate(frames.values())]
        )
        if kind == "detection":
            boxes = replace(boxes, ids=np.full(len(boxes), -1), attributes=_attributes(boxes, list(codes)))
        return Submission(
            kind, dict(LIDAR_ONLY if meta is None else meta), tuple(frames), tuple(codes), boxes
        )

    def frame(self, token: str) -> Tracks:
        return self.frame_boxes(token).as_tracks(self.class_names)

    def frame_boxes(self, token: str) -> Boxes:
        self.require([token])
        return self.boxes[self._rows[token]]

    def select(self, tokens: Sequence[str]) -> "Submission":
        """Only these frames, in this order."""
        self.require(tokens)
        parts = [self.frame_boxes(token) for token in tokens]
        boxes = Boxes.join([replace(part, frames=np.full(len(part), f)) for f, part in enumerate(parts)])
        return replace(self, tokens=tuple(tokens), boxes=boxes)

    def require(self, tokens: Iterable[str]) -> None:
        """Raise unless every token has an entry."""
        if missing := [token for token in tokens if token not in self._rows]:
            raise ScatrError(
                f"{self.source} lacks {len(missing)} of the samples: {some_of(missing)}. "
                "A sample with no box needs an empty list."
            )

    @cached_property
    def _rows(self) -> dict[str, slice]:
        offsets = self.boxes.offsets(len(self.tokens)).tolist()
        return {token: slice(offsets[f], offsets[f + 1]) for f, token in enumerate(self.tokens)}


def name_frames(frames: np.ndarray, tokens: Sequence[str]) -> str:
    """The first few tokens of these frames, for a message."""
    return some_of(tokens[frame] for frame in np.unique(frames))


def numbered(names: Iterable[Any], codes: dict[Any, int]) -> np.ndarray:
    """Each name's number in `codes`, to which new names are added."""
    return np.array([codes.setdefault(name, len(codes)) for name in names], dtype=np.int64)


def kept_ids(numbers: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """The IDs `names[numbers]` if they all are whole numbers, or else `numbers`."""
    if all(re.fullmatch(r"0|[1-9][0-9]{0,17}", name) for name in names):
        return np.array([int(name) for name in names], np.int64)[numbers]
    return numbers


def _best(tracks: Tracks) -> Tracks:
    return tracks[np.sort(np.argsort(-tracks.scores, kind="stable")[:MAX_BOXES_PER_FRAME])]


def _frame_boxes(frame: int, tracks: Tracks, codes: dict[str, int]) -> Boxes:
    return Boxes(
        frames=np.full(len(tracks), frame),
        ids=tracks.ids.astype(np.int64),
        classes=numbered(tracks.classes.tolist(), codes),
        scores=tracks.scores,
        boxes=tracks.boxes.reshape(-1, 7),
        velocities=tracks.velocities.reshape(-1, 2),
        attributes=np.full(len(tracks), -1),
    )


def _attributes(boxes: Boxes, class_names: Sequence[str]) -> np.ndarray:
    table = np.full((len(class_names), 2), -1)
    for row, name in zip(table, class_names, strict=True):
        if name in _STILL_AND_MOVING:
            row[:] = [ATTRIBUTES.index(attribute) for attribute in _STILL_AND_MOVING[name]]
    moving = np.linalg.norm(boxes.velocities, axis=1) > _MOVING_SPEED
    return table[boxes.classes, moving.astype(int)]
