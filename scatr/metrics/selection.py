"""Which labels and which submitted boxes are scored: the filters that both tasks share."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scatr.classes import DETECTION_CLASSES, tracked_among
from scatr.data.scene import Scene
from scatr.errors import ScatrError, some_of, suggestion
from scatr.metrics.boxes import Boxes
from scatr.metrics.submission import MAX_BOXES_PER_FRAME, Kind, Submission, name_frames

log = logging.getLogger(__name__)

_SHORT_RANGES_M = {"pedestrian": 40, "motorcycle": 40, "bicycle": 40, "traffic_cone": 30, "barrier": 30}
_RACKED_CLASSES = ("bicycle", "motorcycle")


def class_range_m(name: str) -> int:
    """How far from the vehicle a class is scored."""
    return _SHORT_RANGES_M.get(name.casefold(), 50)


def all_tokens(scenes: Sequence[Scene]) -> list[str]:
    return [token for scene in scenes for token in scene.tokens]


def shared_config(class_names: Sequence[str]) -> dict[str, Any]:
    """The part of a summary's "cfg" that is the same for both tasks."""
    return {
        "class_range": {name: class_range_m(name) for name in class_names},
        "dist_fcn": "center_distance",
        "dist_th_tp": 2.0,
        "min_recall": 0.1,
        "max_boxes_per_sample": MAX_BOXES_PER_FRAME,
    }


@dataclass(frozen=True)
class Timeline:
    """The F frames of all scored scenes, end to end."""

    scenes: np.ndarray  # int64 [F]: each frame's scene
    times_us: np.ndarray  # int64 [F]
    ego_xy: np.ndarray  # float64 [F, 2]

    def __len__(self) -> int:
        return len(self.scenes)

    def ranges_m(self, boxes: Boxes) -> np.ndarray:
        return np.linalg.norm(boxes.xy - self.ego_xy[boxes.frames], axis=1)


@dataclass(frozen=True)
class Selection:
    """What is scored. In both sets `frames` indexes `timeline`, and `classes` indexes `class_names`."""

    class_names: tuple[str, ...]
    timeline: Timeline
    labels: Boxes  # by frame
    results: Boxes  # in the submission's order


def select(submission: Submission, scenes: Sequence[Scene], kind: Kind) -> Selection:
    """Apply the benchmark's filters. Samples of the submission that are in none of `scenes` are left out."""
    if not scenes:
        raise ScatrError("there is no scene to score")
    if kind == "tracking" and submission.kind != kind and len(submission.boxes):
        raise ScatrError(f"{submission.source} holds detections, which have no IDs to score as tracks")
    names = _scored_classes(scenes, kind)
    timeline = Timeline(
        scenes=np.repeat(np.arange(len(scenes)), [len(scene) for scene in scenes]),
        times_us=np.concatenate([scene.times_us for scene in scenes]),
        ego_xy=np.concatenate([scene.ego_positions[:, :2] for scene in scenes]),
    )
    starts = np.searchsorted(timeline.scenes, np.arange(len(scenes)))
    labels = Boxes.join([_labels(scene, start, names) for scene, start in zip(scenes, starts, strict=True)])
    ranges_m = np.array([class_range_m(name) for name in names])
    racked = np.isin(names, _RACKED_CLASSES)

    def scored(boxes: Boxes) -> Boxes:
        keep = timeline.ranges_m(boxes) < ranges_m[boxes.classes]
        cycles = np.flatnonzero(keep & racked[boxes.classes])
        keep[cycles] = ~_in_racks(boxes[cycles], scenes, starts)
        return boxes[keep]

    return Selection(names, timeline, scored(labels), scored(_results(submission, scenes, names)))


def _has_nuscenes_classes(scenes: Sequence[Scene]) -> bool:
    return all(set(scene.class_names) == set(DETECTION_CLASSES) for scene in scenes)


def _scored_classes(scenes: Sequence[Scene], kind: Kind) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name for scene in scenes for name in scene.class_names))
    return tracked_among(names) if kind == "tracking" else names


def _positions(items: Sequence[str], among: Sequence[str]) -> np.ndarray:
    """int64 [len(items)]: where each is in `among`, or -1."""
    position = {name: index for index, name in enumerate(among)}
    return np.array([position.get(item, -1) for item in items], dtype=np.int64)


def _labels(scene: Scene, first_frame: int, names: Sequence[str]) -> Boxes:
    labels = scene.labels
    if labels is None:
        raise ScatrError(f"{scene.name} has no labels to score against")
    boxes = Boxes(
        frames=labels.frames + first_frame,
        ids=labels.ids,
        classes=scene.classes_among(names),
        scores=np.ones(len(labels.ids)),
        boxes=labels.boxes,
        velocities=labels.velocities,
        attributes=labels.attributes,
    )
    return boxes[(boxes.classes >= 0) & (labels.lidar_points + labels.radar_points != 0)]


def _results(submission: Submission, scenes: Sequence[Scene], names: Sequence[str]) -> Boxes:
    tokens = all_tokens(scenes)
    submission.require(tokens)
    frames = _positions(submission.tokens, tokens)
    counts = np.bincount(submission.boxes.frames, minlength=len(frames))
    if len(crowded := np.flatnonzero((counts > MAX_BOXES_PER_FRAME) & (frames >= 0))):
        raise ScatrError(
            f"{submission.source} has more than {MAX_BOXES_PER_FRAME} boxes, the benchmark's limit, "
            f"in sample {name_frames(crowded, submission.tokens)}"
        )
    if not _has_nuscenes_classes(scenes):  # a model's "car" is the user's "Car"
        spellings = {name.casefold(): name for name in names}
        respelt = tuple(spellings.get(name.casefold(), name) for name in submission.class_names)
        submission = replace(submission, class_names=respelt)
    _report_other_classes(submission, scenes, names)
    boxes = submission.boxes
    boxes = replace(
        boxes, frames=frames[boxes.frames], classes=_positions(submission.class_names, names)[boxes.classes]
    )
    return boxes[(boxes.frames >= 0) & (boxes.classes >= 0)]


def _report_other_classes(submission: Submission, scenes: Sequence[Scene], names: Sequence[str]) -> None:
    """On nuScenes a strange name is a mistake. Other labels may just lack a class that the model knows."""
    others = [name for name in submission.class_names if name not in names]
    unknown = [name for name in others if name not in DETECTION_CLASSES]
    if unknown and _has_nuscenes_classes(scenes):
        hint = suggestion(unknown[0].lower(), names)
        raise ScatrError(f"{submission.source} has {unknown[0]!r}, which is not a nuScenes class.{hint}")
    if others:
        log.warning("Ignoring boxes of %s: the scored classes are %s", some_of(others), some_of(names, 10))


def _in_racks(cycles: Boxes, scenes: Sequence[Scene], starts: np.ndarray) -> np.ndarray:
    """bool [N]: whose centre is inside, or on the boundary of, a bicycle rack of its frame."""
    inside = np.zeros(len(cycles), bool)
    for scene, start in zip(scenes, starts, strict=True):
        if (racks := scene.racks) is None:
            continue
        for frame, pose, size in zip(racks.frames + start, racks.world_from_rack, racks.sizes, strict=True):
            rows = np.flatnonzero(cycles.frames == frame)
            in_rack_frame = (cycles.boxes[rows, :3] - pose[:3, 3]) @ pose[:3, :3]
            inside[rows] |= (abs(in_rack_frame) <= size / 2).all(axis=1)
    return inside
