"""The SECOND network on a bird's-eye view, with the part that brings its stages back to full size."""

import torch
from torch import Tensor, nn

from scatr.errors import ScatrError
from scatr.model.layers import ConvNormRelu, Convolution
from scatr.model.norm import NORM_EPS, NORM_MOMENTUM


def _layer(conv: Convolution) -> ConvNormRelu:
    norm = nn.BatchNorm2d(conv.out_channels, eps=NORM_EPS, momentum=NORM_MOMENTUM)
    return ConvNormRelu(conv, norm, names=("conv", "norm"))


def _stage(in_channels: int, width: int, depth: int, stride: int) -> nn.Sequential:
    first = nn.Conv2d(in_channels, width, 3, stride, padding=1, bias=False)
    rest = [nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(depth - 1)]
    return nn.Sequential(*map(_layer, [first, *rest]))


def _upsampling(in_channels: int, width: int, factor: int) -> ConvNormRelu:
    if factor == 1:
        return _layer(nn.Conv2d(in_channels, width, 1, bias=False))
    return _layer(nn.ConvTranspose2d(in_channels, width, factor, stride=factor, bias=False))


class Second(nn.Module):
    """Stage i is `depths[i]` convolutions of `widths[i]` channels at 1 / 2^i of the input's size.

    Each stage's output is brought to `up_width` channels at full size, and these are concatenated.
    """

    def __init__(
        self, in_channels: int, widths: tuple[int, ...], depths: tuple[int, ...], up_width: int
    ) -> None:
        super().__init__()
        if not widths or len(widths) != len(depths) or min(*widths, *depths) < 1:
            raise ScatrError(
                f"the BEV network needs a positive depth for each width, not {depths} for {widths}"
            )
        self.stages = nn.ModuleList(
            _stage(before, width, depth, stride=2 if index else 1)
            for index, (before, width, depth) in enumerate(
                zip((in_channels, *widths), widths, depths, strict=False)
            )
        )
        self.ups = nn.ModuleList(_upsampling(width, up_width, 2**index) for index, width in enumerate(widths))
        self.out_channels = len(widths) * up_width
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, bev: Tensor) -> Tensor:
        """[B, in_channels, Y, X] -> [B, out_channels, Y, X], channels-last."""
        rows, columns = bev.shape[2:]
        bev = bev.contiguous(memory_format=torch.channels_last)
        full_size = []
        for stage, up in zip(self.stages, self.ups, strict=True):
            bev = stage(bev)
            full_size.append(up(bev)[..., :rows, :columns])  # Halving rounds an odd size up.
        return torch.cat(full_size, dim=1)
