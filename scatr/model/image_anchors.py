"""Heatmap anchors for cameras: the peaks of a class heatmap in each image, placed by a predicted depth."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from scatr.model.anchors import PeakAnchors, best_peaks
from scatr.model.camera_attention import CameraPyramid
from scatr.model.queries import Queries, take
from scatr.model.settings import ModelSettings

CAMERA_HEIGHT = 1.5  # metres. It is a unit, not a calibration: the head learns any difference
LEAST_DIP = CAMERA_HEIGHT / 100


class ImageHeatmap(NamedTuple):
    """Cells are counted through each camera's rows in turn."""

    logits: Tensor  # [B, cameras, Y, X, K], high where an object's centre is seen
    placement: Tensor  # [B, cameras * Y * X, 3]: cells to that centre, and log cells on to its foot
    image_from_lidar: Tensor  # [B, cameras, 3, 4]
    up: Tensor  # [B, 3]

    def locate(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """What the cells `index` [B, N] say of their objects -> centres [B, N, 3], and 1 / depth [B, N].

        Depth follows from how far the object's foot dips below the horizon. That length can be seen, so it
        is learned far sooner than a depth in metres, and it holds for any lens.
        """
        _, _, rows, columns, _ = self.logits.shape
        # A pixel's ray is u * of_u + v * of_v + ahead, and starts at the camera's origin.
        inverse = torch.linalg.inv_ex(self.image_from_lidar[..., :3]).inverse
        origins = -(inverse * self.image_from_lidar[..., None, :, 3]).sum(-1, keepdim=True)
        own = take(torch.cat([inverse, origins], dim=-1).flatten(2), index // (rows * columns))
        of_u, of_v, ahead, origin = own.unflatten(-1, (3, 4)).unbind(-1)
        across, down, to_foot = take(self.placement, index)[..., None].unbind(-2)
        u = ((index % columns)[..., None] + 0.5 + across) / columns
        v = ((index // columns % rows)[..., None] + 0.5 + down) / rows
        ray = of_u * u + of_v * v + ahead
        ray_to_foot = ray + of_v * to_foot.clamp(max=5).exp() / rows
        dip = -(ray_to_foot * self.up[:, None]).sum(-1, keepdim=True)
        centres = origin + ray * (CAMERA_HEIGHT / dip.clamp(min=LEAST_DIP))
        return centres, dip[..., 0] / CAMERA_HEIGHT


class ImageAnchors(PeakAnchors):
    def __init__(self, settings: ModelSettings, groups: int, classes: int) -> None:
        super().__init__(settings, groups, classes)
        self.place = nn.Linear(settings.feature_width, 3)
        nn.init.zeros_(self.place.weight)
        nn.init.zeros_(self.place.bias)

    def forward(self, pyramid: CameraPyramid, batch: int, groups: int) -> tuple[Queries, ImageHeatmap]:
        cells = pyramid.finest
        logits, placement = self.classify(cells).float(), self.place(cells).float().flatten(1, 3)
        heatmap = ImageHeatmap(logits, placement, pyramid.image_from_lidar, pyramid.up)
        peaks = best_peaks(logits.detach(), self.count)
        with torch.no_grad():
            centres, _ = heatmap.locate(peaks)
        return self.queries_at(cells, logits, peaks, centres[..., :2], groups), heatmap
