"""Boxes of many frames as columns: the form in which submissions are held and labels are scored."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from scatr.tracks import Tracks


@dataclass(frozen=True)
class Boxes:
    """N boxes in the world frame. Whoever holds them knows the lists that `frames` and `classes` index."""

    frames: np.ndarray  # int64 [N]
    ids: np.ndarray  # int64 [N], -1 for detections
    classes: np.ndarray  # int64 [N]
    scores: np.ndarray  # float64 [N]
    boxes: np.ndarray  # float64 [N, 7], as in `scatr.geometry`
    velocities: np.ndarray  # float64 [N, 2], NaN where unknown
    attributes: np.ndarray  # int64 [N], into `scatr.classes.ATTRIBUTES`, or -1

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, rows: np.ndarray | slice) -> "Boxes":
        return Boxes(*(getattr(self, field.name)[rows] for field in fields(self)))

    @staticmethod
    def join(parts: Sequence["Boxes"]) -> "Boxes":
        whole = np.zeros(0, np.int64)
        none = Boxes(whole, whole, whole, np.zeros(0), np.zeros((0, 7)), np.zeros((0, 2)), whole)
        return Boxes(
            *(
                np.concatenate([getattr(part, field.name) for part in (none, *parts)])
                for field in fields(Boxes)
            )
        )

    @property
    def xy(self) -> np.ndarray:
        return self.boxes[:, :2]

    def offsets(self, frame_count: int) -> np.ndarray:
        """int64 [frame_count + 1]: frame f holds rows offsets[f]:offsets[f + 1]. Needs rows by frame."""
        return np.searchsorted(self.frames, np.arange(frame_count + 1))

    def as_tracks(self, class_names: Sequence[str]) -> Tracks:
        names = np.array(class_names, dtype=str)[self.classes]
        return Tracks(self.ids, names, self.scores, self.boxes, self.velocities)
