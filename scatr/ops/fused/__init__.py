"""Layers as single kernels, which compute in float32. See docs/kernels/fused.md.

Each stands beside its plain PyTorch twin. That runs instead under a compiler, for whatever the kernel does
not take and, but for the layer norm, on a GPU.
"""

from collections.abc import Sized

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from scatr.ops import _native

CHANNEL_MULTIPLE = 16  # floats in the widest vector
_REAL_TENSORS = Tensor, nn.Parameter  # a fake tensor is another subclass

enabled = True  # False runs the twins everywhere, to compare with them or to try a change in one


def can_fuse(values: Tensor, narrow: bool = False) -> bool:
    """Whether the kernels can read `values`: a real tensor on the CPU, which nothing is tracing.

    It is float32 or, for a kernel that takes `narrow` values, bfloat16.
    """
    return (
        enabled
        and not is_compiling()
        and values.is_cpu
        and (values.dtype is torch.float32 or (narrow and values.dtype is torch.bfloat16))
        and type(values) in _REAL_TENSORS
        and _native.emulated_kernels is None
    )


def can_fuse_on_gpu(values: Tensor) -> bool:
    """Whether the CUDA kernels, or their emulation, can read `values`."""
    return (
        enabled
        and not is_compiling()
        and (values.is_cuda or _native.emulated_kernels is not None)
        and values.dtype in (torch.float32, torch.bfloat16)
    )


def can_bypass(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a kernel may read `module`'s weights and not call it: it is no subclass, and has no hook."""
    return type(module) is kind and not any(hooks_of(module))


def hooks_of(module: nn.Module) -> tuple[Sized, ...]:
    """The tables that hold its hooks, now and later."""
    return module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
