"""Convolution, batch norm and ReLU on channels-last maps. The kernels see a map as [B, Y, X, C]."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from scatr.ops import _native
from scatr.ops.fused import CHANNEL_MULTIPLE, can_bypass, can_fuse
from scatr.ops.fused.linear import linear

Convolution = nn.Conv2d | nn.ConvTranspose2d


def conv_batch_norm_relu_twin(maps: Tensor, conv: Convolution, norm: nn.BatchNorm2d) -> Tensor:
    return norm(conv(maps)).relu_()


def conv_batch_norm_relu(maps: Tensor, conv: Convolution, norm: nn.BatchNorm2d) -> Tensor:
    """[B, I, Y, X] -> [B, O, Y', X']. In training it updates the statistics."""
    if not _can_fuse(maps, conv) or conv.out_channels % CHANNEL_MULTIPLE:
        return conv_batch_norm_relu_twin(maps, conv, norm)
    if (stride := _kernel_stride(maps, conv)) and conv.bias is None:
        out = _Conv3x3.apply(_channels_last(maps), _channels_last(conv.weight), stride)
    else:
        out = _channels_last(conv(maps))
    if not _is_plain_in_training(norm) or out.shape[:3].numel() < 2 or out.dtype is torch.float16:
        return norm(_channels_first(out)).relu_()
    assert norm.num_batches_tracked is not None
    norm.num_batches_tracked.add_(1)
    statistics = norm.running_mean, norm.running_var, norm.momentum, norm.eps
    return _channels_first(_BatchNormRelu.apply(out, norm.weight, norm.bias, *statistics))


def conv_relu_twin(maps: Tensor, conv: Convolution) -> Tensor:
    return conv(maps).relu_()


def conv_relu(maps: Tensor, conv: Convolution) -> Tensor:
    """[B, I, Y, X] -> [B, O, Y', X'], as for a `conv` with its norm folded in."""
    if torch.is_grad_enabled() or conv.bias is None or not _can_fuse(maps, conv):
        return conv_relu_twin(maps, conv)
    if stride := _kernel_stride(maps, conv):
        return _channels_first(_conv3x3(_channels_last(maps), _channels_last(conv.weight), conv.bias, stride))
    if _is_plain(conv, 1):
        return _channels_first(linear(_channels_last(maps), conv.weight.flatten(1), conv.bias, relu=True))
    return conv_relu_twin(maps, conv)


def _can_fuse(maps: Tensor, conv: Convolution) -> bool:
    return can_fuse(maps, narrow=True) and conv.weight.dtype is torch.float32


def _kernel_stride(maps: Tensor, conv: Convolution) -> int | None:
    """The stride, if `_conv3x3` takes this convolution. Strided ones in bf16 are left to PyTorch."""
    if _is_plain(conv, 3):
        return 1
    in_float32 = maps.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    return 2 if in_float32 and _is_plain(conv, 3, stride=2) else None


def _is_plain(conv: Convolution, side: int, stride: int = 1) -> bool:
    """Whether it has this side and stride, and pads by half a side, and its channels are whole vectors."""
    if not can_bypass(conv, nn.Conv2d) or conv.padding_mode != "zeros":
        return False
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
    whole_vectors = not (conv.in_channels % CHANNEL_MULTIPLE or conv.out_channels % CHANNEL_MULTIPLE)
    return whole_vectors and geometry == ((side, side), (stride, stride), (side // 2,) * 2, (1, 1), 1)


def _is_plain_in_training(norm: nn.BatchNorm2d) -> bool:
    """Whether it learns a scale and a shift, and is updating running statistics with a momentum."""
    if not (norm.training and can_bypass(norm, nn.BatchNorm2d)):
        return False
    return norm.affine and norm.track_running_stats and norm.momentum is not None


def _channels_last(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).contiguous()


def _channels_first(maps: Tensor) -> Tensor:
    return maps.permute(0, 3, 1, 2)


def _conv3x3(maps: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    batch, rows, columns, _ = maps.shape
    out = maps.new_empty((batch, -(-rows // stride), -(-columns // stride), weight.shape[0]))
    if stride == 1:
        _native.call("conv3x3", maps, weight, bias, False, out)
    else:
        _native.call("strided_conv", maps, weight, bias, out)
    return out


class _Conv3x3(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(maps, weight)
        ctx.stride = stride
        return _conv3x3(maps, weight, None, stride)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor, None]:
        maps, weight = ctx.saved_tensors
        upstream, of_weight = upstream.contiguous(), torch.empty_like(weight)
        of_maps = torch.empty_like(maps) if ctx.needs_input_grad[0] else None
        if ctx.stride == 1:
            _native.call("conv3x3_weight_gradient", maps, upstream, of_weight)
            if of_maps is not None:
                _native.call("conv3x3", upstream, weight, None, True, of_maps)
        else:
            _native.call("strided_conv_backward", maps, weight, upstream, of_maps, of_weight)
        return of_maps, of_weight, None


class _BatchNormRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor, *statistics: Any) -> Tensor:
        saved, out = weight.new_empty(4, len(weight)), torch.empty_like(maps)
        _native.call("batch_norm_relu", maps, weight, bias, *statistics, saved, out)
        ctx.save_for_backward(maps, saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        maps, saved = ctx.saved_tensors
        gradients = torch.empty_like(maps), saved.new_empty(saved.shape[1]), saved.new_empty(saved.shape[1])
        _native.call("batch_norm_relu_backward", maps, saved, upstream.contiguous(), *gradients)
        return *gradients, None, None, None, None
