"""The points around each box, in its own frame, which the box fitter reads.

On a CPU the sorting and the reading are kernels, in csrc/points/cpu_lookup.cpp.
Shapes: B samples, G query groups, N queries, K points of a query.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from scatr import ops
from scatr.data.sensor import MODEL_HEIGHT_M
from scatr.model.backbones.lidar import PointBatch
from scatr.model.queries import SIZE
from scatr.model.settings import ModelSettings
from scatr.ops import _native
from scatr.ops.fused import can_fuse

CELL = 0.8  # m: the side of the columns by which points are looked up
WINDOW = 9  # columns a side that a query looks at; they are spread out for a long vehicle
MARGIN = 0.9  # m around a box, within which a column's centre must lie
COLUMN_QUOTA = 12  # a column counts as at most this many points, lest a wall take all of a query's K
VOXEL = 0.15  # m: points are first thinned to the means of such voxels
LOWEST, HIGHEST = 0.2, 4.0  # m above the ground
MAX_VOXELS = 65_536  # in a frame
PAIR_LAGS = (1, 2, 3, 5, 8, 12, 15)  # a point is paired with those so many places before it
POINT_TERMS, DIRECTION_TERMS = 8, 8


class PointIndex(NamedTuple):
    """The points that stand above the ground, sorted by column. Shapes do not depend on their number."""

    points: Tensor  # [B * MAX_VOXELS + 1, 4]: x, y, z, age
    starts: Tensor  # int64 [B * Y * X + 1]: each column's first row


class BoxPoints(NamedTuple):
    terms: Tensor  # [B, G, N, K, POINT_TERMS]
    counts: Tensor  # [B, G, N, 1]: how many points the K were drawn from
    directions: Tensor  # [B, G, N, DIRECTION_TERMS]


class PointLookup(nn.Module):
    window: Tensor
    origin: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        self.columns, self.rows = (int(extent / CELL) + 1 for extent in settings.extent[:2])
        self._grid = [*settings.point_range[:2], CELL, self.columns, self.rows]
        steps = torch.arange(WINDOW) - WINDOW // 2.0
        self.register_buffer(
            "window", torch.stack(torch.meshgrid(steps, steps, indexing="xy")).flatten(1), False
        )
        self.register_buffer("origin", torch.tensor(settings.point_range[:2]), persistent=False)

    @torch.no_grad()
    def index(self, batch: PointBatch) -> PointIndex:
        x0, y0, _, x1, y1, _ = self.settings.point_range
        voxels = ops.voxelize(
            batch.points,
            (VOXEL, VOXEL, VOXEL),
            (x0, y0, LOWEST - MODEL_HEIGHT_M, x1, y1, HIGHEST - MODEL_HEIGHT_M),
            batch_index=batch.samples,
            batch_size=batch.size,
            max_voxels=MAX_VOXELS,
        )
        means, size = voxels.features, batch.size * self.rows * self.columns
        points = means.new_zeros(batch.size * MAX_VOXELS + 1, 4)
        if can_fuse(means):
            starts = means.new_empty(size + 1, dtype=torch.int64)
            _native.call("sort_by_column", means, voxels.coords, self._grid, batch.size, points, starts)
            return PointIndex(points, starts)
        columns = self._columns(means[:, 0], means[:, 1], voxels.coords[:, 0])
        points[: len(means)] = means.index_select(0, columns.argsort(stable=True))[:, [0, 1, 2, 4]]
        return PointIndex(points, nn.functional.pad(columns.bincount(minlength=size).cumsum(0), (1, 0)))

    def around(self, index: PointIndex, boxes: Tensor, cos: Tensor, sin: Tensor) -> BoxPoints:
        """Points from the columns near `boxes` [B, G, N, 10], turned back by `cos` and `sin` [..., 1]."""
        if not can_fuse(boxes):
            return self._around_twin(index, boxes, cos, sin)
        shapes = (self.settings.fit_points, POINT_TERMS), (1,), (DIRECTION_TERMS,)
        found = BoxPoints(*(boxes.new_empty(*boxes.shape[:-1], *shape) for shape in shapes))
        given = (values.contiguous() for values in (boxes.flatten(1, 2), cos.flatten(1), sin.flatten(1)))
        outputs = found.terms.flatten(1, 2), found.counts.flatten(1), found.directions.flatten(1, 2)
        _native.call("points_around", *given, *index, self._grid, MARGIN, COLUMN_QUOTA, PAIR_LAGS, *outputs)
        return found

    def _columns(self, x: Tensor, y: Tensor, samples: Tensor) -> Tensor:
        column = ((x - self.origin[0]) / CELL).nan_to_num().clamp(0, self.columns - 1).long()
        row = ((y - self.origin[1]) / CELL).nan_to_num().clamp(0, self.rows - 1).long()
        return (samples * self.rows + row) * self.columns + column

    def _around_twin(self, index: PointIndex, boxes: Tensor, cos: Tensor, sin: Tensor) -> BoxPoints:
        x, y, z = boxes[..., :3].split(1, dim=-1)
        half_length, half_width, _ = (boxes[..., SIZE].clamp(-2, 3).exp() / 2).split(1, dim=-1)
        spacing = ((half_length + MARGIN) / (WINDOW // 2)).clamp(min=CELL)
        dx, dy = self.window[0] * spacing, self.window[1] * spacing  # [B, G, N, WINDOW ** 2]
        near = ((dx * cos + dy * sin).abs() < half_length + MARGIN) & (
            (dy * cos - dx * sin).abs() < half_width + MARGIN
        )
        columns = self._columns(
            x + dx, y + dy, torch.arange(len(boxes), device=x.device)[:, None, None, None]
        )
        starts = index.starts[columns]
        counts = (index.starts[columns + 1] - starts) * near
        quotas = counts.clamp(max=COLUMN_QUOTA).float()
        ends = quotas.cumsum(-1)

        samples = self.settings.fit_points
        along = ends[..., -1:] * ((torch.arange(samples, device=x.device) + 0.5) / samples)
        chosen = torch.searchsorted(ends, along)
        share = 1 - (ends.gather(-1, chosen) - along) / quotas.gather(-1, chosen).clamp(min=1)
        rows = starts.gather(-1, chosen) + (share * 0.999 * counts.gather(-1, chosen)).long()
        px, py, pz, age = index.points.index_select(0, rows.flatten()).T.contiguous().view(4, *rows.shape)

        ahead, left = (px - x) * cos + (py - y) * sin, (py - y) * cos - (px - x) * sin
        beyond = (ahead.abs() - half_length).clamp(-1, 1), (left.abs() - half_width).clamp(-1, 1)
        terms = [ahead, left, pz - z, pz + 1, *beyond, (ahead * left).clamp(-4, 4) / 2, age * 10]
        points = torch.stack(terms, dim=-1)
        return BoxPoints(points, counts.sum(-1, keepdim=True).float(), _directions(points))


def _directions(points: Tensor) -> Tensor:
    """[..., K, 2 or more] -> [..., 8]: the mean direction between pairs of points, near ones and far ones.

    Twice a direction's angle is the same along a line, and four times it on every side of a rectangle. A
    PointNet takes long to learn such means, and with them its heading errors are half as large.
    """
    dx, dy = (
        torch.cat([axis - axis.roll(lag, -1) for lag in PAIR_LAGS], dim=-1)
        for axis in (points[..., 0].contiguous(), points[..., 1].contiguous())
    )
    squared = dx * dx + dy * dy + 1e-6
    cos, sin, gap = (dx * dx - dy * dy) / squared, 2 * dx * dy / squared, squared.sqrt()
    harmonics = cos, sin, cos * cos - sin * sin, 2 * cos * sin
    weights = (
        weight / (weight.sum(-1, keepdim=True) + 0.1) for weight in (gap * (-gap).exp(), gap.clamp(max=2))
    )
    return 4 * torch.stack([(weight * term).sum(-1) for weight in weights for term in harmonics], dim=-1)
