"""Small building blocks of networks and of losses."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import cast

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from scatr.ops.fused.conv import Convolution, conv_batch_norm_relu, conv_relu
from scatr.ops.fused.layer_norm import layer_norm
from scatr.ops.fused.linear import lateral, linear

NORM_EPS, NORM_MOMENTUM = 1e-3, 0.01  # of SECOND's batch norms


def folded(norm: nn.BatchNorm1d | nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The `scale` and `shift`, each [C], with which `norm` in evaluation mode is `x * scale + shift`."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias.addcmul(norm.running_mean, scale, value=-1)


PRIOR_LOGIT = -math.log(99)  # a class starts at a probability of 1%, as focal losses need
ALPHA = 0.25  # of the focal loss (Lin et al., 2017), whose gamma is 2


class Linear(nn.Linear):
    """`nn.Linear`, which also takes what follows it, since kernels do all of that in one pass."""

    def forward(
        self,
        inputs: Tensor,
        residual: Tensor | None = None,
        relu: bool = False,
        norm: nn.LayerNorm | None = None,
    ) -> Tensor:
        """Computes `norm(relu(self(inputs) + residual))`."""
        return linear(inputs, self.weight, self.bias, residual, relu, norm)


class HiddenLayers(nn.Sequential):
    """A linear layer, a ReLU and a layer norm, `depth` times."""

    def __init__(self, in_width: int, width: int, depth: int) -> None:
        super().__init__()
        for index in range(depth):
            self.extend([Linear(width if index else in_width, width), nn.ReLU(), nn.LayerNorm(width)])

    def forward(self, features: Tensor) -> Tensor:
        parts = list(self)
        for layer, norm in zip(parts[::3], parts[2::3], strict=True):
            features = layer(features, relu=True, norm=norm)
        return features


def add_and_norm(
    layer: nn.Module, inputs: Tensor, dropout: nn.Dropout, residual: Tensor, norm: nn.LayerNorm
) -> Tensor:
    """The end of a transformer block: `norm(residual + dropout(layer(inputs)))`, for a `Linear` layer."""
    if dropout.training and dropout.p:
        return layer_norm(dropout(layer(inputs)), norm, residual=residual)
    return layer(inputs, residual, norm=norm)


class Lateral(nn.Conv2d):
    """A feature pyramid's 1 x 1 convolution, to which the coarser level is added."""

    def __init__(self, in_width: int, width: int) -> None:
        super().__init__(in_width, width, 1)

    def forward(self, maps: Tensor, coarser: Tensor | None = None) -> Tensor:
        layer = maps.movedim(1, -1), self.weight.flatten(1), self.bias
        return (linear(*layer) if coarser is None else lateral(*layer, coarser.movedim(1, -1))).movedim(-1, 1)


class ConvNormRelu(nn.Sequential):
    """Convolution, batch norm and ReLU."""

    def __init__(self, conv: Convolution, norm: nn.BatchNorm2d, names: tuple[str, str] = ("0", "1")) -> None:
        """`names` are those of the two parts in a model file."""
        super().__init__(OrderedDict(zip(names, (conv, norm), strict=True)))

    @property
    def parts(self) -> tuple[Convolution, nn.BatchNorm2d]:
        return cast(tuple[Convolution, nn.BatchNorm2d], tuple(self))

    def forward(self, bev: Tensor) -> Tensor:
        conv, norm = self.parts
        return (
            conv_relu(bev, conv) if isinstance(norm, nn.Identity) else conv_batch_norm_relu(bev, conv, norm)
        )

    def fold(self) -> None:
        """Merge the norm into the convolution, for `Scatr.fold`."""
        conv, norm = self.parts
        self[0], self[1] = fuse_conv_bn_eval(conv, norm, conv.transposed), nn.Identity()


Wrap = Callable[[Convolution], ConvNormRelu]


def conv_norm_relu(conv: Convolution) -> ConvNormRelu:
    return ConvNormRelu(conv, nn.BatchNorm2d(conv.out_channels))


def conv_block(in_width: int, width: int, stride: int = 1, wrap: Wrap = conv_norm_relu) -> ConvNormRelu:
    """A 3 x 3 convolution, to which `wrap` adds the norm and ReLU."""
    return wrap(nn.Conv2d(in_width, width, 3, stride, padding=1, bias=False))


def conv_stages(
    in_width: int,
    widths: Sequence[int],
    depths: Sequence[int],
    wrap: Wrap = conv_norm_relu,
    first_stride: int = 1,
) -> nn.ModuleList:
    """Stage i is `depths[i]` blocks of `widths[i]` channels. Each stage after the first halves the map."""
    stages = nn.ModuleList()
    for index, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        first = conv_block(in_width, width, 2 if index else first_stride, wrap)
        stages.append(nn.Sequential(first, *(conv_block(width, width, 1, wrap) for _ in range(depth - 1))))
        in_width = width
    return stages


def top_down(laterals: nn.ModuleList, stages: Sequence[Tensor]) -> list[Tensor]:
    """A feature pyramid from the outputs of a network's stages, each through its `Lateral`; finest first."""
    levels: list[Tensor] = []
    for layer, stage in reversed(list(zip(laterals, stages, strict=True))):
        levels.insert(0, layer(stage, *levels[:1]))
    return levels


def focal_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The focal loss of each logit if its target is 1, and if it is 0."""
    log_yes = F.logsigmoid(logits)
    yes = log_yes.exp()
    return -ALPHA * (1 - yes).square() * log_yes, (1 - ALPHA) * yes.square() * (logits - log_yes)


def xavier(*layers: nn.Module, gain: float = 1.0) -> None:
    """Start linear `layers` again, with Xavier's uniform weights and no bias."""
    for layer in cast(Sequence[nn.Linear], layers):
        nn.init.xavier_uniform_(layer.weight, gain)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
