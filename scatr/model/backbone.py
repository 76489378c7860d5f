"""All that the rest of the model knows of a sensor: what a batch of it is, and what a backbone does."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from scatr.data.images import Views
from scatr.model.anchors import PeakAnchors
from scatr.model.settings import ModelSettings

B = TypeVar("B", bound="Backbone")


class PointBatch(NamedTuple):
    points: Tensor  # float32 [P, 5]: x, y, z, intensity in 0..255, age in seconds
    samples: Tensor  # int32 [P]: the sample that each point belongs to
    size: int  # B


class ViewBatch(NamedTuple):
    images: Tensor  # uint8 [B, cameras, H, W, 3]
    image_from_lidar: Tensor  # float32 [B, cameras, 3, 4], as in `Views`
    up: Tensor  # float32 [B, 3]


Seen = PointBatch | ViewBatch


def batch_of(frames: Sequence[np.ndarray | Views]) -> Seen:
    """Each frame's merged points, or each frame's images."""
    if isinstance(frames[0], Views):
        return ViewBatch(*(torch.from_numpy(np.stack(parts)) for parts in zip(*frames, strict=True)))
    owners = np.repeat(np.arange(len(frames), dtype=np.int32), [len(points) for points in frames])
    merged = frames[0] if len(frames) == 1 else np.concatenate(frames)  # tracking needs no copy
    return PointBatch(torch.from_numpy(merged), torch.from_numpy(owners), len(frames))


class Backbone(nn.Module):
    """Turns a batch into a pyramid of features, and says how queries read that pyramid."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        self.frozen = settings.freeze_backbone and settings.backbone_checkpoint != "none"

    def cross_attention(self) -> nn.Module:
        """A new module: (pyramid, query [B, Q, C], boxes [B, Q, 10]) -> [B, Q, C]."""
        raise NotImplementedError

    def heatmap_anchors(self, groups: int, classes: int) -> PeakAnchors:
        """A new module: (pyramid, batch size, groups) -> the first queries, and the heatmap for its loss."""
        raise NotImplementedError

    def pretrained_parts(self) -> list[nn.Module]:
        """What `backbone_checkpoint` fills, and `freeze_backbone` keeps fixed."""
        return []

    def load_pretrained(self, source: str) -> str:
        """Fill `pretrained_parts` -> a line that says what was loaded."""
        raise NotImplementedError

    def train(self: B, mode: bool = True) -> B:
        super().train(mode)
        for part in self.pretrained_parts() if self.frozen else ():
            part.eval()  # batch norm keeps the checkpoint's statistics too
        return self
