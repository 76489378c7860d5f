"""The model run frame after frame. There is no association step: an ID stays with its query."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from scatr.geometry import boxes_to_world, relative_pose
from scatr.model.file import ModelCard
from scatr.model.network import Scatr
from scatr.model.queries import NO_ID, Predictions, TrackState, decode_boxes
from scatr.model.settings import TrackingSettings
from scatr.ops.threads import share_cores
from scatr.runtime.allocator import expect_large_blocks
from scatr.runtime.device import autocast, is_gpu, to_device
from scatr.tracking.model_step import ModelStep
from scatr.tracks import Tracks

# Frame times jitter, so "one second" must be reached by two frames that are 0.49 s apart.
_SLACK = 0.9
_LARGE_MODEL = 5_000_000  # weights; a smaller model spends too little of its time multiplying to gain by bf16


@dataclass(frozen=True)
class Identities:
    """What is known of N queries."""

    ids: np.ndarray  # int64 [N], or NO_ID
    quiet_seconds: np.ndarray  # [N]: since the query last reached the threshold
    votes: np.ndarray  # [N, K]: class probabilities, summed since the object was first reported
    next_id: int = 0

    @staticmethod
    def blank(classes: int, next_id: int = 0) -> "Identities":
        return Identities(np.empty(0, np.int64), np.empty(0), np.empty((0, classes)), next_id)

    @property
    def classes(self) -> np.ndarray:
        return self.votes.argmax(-1)

    def take(self, index: np.ndarray) -> "Identities":
        return Identities(self.ids[index], self.quiet_seconds[index], self.votes[index], self.next_id)

    def update(self, probabilities: np.ndarray, elapsed: float, settings: TrackingSettings) -> "Identities":
        """The identities of a frame's queries, from `probabilities` [N, K]. Those carried come first.

        A class is a vote over the track's life, so it rarely changes. When it does the object gets a new
        ID, because the benchmark, like most consumers, takes an ID's class to be constant.
        """
        count, carried = len(probabilities), len(self.ids)
        ids, earlier, quiet_seconds = np.full(count, NO_ID), np.zeros(probabilities.shape), np.zeros(count)
        ids[:carried], quiet_seconds[:carried] = self.ids, self.quiet_seconds
        earlier[:carried] = self.votes * (self.ids != NO_ID)[:, None]
        confident = probabilities.max(-1) >= settings.threshold
        votes = earlier + probabilities * confident[:, None]
        quiet_seconds = np.where(confident, 0.0, quiet_seconds + elapsed)
        if settings.retire_after:
            ids[quiet_seconds >= _SLACK * settings.retire_after] = NO_ID
        born = confident & ((ids == NO_ID) | (votes.argmax(-1) != earlier.argmax(-1)))
        next_id = self.next_id + np.count_nonzero(born)
        ids[born] = np.arange(self.next_id, next_id)
        return Identities(ids, quiet_seconds, votes, int(next_id))


@dataclass(frozen=True)
class Frame:
    """The N queries of one frame. The next frame starts from it."""

    world_from_lidar: np.ndarray
    time: float
    continues: bool  # False if the tracks started afresh
    identities: Identities
    carried: np.ndarray  # int64 [T]: the queries that become the next frame's first T


@dataclass(frozen=True)
class QueryFrame(Frame):
    """With what the model made of them."""

    predictions: Predictions  # [N, ...], of the last layer, in the sensor frame and on the CPU
    state: TrackState


def follows(
    card: ModelCard, previous: Frame | None, time: float, classes: int
) -> tuple[float, bool, Identities]:
    """The seconds since `previous`, whether its tracks go on, and what is known of those that do."""
    if previous is None:
        return 0.0, False, Identities.blank(classes)
    # Whole microseconds, so that the size of the timestamps changes no bit.
    elapsed = round(time - previous.time, 6)
    if elapsed > max(card.tracking.max_gap, 2 * card.interval):
        return elapsed, False, Identities.blank(classes, previous.identities.next_id)
    return elapsed, True, previous.identities.take(previous.carried)


class QueryTracker:
    """Runs the model on a frame, and turns its queries into tracks. Each frame comes from the one before."""

    def __init__(self, card: ModelCard, model: Scatr, precision: str = "auto") -> None:
        self.card, self.model, self.device = card, model, next(model.parameters()).device
        gains = is_gpu(self.device) or sum(map(torch.numel, model.parameters())) >= _LARGE_MODEL
        self.precision = "float32" if precision == "auto" and not gains else precision
        self.model_step = ModelStep(model, self.device)
        expect_large_blocks()

    @torch.inference_mode()
    def advance(
        self,
        inputs: Any,
        world_from_lidar: np.ndarray,
        time: float,
        previous: QueryFrame | None,
    ) -> QueryFrame:
        """The frame after `previous`. `inputs` is one frame as the backbone's `input_type` reads it."""
        share_cores()
        elapsed, continues, known = follows(self.card, previous, time, len(self.card.class_names))
        if previous and continues:
            state, motion = (
                previous.state,
                (relative_pose(world_from_lidar, previous.world_from_lidar), elapsed),
            )
        else:
            state, motion = self.model.initial_state(1, 1), (np.eye(4), 0.0)

        batch = to_device(self.model.backbone.collate([inputs]), self.device)
        with autocast(self.device, self.precision):
            predictions, kept, state = self.model_step(batch, *motion, continues, state)
        identities = known.update(predictions.logits.sigmoid().numpy(), elapsed, self.card.tracking)
        return QueryFrame(world_from_lidar, time, continues, identities, kept, predictions, state)

    def tracks(self, frame: QueryFrame) -> Tracks:
        """The confident queries of the tracked classes."""
        settings, classes = self.card.tracking, frame.identities.classes
        objects = self._objects(frame, frame.identities.ids, classes)
        confident = frame.predictions.logits.sigmoid().amax(-1).numpy() >= settings.threshold
        tracked = np.array([name in self.card.tracked_classes for name in self.card.class_names])[classes]
        return _best(objects, np.flatnonzero(confident & tracked), settings.max_objects)

    def detections(self, frame: QueryFrame) -> Tracks:
        """The best queries of all classes, with no threshold and no IDs."""
        classes = frame.predictions.logits.argmax(-1).numpy()
        objects = self._objects(frame, np.full(len(classes), -1), classes)
        return _best(objects, np.arange(len(classes)), self.card.tracking.max_objects)

    def _objects(self, frame: QueryFrame, ids: np.ndarray, classes: np.ndarray) -> Tracks:
        predictions = frame.predictions
        scores = predictions.confidence * predictions.quality[:, 0].sigmoid()
        boxes, velocities = (values.numpy() for values in decode_boxes(predictions.boxes.double()))
        placed = boxes_to_world(frame.world_from_lidar, boxes, velocities)
        return Tracks(ids, np.array(self.card.class_names)[classes], scores.double().numpy(), *placed)


def _best(objects: Tracks, rows: np.ndarray, count: int) -> Tracks:
    return objects[rows[np.argsort(-objects.scores[rows], kind="stable")[:count]]]
