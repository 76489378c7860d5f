"""Validation: the official scores, and the paper's measures of what the queries do."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from scatr import ops
from scatr.data import Scene
from scatr.geometry import boxes_to_sensor
from scatr.metrics import DetectionScores, Submission, TrackingScores, score_detection, score_tracking
from scatr.model.boxes import encode_boxes
from scatr.model.file import ModelCard
from scatr.model.queries import Predictions
from scatr.ranks import Ranks
from scatr.tracking.follower import FollowedFrame
from scatr.tracking.scenes import track_scenes
from scatr.tracking.tracker import Tracker
from scatr.training.batch import Objects
from scatr.training.losses import matching_cost
from scatr.training.settings import LossSettings


@dataclass(frozen=True)
class Validation:
    tracks: Submission
    tracking: TrackingScores
    detection: DetectionScores
    queries: dict[str, float]  # as `QueryMeasures.means`

    def summary(self) -> dict[str, Any]:
        """The devkit's tracking summary, with the headline detection scores and the query measures added."""
        detection = self.detection.summary()
        return {
            **self.tracking.summary(),
            **{key: detection[key] for key in ("mean_ap", "nd_score")},
            **self.queries,
        }

    def figures(self) -> dict[str, float]:
        return {
            "AMOTA": self.tracking.summary()["amota"],
            "mAP": self.detection.summary()["mean_ap"],
            **self.queries,
        }


class QueryMeasures:
    """With the last layer matched freely to the labels that hold points:

    - newborn and track confidence: the mean confidence of the queries matched to objects that were absent
      from, or present in, the previous frame (a scene's first frame is not counted);
    - track-query recall: the share of the latter matched to the same query as in the previous frame.
    """

    NAMES = ("newborn_confidence", "track_confidence", "track_query_recall")

    def __init__(self) -> None:
        self.totals = np.zeros((3, 2))  # a sum and a count for each of NAMES
        self.slot_of_id: dict[int, int] | None = None  # where each object's query is now; -1 if not carried

    def add(self, ids: np.ndarray, queries: np.ndarray, confidence: np.ndarray, carried: np.ndarray) -> None:
        """One frame: objects `ids` [M] are matched to `queries` [M], of which `carried` [T] go on."""
        if self.slot_of_id is not None:
            present = np.isin(ids, list(self.slot_of_id))
            same = np.array([self.slot_of_id[id_] for id_ in ids[present]]) == queries[present]
            samples = confidence[queries[~present]], confidence[queries[present]], same
            self.totals += [(values.sum(), len(values)) for values in samples]
        slots = np.full(len(confidence), -1)
        slots[carried] = np.arange(len(carried))
        self.slot_of_id = dict(zip(ids.tolist(), slots[queries].tolist(), strict=True))

    @classmethod
    def means(cls, totals: np.ndarray) -> dict[str, float]:
        return {
            name: float(total / max(count, 1)) for name, (total, count) in zip(cls.NAMES, totals, strict=True)
        }


def validate(
    tracker: Tracker,
    scenes: list[Scene],
    weights: LossSettings,
    ranks: Ranks,
    after_frame: Callable[[], None],
) -> Validation | None:
    """Every rank tracks its share of the scenes; the first one scores them all."""
    measures: dict[str, QueryMeasures] = defaultdict(QueryMeasures)

    def measure(scene: Scene, frame: int) -> None:
        followed = tracker.frame
        assert followed is not None
        ids, queries = _match_freely(followed, tracker.card, scene, frame, weights)
        measures[scene.name].add(ids, queries, followed.predictions.confidence.numpy(), followed.carried)
        after_frame()

    results = track_scenes(tracker, scenes, ranks, with_detections=True, after_frame=measure)
    totals = ranks.merge({name: scene.totals for name, scene in measures.items()})
    if results is None or results.detections is None:
        return None
    return Validation(
        results.tracks,
        score_tracking(results.tracks, scenes),
        score_detection(results.detections, scenes),
        QueryMeasures.means(np.sum([totals[scene.name] for scene in scenes], axis=0)),
    )


def _match_freely(
    followed: FollowedFrame, card: ModelCard, scene: Scene, frame: int, weights: LossSettings
) -> tuple[np.ndarray, np.ndarray]:
    """-> the IDs of the frame's objects that have a query, and those queries."""
    labels = scene.require_labels()
    rows = labels.rows(frame)
    boxes, velocities = boxes_to_sensor(
        followed.world_from_lidar, labels.boxes[rows], labels.velocities[rows]
    )
    classes, bounds = scene.classes_among(card.class_names)[rows], card.model.point_range
    inside = ((boxes[:, :2] >= bounds[:2]) & (boxes[:, :2] < bounds[3:5])).all(1)
    used = inside & (classes >= 0) & (labels.lidar_points[rows] != 0)

    ids = labels.ids[rows][used]
    states = encode_boxes(torch.from_numpy(boxes[used]), torch.from_numpy(velocities[used])).float()
    objects = Objects(torch.tensor(ids)[None], torch.from_numpy(classes[used])[None], states[None])
    cost = matching_cost(
        Predictions(*(values[None, None, None] for values in followed.predictions)), objects, weights
    )
    queries = ops.linear_assignment(cost[0, 0])[0].numpy()
    return ids[queries >= 0], queries[queries >= 0]
