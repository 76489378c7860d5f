"""The camera backbone of SCATR-C: a ResNet and a feature pyramid over each image."""

import torch
from torch import Tensor, nn

from scatr import ops
from scatr.errors import ScatrError
from scatr.model.backbone import Backbone, ViewBatch
from scatr.model.camera_attention import CameraAttention, CameraPyramid
from scatr.model.image_anchors import ImageAnchors
from scatr.model.layers import conv_block, top_down
from scatr.model.resnet import build_resnet, load_resnet
from scatr.model.settings import ModelSettings
from scatr.ops.attention import MAX_LEVELS

IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


class CameraBackbone(Backbone):
    mean: Tensor
    std: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        width, stages = settings.feature_width, settings.encoder_widths[settings.skipped_stages :]
        self.resnet = build_resnet(settings)
        self.laterals = nn.ModuleList(nn.Conv2d(stage, width, 1) for stage in stages)
        # The heatmap has one linear layer, so the level that it reads needs a rectifier of its own.
        finest = conv_block(width, width) if settings.anchors == "heatmap" else _blend(width)
        self.blends = nn.ModuleList([finest, *(_blend(width) for _ in stages[1:])])
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD), persistent=False)

    def cross_attention(self) -> nn.Module:
        return CameraAttention(self.settings, levels=len(self.laterals))

    def heatmap_anchors(self, groups: int, classes: int) -> ImageAnchors:
        return ImageAnchors(self.settings, groups, classes)

    def pretrained_parts(self) -> list[nn.Module]:
        return [self.resnet]

    def load_pretrained(self, source: str) -> str:
        return load_resnet(source, self.resnet)

    def forward(self, batch: ViewBatch) -> CameraPyramid:
        size, cameras = batch.images.shape[:2]
        if cameras > (most := MAX_LEVELS // len(self.laterals)):
            raise ScatrError(f"this model takes at most {most} cameras, not {cameras}")
        pixels = batch.images.flatten(0, 1).float().sub_(self.mean).div_(self.std)
        stages = self.resnet(pixels.permute(0, 3, 1, 2)).feature_maps
        levels = top_down([lateral(stage) for lateral, stage in zip(self.laterals, stages, strict=True)])
        levels = [blend(level).permute(0, 2, 3, 1) for blend, level in zip(self.blends, levels, strict=True)]

        # To the kernel, each camera's map of each level is one more level.
        shapes = [level.shape[1:3] for level in levels for _ in range(cameras)]
        values = [level.reshape(size, -1, level.shape[-1]) for level in levels]
        sample = ops.SharedValue(torch.cat(values, dim=1).unflatten(-1, (self.settings.heads, -1)), shapes)
        finest = levels[0].unflatten(0, (size, cameras))
        cells, queries = finest.shape[1:4].numel(), self.settings.queries
        if self.settings.anchors == "heatmap" and cells < queries:
            raise ScatrError(
                f"{cameras} image(s) hold {cells} heatmap cells, fewer than the model's {queries} queries: "
                "it needs more cameras, a larger images.size or fewer queries"
            )
        return CameraPyramid(sample, finest, batch.image_from_lidar, batch.up)


def _blend(width: int) -> nn.Module:
    return nn.Conv2d(width, width, 3, padding=1)
