"""A linear layer, with the residual, ReLU and layer norm that follow it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from scatr.ops import _native
from scatr.ops.fused import can_fuse
from scatr.ops.fused.layer_norm import is_plain, layer_norm, layer_norm_twin, takes_kernel

# Above this many weights, bf16 products save more time than autocast's casts and calls lose.
SMALL_LAYER = 128 * 128


def linear_twin(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    relu: bool = False,
    norm: nn.LayerNorm | None = None,
) -> Tensor:
    return layer_norm_twin(F.linear(inputs, weight, bias), norm, None, residual, relu)


def linear(
    inputs: Tensor,  # [..., I]
    weight: Tensor,  # [O, I]
    bias: Tensor | None,  # [O]
    residual: Tensor | None = None,  # [..., O], not broadcast
    relu: bool = False,
    norm: nn.LayerNorm | None = None,
) -> Tensor:
    """Computes `norm(relu(inputs @ weight.T + bias + residual))`.

    The CPU kernel ignores autocast. Its output has the type of the residual, or else of the inputs.
    """
    if not _takes_kernel(inputs, weight) or (norm is not None and not is_plain(norm)):
        if norm is not None and takes_kernel(inputs, norm):
            return layer_norm(F.linear(inputs, weight), norm, bias, residual, relu)
        return linear_twin(inputs, weight, bias, residual, relu, norm)
    inputs, weight = inputs.contiguous(), weight.contiguous()
    residual = None if residual is None else residual.contiguous()
    affine = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    if torch.is_grad_enabled():
        return _Linear.apply(inputs, weight, bias, residual, relu, *affine)
    out = _empty_output(inputs, weight, residual)
    _native.call("linear", inputs, weight, bias, residual, relu, *affine, None, out)
    return out


def lateral_twin(maps: Tensor, weight: Tensor, bias: Tensor | None, coarser: Tensor) -> Tensor:
    with torch.autocast(maps.device.type, enabled=False):  # on a GPU it would make the pyramid float32
        above = F.interpolate(coarser.movedim(-1, 1), size=maps.shape[1:3]).movedim(1, -1)
    return linear(maps, weight, bias, above)


def lateral(maps: Tensor, weight: Tensor, bias: Tensor | None, coarser: Tensor) -> Tensor:
    """`linear` on maps [B, Y, X, I], plus the nearest cell of a `coarser` map [B, Y', X', O]."""
    is_half = maps.shape[1:3] == (2 * coarser.shape[1], 2 * coarser.shape[2])
    if not (is_half and _takes_kernel(maps, weight)):
        return lateral_twin(maps, weight, bias, coarser)
    return linear(maps, weight, bias, coarser)


def _takes_kernel(inputs: Tensor, weight: Tensor) -> bool:
    large = torch.is_autocast_enabled("cpu") and weight.numel() > SMALL_LAYER
    return can_fuse(inputs, narrow=True) and weight.dtype is torch.float32 and not large


def _empty_output(inputs: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor:
    return (inputs if residual is None else residual).new_empty((*inputs.shape[:-1], weight.shape[0]))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        inputs, weight, _, residual, ctx.relu, gain, _, ctx.eps = arguments
        out = _empty_output(inputs, weight, residual)
        hidden = weight.new_empty(out.shape) if gain is not None else out if ctx.relu else None
        _native.call("linear", *arguments, hidden, out)
        ctx.save_for_backward(inputs, weight, gain, hidden)
        ctx.is_lateral = residual is not None and residual.shape != out.shape
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, gain, hidden = ctx.saved_tensors
        needs_input, _, needs_bias, needs_residual, *_ = ctx.needs_input_grad
        upstream = upstream.contiguous()
        of_sum = None if hidden is None else torch.empty_like(upstream)
        of_input = torch.empty_like(inputs) if needs_input else None
        of_bias = weight.new_empty(weight.shape[0]) if needs_bias else None
        of_norm = (None, None) if gain is None else (torch.empty_like(gain), torch.empty_like(gain))
        gradients = of_input, torch.empty_like(weight), of_bias
        saved = inputs, weight, ctx.relu, gain, ctx.eps, hidden
        _native.call("linear_backward", *saved, upstream, of_sum, *gradients, *of_norm)
        of_residual = None if not needs_residual else upstream if of_sum is None else of_sum
        if of_residual is not None and ctx.is_lateral:
            of_residual = F.avg_pool2d(of_residual.movedim(-1, 1), 2, divisor_override=1).movedim(1, -1)
        return *gradients, of_residual, None, *of_norm, None
