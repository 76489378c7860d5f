"""Denoising queries: noisy copies of the labels, whose assignment is known without matching.

Each query group has D denoising groups of E queries: up to E / 2 positives, then as many negatives.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from scatr.model.boxes import CENTRE, STATE_SIZE
from scatr.model.queries import NoisyQueries, Queries, take
from scatr.training.assignment import NO_ID, first_true
from scatr.training.batch import Objects
from scatr.training.settings import LossSettings

POSITION_NOISE = 2.0  # metres
OTHER_NOISE = 0.5


class NoisyLabels(NamedTuple):
    ids: Tensor  # int64 [B, G, D * E]: the object that a positive copies, else NO_ID
    present: Tensor  # bool [B, G, D * E]; False for padding


class NoisyMemory(NamedTuple):
    """The denoising groups that one frame leaves to the next."""

    queries: Queries
    labels: NoisyLabels


class Denoiser:
    def __init__(self, settings: LossSettings, query_groups: int) -> None:
        self.query_groups = query_groups
        self.boxes = settings.denoising_boxes
        self.groups = math.ceil(settings.denoising_groups / query_groups)
        carried_groups = min(math.ceil(settings.carried_denoising_groups / query_groups), self.groups)
        self.carried = carried_groups * 2 * self.boxes

    def blank_memory(self, like: Queries) -> NoisyMemory:
        queries = Queries(*(part.new_zeros(*part.shape[:2], self.carried, part.shape[3]) for part in like))
        ids = queries.boxes.new_full(queries.boxes.shape[:-1], NO_ID, dtype=torch.int64)
        return NoisyMemory(queries, NoisyLabels(ids, ids != NO_ID))

    def draw(
        self, objects: Objects, memory: NoisyMemory, continues: Tensor
    ) -> tuple[NoisyQueries, NoisyLabels, NoisyLabels]:
        """-> the queries, their labels in the detection layer, and their labels in the track layers."""
        boxes, fresh = self._copies(objects)
        merged = NoisyLabels(
            *(
                torch.cat(
                    [
                        torch.where(continues[:, None, None], old, new[..., : self.carried]),
                        new[..., self.carried :],
                    ],
                    dim=-1,
                )
                for old, new in zip(memory.labels, fresh, strict=True)
            )
        )
        present = merged.present.unflatten(-1, (self.groups, -1))
        return NoisyQueries(boxes, present, memory.queries), fresh, merged

    def remember(self, queries: Queries, labels: NoisyLabels) -> NoisyMemory:
        """Keep the last groups of the noisy `queries`, which are the freshest."""
        start = labels.ids.shape[-1] - self.carried
        return NoisyMemory(queries.part(start).detach(), NoisyLabels(*(part[..., start:] for part in labels)))

    def _copies(self, objects: Objects) -> tuple[Tensor, NoisyLabels]:
        spare = max(self.boxes - objects.ids.shape[1], 0)
        ids = torch.nn.functional.pad(objects.ids, (0, spare), value=NO_ID)[:, None, None]
        states = torch.nn.functional.pad(objects.boxes.nan_to_num(0.0), (0, 0, 0, spare))[:, None, None]
        shape = (len(ids), self.query_groups, self.groups, ids.shape[-1])
        chosen = (torch.rand(shape, device=ids.device) + (ids != NO_ID)).topk(self.boxes).indices
        ids, states = ids.expand(shape).gather(-1, chosen), take(states.expand(*shape, STATE_SIZE), chosen)

        near = torch.rand_like(states) * 2 - 1
        far = torch.rand_like(states) * 2 - 1
        noise = torch.cat([near, far + far.sign()], dim=-2) * OTHER_NOISE
        noise[..., CENTRE] *= POSITION_NOISE / OTHER_NOISE
        labels = NoisyLabels(
            torch.cat([ids, torch.full_like(ids, NO_ID)], dim=-1).flatten(2),
            (ids != NO_ID).repeat(1, 1, 1, 2).flatten(2),
        )
        return (states.repeat(1, 1, 1, 2, 1) + noise).flatten(2, 3), labels


def objects_of_ids(ids: Tensor, objects: Objects) -> Tensor:
    """ids [..., B, G, N] -> the same shape: the object with each ID, or -1 if it is not in this frame."""
    found, index = first_true(ids[..., None] == objects.ids[:, None, None])
    return torch.where(found & (ids != NO_ID), index, -1)
