"""Small building blocks."""

import math

from torch import nn

PRIOR_LOGIT = -math.log(99)  # a class starts at a probability of 1%, as focal losses need


def hidden_layers(in_width: int, width: int, depth: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for index in range(depth):
        layers += [nn.Linear(width if index else in_width, width), nn.ReLU(inplace=True), nn.LayerNorm(width)]
    return layers


def conv_block(in_width: int, width: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_width, width, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
    )
