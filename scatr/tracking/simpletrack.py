"""SimpleTrack (Pang et al., 2021) in its 2 Hz nuScenes setting: NMS, a Kalman filter, matching by GIoU."""

from dataclasses import replace

import numpy as np

from scatr.ops.assignment import linear_assignment
from scatr.ops.overlap import generalized_iou, suppress
from scatr.tracking.kalman import join_filters, start_filters
from scatr.tracking.track_lists import join_tracks, no_tracks
from scatr.tracks import Tracks

MIN_SCORE = 0.01
NMS_IOU = 0.1
MAX_COST = 1.5  # of 1 - GIoU
MISSED_SCORE_FACTOR = 0.01


class SimpleTrack:
    """Links the detections of one scene, each class apart. The detector's velocities are not used."""

    def __init__(self) -> None:
        self._tracks = no_tracks()  # as last reported
        self._filters = start_filters(self._tracks.boxes, 0.0)
        self._missed = np.zeros(0, bool)
        self._next_id = 0

    def step(self, detections: Tracks, timestamp: float) -> Tracks:
        """Advance to `timestamp`, in seconds. A track's first miss is reported, at a very low score."""
        detections = _cleaned(detections)
        predicted = replace(self._tracks, boxes=self._filters.predict(timestamp))
        matches = _match(detections, predicted)
        found, new = detections[matches >= 0], detections[matches < 0]
        matched = matches[matches >= 0]
        coasting = ~self._missed
        coasting[matched] = False
        lost = predicted[coasting]

        updated = self._filters.select(matched).update(found.boxes, timestamp)
        parts = [
            replace(found, ids=predicted.ids[matched], boxes=updated.boxes),
            replace(new, ids=self._next_id + np.arange(len(new))),
            replace(lost, scores=lost.scores * MISSED_SCORE_FACTOR),
        ]
        self._tracks = join_tracks(parts)
        self._filters = join_filters(
            updated, start_filters(new.boxes, timestamp), self._filters.select(coasting)
        )
        self._missed = np.arange(len(self._tracks)) >= len(detections)
        self._next_id += len(new)
        return replace(self._tracks, velocities=np.zeros((len(self._tracks), 2)))


def _cleaned(detections: Tracks) -> Tracks:
    """The proper boxes that are confident enough and survive NMS within their class, best first."""
    proper = np.isfinite(detections.boxes).all(axis=1) & (detections.boxes[:, 3:6] > 0).all(axis=1)
    rows = np.flatnonzero(proper & (detections.scores >= MIN_SCORE))
    ranked = detections[rows[np.argsort(-detections.scores[rows], kind="stable")]]
    return ranked[suppress(ranked.boxes, np.unique(ranked.classes, return_inverse=True)[1], NMS_IOU)]


def _match(detections: Tracks, tracks: Tracks) -> np.ndarray:
    """int64 [N]: each detection's track, or -1. Poor pairs take part in the matching and are then dropped."""
    matches = np.full(len(detections), -1)
    for name in set(detections.classes.tolist()) & set(tracks.classes.tolist()):
        rows, cols = np.flatnonzero(detections.classes == name), np.flatnonzero(tracks.classes == name)
        cost = 1 - generalized_iou(detections.boxes[rows], tracks.boxes[cols])
        chosen = linear_assignment(cost[None])[0]
        good = (chosen >= 0) & (cost[np.arange(len(rows)), chosen] <= MAX_COST)
        matches[rows[good]] = cols[chosen[good]]
    return matches
