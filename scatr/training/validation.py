"""Validation: the official scores, and the paper's measures of what the queries do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scatr.data import Scene
from scatr.data.sampling.targets import frame_targets, training_labels
from scatr.metrics import DetectionScores, Submission, TrackingScores, score_detection, score_tracking
from scatr.model.queries import NO_ID, Predictions, encode_boxes
from scatr.runtime.distributed import Distributed
from scatr.tracking.scenes import track_scenes
from scatr.tracking.tracker import Tracker
from scatr.tracks import Boxes, positions
from scatr.training.assignment import matching_cost, second_chance_assignment
from scatr.training.config import Config
from scatr.training.settings import LossSettings, TrainSettings


@dataclass(frozen=True)
class Validation:
    """A model's tracks on the validation scenes, and their scores."""

    tracks: Submission
    tracking: TrackingScores
    detection: DetectionScores
    queries: dict[str, float]  # the `QueryMeasures`, matched freely and then as the authors take them

    def summary(self) -> dict[str, Any]:
        """The tracking scores, with the headline detection scores and the query measures added."""
        detection = self.detection.summary()
        return (
            self.tracking.full_summary()
            | {key: detection[key] for key in ("mean_ap", "nd_score")}
            | self.queries
        )

    def figures(self) -> dict[str, float]:
        return {
            "AMOTA": self.tracking.summary()["amota"],
            "mAP": self.detection.summary()["mean_ap"],
            **self.queries,
        }


class QueryMeasures:
    """What the last layer's queries do along one scene, whose first frame is not counted.

    Newborn and track confidence are the mean confidence of the queries that get newborn and known objects.
    Track-query recall is the share of known objects that keep their query. There are two ways to take them.
    Matched freely, an object is known if it was in the previous frame. As the paper's authors take them, the
    assignment is that of training, and an object is known if a carried query holds its ID.
    """

    NAMES = ("newborn_confidence", "track_confidence", "track_query_recall")

    def __init__(self, rules: TrainSettings | None = None) -> None:
        """With `rules`, the measures are the authors'."""
        self.rules = rules
        self.totals = np.zeros((3, 2))  # a sum and a count for each of NAMES
        self.slot_of_id: dict[int, int] | None = None  # where each known object's query is now, or -1

    def add(self, ids: np.ndarray, cost: Tensor, confidence: np.ndarray, carried: np.ndarray) -> None:
        """One frame: objects `ids` [M], the `cost` [M, N] of each query, and the queries [T] that go on."""
        objects = self._assign(ids, cost, len(carried))
        queries = np.flatnonzero(objects >= 0)
        ids = ids[objects[queries]]
        if self.slot_of_id is not None:
            known = np.isin(ids, list(self.slot_of_id))
            same = np.array([self.slot_of_id[id_] for id_ in ids[known]]) == queries[known]
            tracked = queries[known][same] if self.rules else queries[known]
            samples = confidence[queries[~known]], confidence[tracked], same
            self.totals += [(values.sum(), len(values)) for values in samples]
        pairs = zip(ids.tolist(), positions(queries.tolist(), carried.tolist()).tolist(), strict=True)
        self.slot_of_id = {id_: slot for id_, slot in pairs if slot >= 0 or not self.rules}

    def _assign(self, ids: np.ndarray, cost: Tensor, track_queries: int) -> np.ndarray:
        """Each query's object [N], or -1."""
        if not cost.shape[1]:  # a box model has no query until its detector reports something
            return np.empty(0, np.int64)
        held, is_proposal = torch.full(cost.shape[1:], NO_ID), torch.ones(cost.shape[1], dtype=torch.bool)
        if self.rules and self.rules.follow_ids and self.slot_of_id is not None:
            held[list(self.slot_of_id.values())] = torch.tensor(list(self.slot_of_id), dtype=torch.int64)
            is_proposal[:track_queries] = False
        second_chance = bool(self.rules and self.rules.second_chance)
        return second_chance_assignment(cost, torch.tensor(ids), held, is_proposal, second_chance).numpy()


def validate(
    tracker: Tracker,
    scenes: list[Scene],
    config: Config,
    distributed: Distributed,
    after_frame: Callable[[], None],
) -> Validation | None:
    """Every rank tracks its share of the scenes; the first one scores them all."""
    measures = {
        scene.name: (QueryMeasures(), QueryMeasures(config.train)) for scene in distributed.shard(scenes)
    }
    card = tracker.card
    labels = {
        scene.name: training_labels(scene, card.class_names, config.clips)
        for scene in distributed.shard(scenes)
    }

    def measure(scene: Scene, frame: int) -> None:
        state = tracker.frame
        assert state is not None
        targets = frame_targets(labels[scene.name], frame, state.world_from_lidar, card.model.point_range)
        cost = _cost(state.predictions, targets, config.loss)
        for each in measures[scene.name]:
            each.add(targets.ids, cost, state.predictions.confidence.numpy(), state.carried)
        after_frame()

    results = track_scenes(tracker, scenes, distributed, keep_detections=True, after_frame=measure)
    totals = distributed.merge(
        {name: np.vstack([each.totals for each in both]) for name, both in measures.items()}
    )
    if results is None or results.detections is None:
        return None
    sums, counts = np.sum([totals[scene.name] for scene in scenes], axis=0).T
    names = [prefix + name for prefix in ("", "authors_") for name in QueryMeasures.NAMES]
    return Validation(
        results.tracks,
        score_tracking(results.tracks, scenes),
        score_detection(results.detections, scenes),
        dict(zip(names, (sums / np.maximum(counts, 1)).tolist(), strict=True)),
    )


def _cost(predictions: Predictions, targets: Boxes, weights: LossSettings) -> Tensor:
    states = encode_boxes(torch.from_numpy(targets.boxes), torch.from_numpy(targets.velocities)).float()
    logits, boxes, classes = predictions.logits, predictions.boxes, torch.from_numpy(targets.classes)
    classes = classes.clamp(max=logits.shape[-1] - 1)  # a box model has one logit
    return matching_cost(logits, boxes, classes, states, weights.classes, weights.boxes)
