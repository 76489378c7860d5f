"""Where the detection layer's queries come from. Each query group has learned features of its own."""

import torch
from torch import Tensor, nn

from scatr.model.bev import BevPyramid
from scatr.model.boxes import STATE_SIZE
from scatr.model.layers import PRIOR_LOGIT
from scatr.model.queries import Queries, take
from scatr.model.settings import ModelSettings

# A cell beside a higher one competes with its logit lowered by this much, rather than not at all:
# people in a group stand closer together than two peaks can.
OFF_PEAK_PENALTY = 1.5


class LearnedAnchors(nn.Module):
    """The same anchors in every frame. Training moves their centres to k-means centres before it starts."""

    def __init__(self, settings: ModelSettings, groups: int) -> None:
        super().__init__()
        boxes = torch.zeros(settings.queries, STATE_SIZE)
        boxes[:, :3] = torch.tensor(settings.point_range[:3])
        boxes[:, :3] += torch.rand(settings.queries, 3) * torch.tensor(settings.extent)
        boxes[:, 7] = 1
        self.boxes = nn.Parameter(boxes)
        self.features = nn.Parameter(0.1 * torch.randn(groups, settings.queries, settings.width))

    def forward(self, pyramid: object, batch: int, groups: int) -> tuple[Queries, None]:
        features = self.features[:groups].expand(batch, -1, -1, -1)
        return Queries(features, self.boxes.expand(batch, groups, -1, -1)), None


class HeatmapAnchors(nn.Module):
    """Anchors at the peaks of a dense class heatmap, with the features found there."""

    origin: Tensor
    extent: Tensor

    def __init__(self, settings: ModelSettings, groups: int, classes: int) -> None:
        super().__init__()
        self.count = settings.queries
        self.classify = nn.Linear(settings.feature_width, classes)
        self.embed_cell = nn.Linear(settings.feature_width, settings.width)
        self.embed_classes = nn.Linear(classes, settings.width, bias=False)
        self.features = nn.Parameter(0.1 * torch.randn(groups, 1, settings.width))
        self.shape = nn.Parameter(torch.tensor([-1.0, 0.5, 0.2, 0.5, 0, 0, 0, 0]))  # the state after x and y
        self.register_buffer("origin", torch.tensor(settings.point_range[:2]), persistent=False)
        self.register_buffer("extent", torch.tensor(settings.extent[:2]), persistent=False)
        nn.init.constant_(self.classify.bias, PRIOR_LOGIT)

    def forward(self, pyramid: BevPyramid, batch: int, groups: int) -> tuple[Queries, Tensor]:
        """-> queries, and heatmap logits [B, Y, X, K]."""
        cells = pyramid.finest.permute(0, 2, 3, 1)
        heatmap = self.classify(cells).float()
        peaks = self._peaks(heatmap.detach())
        columns = cells.shape[2]
        position = torch.stack([peaks % columns, peaks // columns], dim=-1) + 0.5
        centres = self.origin + position * pyramid.cells[0] * self.extent
        boxes = torch.cat([centres, self.shape.expand(batch, self.count, -1)], dim=-1)
        features = self.embed_cell(take(cells.flatten(1, 2), peaks))
        features = features + self.embed_classes(take(heatmap.detach().flatten(1, 2), peaks).sigmoid() * 4)
        return Queries(
            features[:, None] + self.features[:groups], boxes[:, None].expand(-1, groups, -1, -1)
        ), heatmap

    def _peaks(self, heatmap: Tensor) -> Tensor:
        """[B, Y, X, K] -> [B, N] flat cell indices."""
        best = heatmap.amax(-1)
        off_peak = best < nn.functional.max_pool2d(best[:, None], 3, stride=1, padding=1)[:, 0]
        return (best - OFF_PEAK_PENALTY * off_peak).flatten(1).topk(self.count).indices
