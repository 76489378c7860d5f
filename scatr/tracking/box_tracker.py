"""`QueryTracker` for a box model. A frame is so little work that it always runs on the CPU."""

from dataclasses import dataclass

import numpy as np
import torch

from scatr.data.detections import BoxFrame
from scatr.geometry import boxes_to_world, relative_pose
from scatr.model.boxes.decoder import recent_strength
from scatr.model.boxes.fused import FusedOutput, FusedStep
from scatr.model.boxes.network import MIN_CARRIED, BoxScatr
from scatr.model.file import ModelCard
from scatr.model.queries import Predictions
from scatr.tracking.query_tracker import Frame, follows
from scatr.tracks import Tracks

MAX_CARRIED = 2000


@dataclass(frozen=True)
class BoxQueryFrame(Frame):
    """With what the model made of them, and each one's score and class."""

    output: FusedOutput
    scores: np.ndarray  # float64 [N], in 0..1
    class_names: tuple[str, ...]

    @property
    def predictions(self) -> Predictions:
        logits, boxes = torch.from_numpy(self.output.logits), torch.from_numpy(self.output.reported)
        return Predictions(logits[:, None], boxes, boxes[:, :0])


class BoxQueryTracker:
    """Carries as many queries as are confident enough, and reports them under the detector's class names."""

    def __init__(self, card: ModelCard, model: BoxScatr) -> None:
        self.card, self.model, self.device = card, model, next(model.parameters()).device
        self._step = FusedStep(model)
        self._no_tracks = np.zeros((0, model.carried_width), np.float32), np.zeros((0, 10), np.float32)

    def advance(
        self, inputs: BoxFrame, world_from_lidar: np.ndarray, time: float, previous: BoxQueryFrame | None
    ) -> BoxQueryFrame:
        elapsed, continues, known = follows(self.card, previous, time, classes=1)
        if previous and continues:
            features, boxes = (values.take(previous.carried, axis=0) for values in previous.output[:2])
            motion = relative_pose(world_from_lidar, previous.world_from_lidar)
            output = self._step(inputs, features, boxes, motion, elapsed)
        else:
            output = self._step(inputs, *self._no_tracks, np.eye(4), 0.0)
        confidence = (1 + np.tanh(output.logits.astype(np.float64) / 2)) / 2
        (carried,) = (confidence >= MIN_CARRIED).nonzero()
        if len(carried) > MAX_CARRIED:
            carried = np.sort(np.argsort(-confidence)[:MAX_CARRIED])
        # Among the many tracks that are all but certain, those that the detector likes best rank first.
        scores = confidence * (1 + recent_strength(output.features[:, self.card.model.width :])) / 2
        identities = known.update(scores[:, None], elapsed, self.card.tracking)
        return BoxQueryFrame(
            world_from_lidar, time, continues, identities, carried, output, scores, inputs.class_names
        )

    def tracks(self, frame: BoxQueryFrame) -> Tracks:
        """The queries whose score reaches the threshold."""
        return self._best(frame, frame.identities.ids, self.card.tracking.threshold)

    def detections(self, frame: BoxQueryFrame) -> Tracks:
        return self._best(frame, np.full_like(frame.identities.ids, -1), 0.0)

    def _best(self, frame: BoxQueryFrame, ids: np.ndarray, threshold: float) -> Tracks:
        count = min(np.count_nonzero(frame.scores >= threshold), self.card.tracking.max_objects)
        rows = (-frame.scores).argsort(kind="stable")[:count]
        states = frame.output.reported.take(rows, axis=0).astype(np.float64)
        boxes = np.concatenate(
            [states[:, :3], np.exp(states[:, 3:6]), np.arctan2(states[:, 6:7], states[:, 7:8])], axis=1
        )
        placed = boxes_to_world(frame.world_from_lidar, boxes, states[:, 8:])
        classes = np.array(frame.class_names, str)[frame.output.features[rows, -1].astype(np.int64)]
        return Tracks(ids[rows], classes, frame.scores[rows], *placed)
