"""The LiDAR backbones: points in, BEV pyramid out."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from scatr import ops
from scatr.model.bev import BevAttention, BevPyramid, PyramidPacker
from scatr.model.layers import conv_block
from scatr.model.second import Second
from scatr.model.settings import ModelSettings
from scatr.model.sparse_encoder import SparseEncoder


class PointBatch(NamedTuple):
    points: Tensor  # float32 [P, 5]: x, y, z, intensity in 0..255, age in seconds
    samples: Tensor  # int32 [P]: the sample that each point belongs to
    size: int  # B


class LidarBackbone(nn.Module):
    """What both backbones share. A backbone also says how queries read its features."""

    def __init__(self, settings: ModelSettings, levels: int) -> None:
        super().__init__()
        self.settings = settings
        self.levels = levels
        self.pack = PyramidPacker(settings)

    def cross_attention(self) -> nn.Module:
        return BevAttention(self.settings, self.levels)

    def voxelize(self, batch: PointBatch) -> "ops.Voxels":
        return ops.voxelize(
            batch.points,
            self.settings.voxel_size,
            self.settings.point_range,
            batch_index=batch.samples,
            batch_size=batch.size,
            max_points=self.settings.max_voxel_points or None,
            max_voxels=self.settings.max_voxels[0 if self.training else 1] or None,
        )


class PillarEncoder(nn.Module):
    """A small network on each voxel mean, and the maximum over each pillar.

    Working on voxel means rather than on points keeps the cost nearly flat in the number of sweeps.
    """

    origin: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        layers: list[nn.Module] = []
        for in_width, width in pairwise((8, *settings.encoder_widths)):
            layers += [nn.Linear(in_width, width), nn.ReLU(inplace=True)]
        self.network = nn.Sequential(*layers[:-1])  # the last ReLU commutes with the maximum
        self.register_buffer("origin", torch.tensor(settings.point_range[:2]), persistent=False)

    def forward(self, voxels: "ops.Voxels") -> Tensor:
        side, means = self.settings.pillar_size, voxels.features
        pillars = ops.voxelize(
            means[:, :3].contiguous(),
            (side, side, self.settings.extent[2]),
            self.settings.point_range,
            batch_index=voxels.coords[:, 0],
            batch_size=voxels.batch_size,
        )
        cell = (means[:, :2] - self.origin) / side
        described = torch.cat(  # each term scaled to about one
            [
                (cell - cell.floor() - 0.5) * 3,
                means[:, 2:3] + 1,
                means[:, 3:4].clamp(min=0).sqrt() / 4 - 1,
                means[:, 4:5] * 10,
                means[:, :2] / 30,
                voxels.counts[:, None].float().log(),
            ],
            dim=1,
        )
        # oneDNN compiles and keeps a bf16 kernel for every new shape, so give it few.
        padded = nn.functional.pad(described, (0, 0, 0, -len(described) % 2048))
        pooled = ops.voxel_max(self.network(padded)[: len(described)], pillars).relu()
        return ops.to_bev(pooled, pillars.coords, pillars.batch_size, pillars.grid)


class PillarBackbone(LidarBackbone):
    """Pillars, stages of convolutions, and a top-down pyramid."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings, levels=len(settings.bev_widths))
        self.encoder = PillarEncoder(settings)
        self.stages = nn.ModuleList()
        in_width = settings.encoder_widths[-1]
        for index, (width, depth) in enumerate(zip(settings.bev_widths, settings.bev_depths, strict=True)):
            first = conv_block(in_width, width, stride=2 if index else 1)
            self.stages.append(nn.Sequential(first, *(conv_block(width, width) for _ in range(depth - 1))))
            in_width = width
        self.laterals = nn.ModuleList(
            nn.Conv2d(width, settings.feature_width, 1) for width in settings.bev_widths
        )
        self.blend = conv_block(settings.feature_width, settings.feature_width)

    def forward(self, batch: PointBatch) -> BevPyramid:
        bev = self.encoder(self.voxelize(batch))
        levels = []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            bev = stage(bev)
            levels.append(lateral(bev))
        for fine, coarse in reversed(list(pairwise(levels))):
            fine += nn.functional.interpolate(coarse, size=fine.shape[2:])
        return self.pack([self.blend(levels[0]), *levels[1:]])


class SparseBackbone(LidarBackbone):
    """The paper's: sparse 3D convolutions, the SECOND network, and a neck of three levels."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings, levels=3)
        x, y, z = (
            round(extent / size) for extent, size in zip(settings.extent, settings.voxel_size, strict=True)
        )
        width = settings.feature_width
        self.encoder = SparseEncoder(5, settings.encoder_widths, (z, y, x))
        self.second = Second(self.encoder.out_channels, settings.bev_widths, settings.bev_depths, width)
        self.neck = nn.ModuleList(
            [
                nn.Sequential(conv_block(self.second.out_channels, width), conv_block(width, width)),
                conv_block(width, width, stride=2),
                conv_block(width, width, stride=2),
            ]
        )
        self.frozen = settings.freeze_backbone and settings.backbone_checkpoint != "none"
        self.encoder.requires_grad_(not self.frozen)
        self.second.requires_grad_(not self.frozen)

    def train(self, mode: bool = True) -> "SparseBackbone":
        super().train(mode)
        if self.frozen:  # batch norm keeps the checkpoint's statistics too
            self.encoder.eval()
            self.second.eval()
        return self

    def forward(self, batch: PointBatch) -> BevPyramid:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.frozen):
            bev = self.second(self.encoder(self.voxelize(batch)))
        levels = []
        for block in self.neck:
            bev = block(bev)
            levels.append(bev)
        return self.pack(levels)
