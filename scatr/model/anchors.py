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


class PeakAnchors(nn.Module):
    """Anchors at the peaks of a dense class heatmap, with the features found there."""

    def __init__(self, settings: ModelSettings, groups: int, classes: int) -> None:
        super().__init__()
        self.count = settings.queries
        self.classify = nn.Linear(settings.feature_width, classes)
        self.embed_cell = nn.Linear(settings.feature_width, settings.width)
        self.embed_classes = nn.Linear(classes, settings.width, bias=False)
        self.features = nn.Parameter(0.1 * torch.randn(groups, 1, settings.width))
        self.shape = nn.Parameter(torch.tensor([-1.0, 0.5, 0.2, 0.5, 0, 0, 0, 0]))  # the state after x and y
        nn.init.constant_(self.classify.bias, PRIOR_LOGIT)

    def queries_at(
        self, cells: Tensor, logits: Tensor, peaks: Tensor, centres: Tensor, groups: int
    ) -> Queries:
        """Features [B, ..., F] and logits [B, ..., K] of the cells `peaks` [B, N], at `centres` [B, N, 2]."""
        boxes = torch.cat([centres, self.shape.expand(*peaks.shape, -1)], dim=-1)
        features = self.embed_cell(take(cells.flatten(1, -2), peaks))
        features = features + self.embed_classes(take(logits.detach().flatten(1, -2), peaks).sigmoid() * 4)
        return Queries(features[:, None] + self.features[:groups], boxes[:, None].expand(-1, groups, -1, -1))


class BevAnchors(PeakAnchors):
    origin: Tensor
    extent: Tensor

    def __init__(self, settings: ModelSettings, groups: int, classes: int) -> None:
        super().__init__(settings, groups, classes)
        self.register_buffer("origin", torch.tensor(settings.point_range[:2]), persistent=False)
        self.register_buffer("extent", torch.tensor(settings.extent[:2]), persistent=False)

    def forward(self, pyramid: BevPyramid, batch: int, groups: int) -> tuple[Queries, Tensor]:
        """-> queries, and heatmap logits [B, Y, X, K]."""
        cells = pyramid.finest.permute(0, 2, 3, 1)
        heatmap = self.classify(cells).float()
        peaks = best_peaks(heatmap.detach()[:, None], self.count)
        columns = cells.shape[2]
        position = torch.stack([peaks % columns, peaks // columns], dim=-1) + 0.5
        centres = self.origin + position * pyramid.cells[0] * self.extent
        return self.queries_at(cells, heatmap, peaks, centres, groups), heatmap


def best_peaks(logits: Tensor, count: int) -> Tensor:
    """[B, maps, Y, X, K] -> [B, count] flat cell indices."""
    best = logits.amax(-1)
    off_peak = best < nn.functional.max_pool2d(best, 3, stride=1, padding=1)
    return (best - OFF_PEAK_PENALTY * off_peak).flatten(1).topk(count).indices
