"""Sparse 3D convolution over a neighbour map, in float32, bfloat16 or float16, with sums in float32.

V: input voxels, W: output voxels, K: taps, I and O: channels. Weights are [O, z, y, x, I], as in spconv 2.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from scatr.errors import ScatrError
from scatr.ops import _native
from scatr.ops._library import register
from scatr.ops.sparse_maps import NeighbourMap, transposed

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CHANNEL_MULTIPLE = 16  # kChannelMultiple in csrc/sparse/sizes.h
_MOST_PARTIAL_SUMS = 2**22


def sparse_conv(features: Tensor, weight: Tensor, neighbours: NeighbourMap) -> Tensor:
    """[V, I] -> [W, O], in the features' dtype or autocast's."""
    return _conv_op(*_operands(features, weight, neighbours), neighbours.inputs, neighbours.submanifold)


def sparse_conv_norm_relu(
    features: Tensor, weight: Tensor, neighbours: NeighbourMap, norm: nn.BatchNorm1d, residual: Tensor | None
) -> Tensor:
    """`relu(norm(sparse_conv(...)) + residual)` in one kernel, on running statistics. No gradient."""
    statistics = [norm.weight, norm.bias, norm.running_mean, norm.running_var]
    with torch.no_grad():
        features, weight = _operands(features, weight, neighbours)
        return _conv_norm_relu_op(features, weight, neighbours.inputs, statistics, norm.eps, residual)


def _operands(features: Tensor, weight: Tensor, neighbours: NeighbourMap) -> tuple[Tensor, Tensor]:
    """The features and the weight [O, K, I], checked, in the dtype to multiply in."""
    device = features.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else features.dtype
    if dtype not in _DTYPES:
        raise ScatrError(f"sparse convolution takes float32, bfloat16 or float16, not {dtype}")
    taps, voxels = neighbours.inputs.shape[0], neighbours.input_count
    if features.ndim != 2 or weight.shape[4:] != features.shape[1:] or math.prod(weight.shape[1:4]) != taps:
        shapes = f"features {list(features.shape)} and a weight {list(weight.shape)}"
        raise ScatrError(f"{shapes} must be [V, I] and [O, z, y, x, I], with the map's {taps} taps")
    if features.shape[0] != voxels:
        raise ScatrError(f"the map is of {voxels} voxels, but the features are of {features.shape[0]}")
    return features.to(dtype), weight.flatten(1, 3).to(dtype)


def _kernel_dtype(features: Tensor) -> torch.dtype:
    """The CPU multiplies in float32 whatever it is given."""
    return features.dtype if _native.uses_cuda_kernels(features) else torch.float32


def _padded(tensor: Tensor, dtype: torch.dtype, rows_too: bool = False) -> Tensor:
    """`tensor` as the kernels read it: contiguous, aligned, and with whole vectors of channels."""
    extra_columns = -tensor.shape[-1] % _CHANNEL_MULTIPLE
    extra_rows = -tensor.shape[0] % _CHANNEL_MULTIPLE if rows_too else 0
    if extra_columns or extra_rows:
        tensor = F.pad(tensor, (0, extra_columns, 0, 0, 0, extra_rows) if rows_too else (0, extra_columns))
    tensor = tensor.to(dtype).contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _conv(features: Tensor, weight: Tensor, inputs: Tensor, submanifold: bool) -> Tensor:
    return _convolve(features, weight, inputs)


def _conv_norm_relu(
    features: Tensor,
    weight: Tensor,
    inputs: Tensor,
    norm: Sequence[Tensor],
    eps: float,
    residual: Tensor | None,
) -> Tensor:
    return _convolve(features, weight, inputs, [_padded(x, torch.float32) for x in norm], eps, residual)


def _convolve(
    features: Tensor,  # [V, I]
    weight: Tensor,  # [O, K, I]
    inputs: Tensor,  # [K, W]
    norm: Sequence[Tensor | None] = (None,) * 4,  # Weight, bias, mean and variance.
    eps: float = 0.0,
    residual: Tensor | None = None,  # [W, O]
) -> Tensor:
    dtype, channels = _kernel_dtype(features), weight.shape[0]
    weight = _padded(weight, dtype, rows_too=True)
    residual = None if residual is None else _padded(residual, dtype)
    out = weight.new_empty(inputs.shape[1], weight.shape[0])
    _native.call(
        "sparse_conv", _padded(features, dtype), inputs.contiguous(), weight, *norm, eps, residual, out
    )
    if out.shape[1] == channels:
        return out.to(features.dtype)
    return features.new_empty(len(out), channels).copy_(out[:, :channels])


def _empty_output(features: Tensor, weight: Tensor, inputs: Tensor, *rest: Any) -> Tensor:
    return features.new_empty(inputs.shape[1], weight.shape[0])


def _weight_gradient(features: Tensor, grad_out: Tensor, inputs: Tensor) -> Tensor:
    dtype, (taps, outputs) = _kernel_dtype(features), inputs.shape
    left, right = _padded(features, dtype), _padded(grad_out, dtype)
    shape = right.shape[1], taps, left.shape[1]
    # The outputs are summed in splits. Their number depends on shapes alone, so the bits do too.
    least_outputs = 1024 if _native.uses_cuda_kernels(features) else 4096
    splits = max(1, min(outputs // least_outputs, _MOST_PARTIAL_SUMS // math.prod(shape)))
    partial = left.new_empty(splits, *shape, dtype=torch.float32)
    _native.call("sparse_conv_weight_gradient", left, inputs.contiguous(), right, partial)
    total = partial[0, : grad_out.shape[1], :, : features.shape[1]]
    return _empty_weight(features, grad_out, inputs).copy_(total)


def _empty_weight(features: Tensor, grad_out: Tensor, inputs: Tensor) -> Tensor:
    return features.new_empty(grad_out.shape[1], inputs.shape[0], features.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.submanifold = inputs
    ctx.save_for_backward(*tensors)


@once_differentiable
def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    features, weight, inputs = ctx.saved_tensors
    grad_features = grad_weight = None
    if ctx.needs_input_grad[0]:
        if ctx.submanifold:  # If a is b's neighbour under one tap, b is a's under the opposite tap.
            grad_features = _conv_op(grad_out, weight.flip(1).transpose(0, 2), inputs, True)
        else:
            grad_features = _conv_op(
                grad_out, weight.transpose(0, 2), transposed(inputs, features.shape[0]), False
            )
    if ctx.needs_input_grad[1]:
        grad_weight = _weight_gradient_op(features, grad_out, inputs)
    return grad_features, grad_weight, None, None


_OPERANDS = "Tensor features, Tensor weight, Tensor inputs"
_conv_op = register("sparse_conv", f"({_OPERANDS}, bool submanifold) -> Tensor", _conv, _empty_output)
_conv_norm_relu_op = register(
    "sparse_conv_norm_relu",
    f"({_OPERANDS}, Tensor[] norm, float eps, Tensor? residual) -> Tensor",
    _conv_norm_relu,
    _empty_output,
)
_weight_gradient_op = register(
    "sparse_conv_weight_gradient",
    "(Tensor features, Tensor grad_out, Tensor inputs) -> Tensor",
    _weight_gradient,
    _empty_weight,
)
torch.library.register_autograd(_conv_op, _backward, setup_context=_save)
