"""The backbone's batch norm settings, and a batch norm as a multiply and an add."""

from torch import Tensor, nn

NORM_EPS, NORM_MOMENTUM = 1e-3, 0.01


def folded(norm: nn.BatchNorm1d | nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The `scale` and `shift`, each [C], with which `norm` in evaluation mode is `x * scale + shift`."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias.addcmul(norm.running_mean, scale, value=-1)
