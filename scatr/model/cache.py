"""Keeps what is computed from weights alone, for as long as the weights stay the same."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

T = TypeVar("T")

_optimizer_steps = 0


def _count_step(*_: object) -> None:
    global _optimizer_steps
    _optimizer_steps += 1


# Fused optimisers change a weight without raising its version.
register_optimizer_step_post_hook(_count_step)


class InferenceCache(Generic[T]):
    """One value, reused only where no gradient is taken.

    It follows optimiser steps, loading, moves and casts, and any other edit that autograd would notice.
    Like autograd, it does not notice an edit through `.data`.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        # The weights are held too, so that no other tensor can come to lie at their addresses.
        self._entry: tuple[object, T, list[Tensor]] | None = None

    def get(self, compute: Callable[[], T], weights: Iterable[Tensor], *arguments: Hashable) -> T:
        """`compute()`, which must depend on nothing but `weights`, `arguments` and autocast."""
        weights = list(weights)
        # Tensors made in inference mode do not count their edits.
        if torch.is_grad_enabled() or any(weight.is_inference() for weight in weights):
            self.clear()
            return compute()
        states = [(x.data_ptr(), x._version, x.requires_grad and _optimizer_steps) for x in weights]
        key = arguments, autocast_dtype(weights[0]), states
        entry = self._entry
        if entry is None or entry[0] != key:
            entry = self._entry = key, compute(), [weight.detach() for weight in weights]
        return entry[1]


def autocast_dtype(weight: Tensor) -> torch.dtype:
    """The type in which a layer multiplies by `weight` just now."""
    device = weight.device.type
    enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else weight.dtype
