"""Working as one of several processes under `torchrun`. Alone, every function here is a no-op."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1
    host_group: "dist.ProcessGroup | None" = None  # for small messages that must not wait for a GPU

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.index :: self.count]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def merge(self, values: dict[str, T]) -> dict[str, T]:
        """The union of every rank's dictionary, on the first rank alone."""
        if self.count == 1:
            return values
        parts: list[dict[str, T]] = [{} for _ in range(self.count)]
        dist.gather_object(values, parts if self.is_first else None, 0, self.host_group)
        return {key: value for part in parts for key, value in part.items()}

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is set on some rank."""
        if self.count == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes, group=self.host_group)
        return votes.bool().tolist()


@contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Ranks()
        return
    patience = timedelta(hours=2)  # the first rank may be building an index while the others wait
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=patience)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=patience))
    finally:
        dist.destroy_process_group()


def mean_over_ranks(value: Tensor) -> Tensor:
    if not dist.is_initialized():
        return value
    total = value / dist.get_world_size()
    dist.all_reduce(total)
    return total
