"""Tracking by detection: link any detector's boxes with a classic tracker. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from scatr.data.scene import Scene
from scatr.errors import ScatrError, suggestion
from scatr.metrics.submission import Submission
from scatr.tracking.greedy import GreedyTracker
from scatr.tracking.simpletrack import SimpleTrack
from scatr.tracking.track_lists import frames_by_token
from scatr.tracks import Tracks

BASELINES: dict[str, type[GreedyTracker | SimpleTrack]] = {
    "greedy": GreedyTracker,
    "simpletrack": SimpleTrack,
}


def baseline_named(name: str) -> type[GreedyTracker | SimpleTrack]:
    if name not in BASELINES:
        known = " and ".join(BASELINES)
        raise ScatrError(f"there is no tracker {name!r}, only {known}.{suggestion(name, BASELINES)}")
    return BASELINES[name]


def link_scene(name: str, detections: Sequence[Tracks], times_us: np.ndarray) -> list[Tracks]:
    """The tracks, with IDs from 0, that a fresh tracker makes of F frames of detections at `times_us` [F]."""
    if len(times_us) != len(detections) or np.any(np.diff(times_us) <= 0):
        raise ScatrError(f"{len(detections)} frames of detections need as many timestamps, in rising order")
    tracker = baseline_named(name)()
    return [
        tracker.step(frame, float(time_us - times_us[0]) / 1e6)
        for frame, time_us in zip(detections, times_us, strict=True)
    ]


def link_detections(
    name: str, detections: Submission, scenes: Sequence[Scene], classes: Sequence[str]
) -> Submission:
    """A tracking submission for `scenes`, from the detections of `classes`."""
    detections.require(token for scene in scenes for token in scene.tokens)
    tracked = np.array([name in classes for name in detections.class_names], bool)
    detections = replace(detections, boxes=detections.boxes[tracked[detections.boxes.classes]])
    linked = (
        link_scene(name, [detections.frame(t) for t in scene.tokens], scene.times_us) for scene in scenes
    )
    return Submission.from_frames(frames_by_token(scenes, linked), "tracking", detections.meta)
