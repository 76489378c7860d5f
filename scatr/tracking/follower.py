"""The model run frame after frame on its inputs: the core of the `Tracker`, and of validation."""

from dataclasses import dataclass

import numpy as np
import torch

from scatr.data.images import Views
from scatr.device import autocast, to_device
from scatr.geometry import boxes_to_world, relative_pose
from scatr.model.backbone import batch_of
from scatr.model.boxes import decode_boxes
from scatr.model.file import ModelCard
from scatr.model.network import Scatr
from scatr.model.queries import Memory, Motion, Predictions
from scatr.tracking.identities import Identities
from scatr.tracks import Tracks


@dataclass(frozen=True)
class FollowedFrame:
    """The N queries of one frame. The next frame starts from it."""

    world_from_lidar: np.ndarray
    time: float
    continues: bool  # False if the tracks started afresh
    predictions: Predictions  # [N, ...], of the last layer, in the sensor frame and on the CPU
    identities: Identities
    carried: np.ndarray  # int64 [T]: the queries that become the next frame's first T
    memory: Memory


class Follower:
    """Holds no state of its own: each frame is computed from the one before."""

    def __init__(self, card: ModelCard, model: Scatr, precision: str = "float32") -> None:
        self.card, self.model, self.precision = card, model, precision
        self.device = next(model.parameters()).device

    @torch.inference_mode()
    def follow(
        self,
        seen: np.ndarray | Views,
        world_from_lidar: np.ndarray,
        time: float,
        previous: FollowedFrame | None,
    ) -> FollowedFrame:
        """`seen` is points as `merge_sweeps` gives them, or images."""
        known = Identities.blank(len(self.card.class_names), previous.identities.next_id if previous else 0)
        # Whole microseconds, so that the size of the timestamps changes no bit.
        elapsed = round(time - previous.time, 6) if previous else 0.0
        continues = bool(previous) and elapsed <= max(self.card.tracking.max_gap, 2 * self.card.interval)
        if previous and continues:
            memory, known = previous.memory, previous.identities.take(previous.carried)
            motion = self._motion(relative_pose(world_from_lidar, previous.world_from_lidar), elapsed, True)
        else:
            memory, motion = self.model.blank_memory(1, 1), self._motion(np.eye(4), 0.0, False)

        with autocast(self.device, self.precision):
            output = self.model(to_device(batch_of([seen]), self.device), motion, memory)
        carried = output.ranks.topk(self.card.model.track_queries).indices
        predictions = Predictions(*(values[-1, 0, 0].cpu() for values in output.layers))
        identities = known.update(predictions.logits.sigmoid().numpy(), elapsed, self.card.tracking)
        return FollowedFrame(
            world_from_lidar,
            time,
            continues,
            predictions,
            identities,
            carried[0, 0].cpu().numpy(),
            output.remember(carried),
        )

    def tracks(self, frame: FollowedFrame) -> Tracks:
        """The confident queries of the tracked classes."""
        settings = self.card.tracking
        objects = self._objects(frame, frame.identities.ids, frame.identities.classes)
        confident = frame.predictions.logits.sigmoid().numpy().max(-1) >= settings.threshold
        return _best(
            objects[confident & np.isin(objects.classes, self.card.tracked_classes)], settings.max_objects
        )

    def detections(self, frame: FollowedFrame) -> Tracks:
        """The best queries of all classes, with no threshold and no IDs."""
        classes = frame.predictions.logits.argmax(-1).numpy()
        return _best(self._objects(frame, np.full(len(classes), -1), classes), self.card.tracking.max_objects)

    def _objects(self, frame: FollowedFrame, ids: np.ndarray, classes: np.ndarray) -> Tracks:
        predictions = frame.predictions
        scores = predictions.confidence * predictions.quality[:, 0].sigmoid()
        boxes, velocities = (values.numpy() for values in decode_boxes(predictions.boxes.double()))
        return Tracks(
            ids,
            np.array(self.card.class_names)[classes],
            scores.double().numpy(),
            *boxes_to_world(frame.world_from_lidar, boxes, velocities),
        )

    def _motion(self, current_from_previous: np.ndarray, elapsed: float, continues: bool) -> Motion:
        return Motion(
            torch.tensor(current_from_previous[None], dtype=torch.float32, device=self.device),
            torch.tensor([elapsed], device=self.device),
            torch.tensor([continues], device=self.device),
        )


def _best(objects: Tracks, count: int) -> Tracks:
    return objects[np.argsort(-objects.scores, kind="stable")[:count]]
