"""Samples padded into tensors, and the loader that delivers each step's batches."""

import os
import signal
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from scatr.data.clips import ClipStream
from scatr.data.sample import Sample
from scatr.device import to_device
from scatr.errors import ScatrError
from scatr.model.backbone import Seen, batch_of
from scatr.model.boxes import encode_boxes
from scatr.model.queries import Motion
from scatr.training.assignment import NO_ID


class Objects(NamedTuple):
    """The labels of a batch, padded to M."""

    ids: Tensor  # int64 [B, M]; NO_ID for padding
    classes: Tensor  # int64 [B, M]
    boxes: Tensor  # [B, M, 10], as in `scatr.model.boxes`; velocities are NaN where unknown


class Batch(NamedTuple):
    seen: Seen
    motion: Motion
    objects: Objects


def pad_objects(samples: Sequence[Sample]) -> Objects:
    # Whole multiples of 16 keep the shapes few, and never empty.
    size = max(len(sample.ids) for sample in samples) // 16 * 16 + 16
    ids = np.full((len(samples), size), NO_ID, np.int64)
    classes = np.zeros_like(ids)
    boxes = np.ones((*ids.shape, 7), np.float32)
    velocities = np.zeros((*ids.shape, 2), np.float32)
    for row, sample in enumerate(samples):
        used = row, slice(len(sample.ids))
        ids[used], classes[used] = sample.ids, sample.classes
        boxes[used], velocities[used] = sample.boxes, sample.velocities
    states = encode_boxes(torch.from_numpy(boxes), torch.from_numpy(velocities))
    return Objects(torch.from_numpy(ids), torch.from_numpy(classes), states)


def collate(samples: Sequence[Sample]) -> Batch:
    motion = Motion(
        torch.from_numpy(np.stack([sample.current_from_previous for sample in samples])),
        torch.tensor([sample.elapsed for sample in samples], dtype=torch.float32),
        torch.tensor([not sample.starts_clip for sample in samples]),
    )
    return Batch(batch_of([sample.seen for sample in samples]), motion, pad_objects(samples))


class _Steps(Dataset):
    def __init__(self, stream: ClipStream, slots: np.ndarray) -> None:
        self.stream, self.slots = stream, slots

    def __getitem__(self, step: int) -> list[Batch] | Exception:
        try:
            return [collate([self.stream.sample(step, int(slot)) for slot in row]) for row in self.slots]
        except (ScatrError, OSError) as error:
            return error  # raised in a worker, its message would be replaced by a traceback


def load_steps(
    stream: ClipStream, slots: np.ndarray, steps: range, workers: int, device: torch.device
) -> Generator[list[Batch], None, None]:
    """For each of `steps`, one batch per row of `slots` [micro-batches, batch size]."""
    loader = DataLoader(
        _Steps(stream, slots),
        batch_size=None,
        sampler=steps,
        num_workers=min(workers, len(os.sched_getaffinity(0))),
        pin_memory=device.type == "cuda",
        worker_init_fn=_outlive_signals,
    )
    for batches in loader:
        if isinstance(batches, Exception):
            raise batches
        yield to_device(batches, device)


def _outlive_signals(worker: int) -> None:
    """Ctrl-C and Slurm signal every process, but the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
