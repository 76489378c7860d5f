"""Small building blocks."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import cast

from torch import Tensor, nn
from torch.nn import functional as F

from scatr.model.cache import InferenceCache, autocast_dtype
from scatr.model.norm import folded

Convolution = nn.Conv2d | nn.ConvTranspose2d

PRIOR_LOGIT = -math.log(99)  # a class starts at a probability of 1%, as focal losses need


def hidden_layers(in_width: int, width: int, depth: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for index in range(depth):
        layers += [nn.Linear(width if index else in_width, width), nn.ReLU(inplace=True), nn.LayerNorm(width)]
    return layers


class ConvNormRelu(nn.Sequential):
    """Convolution, batch norm and ReLU. At inference the norm is folded into the weights, once."""

    def __init__(self, conv: Convolution, norm: nn.BatchNorm2d, names: tuple[str, str] = ("0", "1")) -> None:
        """`names` are those of the two parts in a model file."""
        super().__init__(OrderedDict(zip(names, (conv, norm), strict=True)))
        self.cache: InferenceCache[tuple[Tensor, Tensor]] = InferenceCache()

    @property
    def parts(self) -> tuple[Convolution, nn.BatchNorm2d]:
        return cast(tuple[Convolution, nn.BatchNorm2d], tuple(self))

    def forward(self, bev: Tensor) -> Tensor:
        conv, norm = self.parts
        if norm.training:
            self.cache.clear()
            return norm(conv(bev)).relu_()
        weight, shift = self.cache.get(self._fold, [conv.weight, *norm.parameters(), *norm.buffers()])
        convolve = F.conv_transpose2d if conv.transposed else F.conv2d
        return convolve(bev, weight, shift, conv.stride, cast(tuple[int, int], conv.padding)).relu_()

    def _fold(self) -> tuple[Tensor, Tensor]:
        conv, norm = self.parts
        scale, shift = folded(norm)
        weight = conv.weight * (scale[:, None, None] if conv.transposed else scale[:, None, None, None])
        return weight.to(autocast_dtype(weight)), shift.to(autocast_dtype(weight))


def conv_block(in_width: int, width: int, kernel: int = 3, stride: int = 1) -> ConvNormRelu:
    conv = nn.Conv2d(in_width, width, kernel, stride, padding=kernel // 2, bias=False)
    return ConvNormRelu(conv, nn.BatchNorm2d(width))


def conv_stages(in_width: int, widths: Sequence[int], depths: Sequence[int]) -> nn.ModuleList:
    """Each stage after the first halves the map."""
    stages = nn.ModuleList()
    for index, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        first = conv_block(in_width, width, stride=2 if index else 1)
        stages.append(nn.Sequential(first, *(conv_block(width, width) for _ in range(depth - 1))))
        in_width = width
    return stages


def top_down(levels: list[Tensor]) -> list[Tensor]:
    """A feature pyramid: add each level, in place, to the finer one before it."""
    for fine, coarse in reversed(list(pairwise(levels))):
        fine += F.interpolate(coarse, size=fine.shape[2:])
    return levels
