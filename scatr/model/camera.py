"""The camera backbone of SCATR-C: a ResNet and a feature pyramid over each image."""

import torch
from torch import Tensor, nn

from scatr import ops
from scatr.model.backbone import Backbone, ViewBatch
from scatr.model.camera_attention import CameraAttention, CameraPyramid, project
from scatr.model.layers import conv_block, conv_stages, top_down
from scatr.model.resnet import build_resnet, load_resnet
from scatr.model.settings import ModelSettings

IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


class CameraBackbone(Backbone):
    mean: Tensor
    std: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        width = settings.feature_width
        self.resnet = build_resnet(settings)
        self.laterals = nn.ModuleList(nn.Conv2d(stage, width, 1) for stage in settings.encoder_widths)
        self.blends = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=1) if settings.blend_image_levels else nn.Identity()
            for _ in settings.encoder_widths
        )
        self.lift = GroundPlan(settings) if settings.anchors == "heatmap" else None
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD), persistent=False)

    def cross_attention(self) -> nn.Module:
        return CameraAttention(self.settings, levels=len(self.laterals))

    def pretrained_parts(self) -> list[nn.Module]:
        return [self.resnet]

    def load_pretrained(self, source: str) -> str:
        return load_resnet(source, self.resnet)

    def forward(self, batch: ViewBatch) -> CameraPyramid:
        size, cameras = batch.images.shape[:2]
        pixels = batch.images.flatten(0, 1).float().sub_(self.mean).div_(self.std)
        stages = self.resnet(pixels.permute(0, 3, 1, 2)).feature_maps
        levels = top_down([lateral(stage) for lateral, stage in zip(self.laterals, stages, strict=True)])
        levels = [blend(level).permute(0, 2, 3, 1) for blend, level in zip(self.blends, levels, strict=True)]

        # To the kernel, each camera's map of each level is one more level.
        shapes = [level.shape[1:3] for level in levels for _ in range(cameras)]
        values = [level.reshape(size, -1, level.shape[-1]) for level in levels]
        sample = ops.SharedValue(torch.cat(values, dim=1).unflatten(-1, (self.settings.heads, -1)), shapes)
        if self.lift is None:
            return CameraPyramid(sample, batch.image_from_lidar, None, None)
        plan = self.lift(values[0], shapes[:cameras], batch.image_from_lidar)
        return CameraPyramid(sample, batch.image_from_lidar, plan, self.lift.cells)


class GroundPlan(nn.Module):
    """A BEV map for heatmap anchors: each cell gathers what the cameras see at a few heights above it.

    The paper's model has learned anchors and needs none.
    """

    points: Tensor
    bearings: Tensor
    cells: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, heights = settings.feature_width, torch.tensor(settings.lift_heights)
        columns, rows = self.size = [
            max(round(side / settings.pillar_size), 1) for side in settings.extent[:2]
        ]
        x, y = (
            settings.point_range[axis] + (torch.arange(count) + 0.5) * settings.extent[axis] / count
            for axis, count in enumerate(self.size)
        )
        points = torch.cartesian_prod(y, x, heights).view(rows * columns, -1, 3)[..., [1, 0, 2]]
        # An object smears along the line of sight, so a cell must know which way that runs.
        distance = points[:, 0, :2].norm(dim=-1, keepdim=True).clamp(min=1)
        bearings = torch.cat([points[:, 0, :2] / distance, distance.log() - 3], dim=-1)
        self.register_buffer("points", points, persistent=False)
        self.register_buffer("bearings", bearings, persistent=False)
        self.register_buffer("cells", torch.tensor([[1 / columns, 1 / rows]]), persistent=False)

        self.merge = nn.Linear(len(heights) * width, settings.bev_widths[0])
        self.place = nn.Linear(3, settings.bev_widths[0], bias=False)
        self.stages = conv_stages(settings.bev_widths[0], settings.bev_widths, settings.bev_depths)
        self.laterals = nn.ModuleList(nn.Conv2d(stage, width, 1) for stage in settings.bev_widths)
        self.blend = conv_block(width, width)

    def forward(self, value: Tensor, shapes: list[torch.Size], image_from_lidar: Tensor) -> Tensor:
        """The finest level of all cameras [B, cameras * h * w, F] -> [B, F, Y, X], channels-last."""
        locations, shares = project(self.points.flatten(0, 1)[None], image_from_lidar)
        # Each height is a head, and each camera a level with one point.
        pattern = (len(value), *self.points.shape[:2], len(shapes), 1)
        seen = ops.deformable_attention(
            value[:, :, None], shapes, locations.view(*pattern, 2), shares.view(pattern)
        )
        bev = self.merge(seen)
        bev = (bev + self.place(self.bearings)).relu_().unflatten(1, self.size[::-1]).permute(0, 3, 1, 2)
        levels = []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            bev = stage(bev)
            levels.append(lateral(bev))
        return self.blend(top_down(levels)[0])
