"""One frame of training: run the model, assign objects to queries, sum the losses, choose what to carry."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from scatr.model.network import FrameOutput, Scatr
from scatr.model.queries import Memory, Predictions
from scatr.training.assignment import NO_ID, assigned_ids, second_chance_assignment
from scatr.training.batch import Batch, Objects
from scatr.training.denoising import Denoiser, NoisyLabels, NoisyMemory, objects_of_ids
from scatr.training.dropout import carried_queries
from scatr.training.heatmaps import heatmap_loss
from scatr.training.losses import SetLoss, matching_cost
from scatr.training.settings import LossSettings, TrainSettings


class LiveTracks(NamedTuple):
    """All that one frame of a micro-batch leaves to the next."""

    memory: Memory
    ids: Tensor  # int64 [B, G, T]: the object that each track query follows, or NO_ID
    noisy: NoisyMemory


class FrameResult(NamedTuple):
    losses: dict[str, Tensor]
    tracks: LiveTracks
    confidence: Tensor  # [2, 2]: summed confidence and count, for newborn and for tracked objects


class Objective(nn.Module):
    def __init__(
        self,
        train: TrainSettings,
        loss: LossSettings,
        class_names: Sequence[str],
        point_range: Sequence[float],
    ) -> None:
        super().__init__()
        self.rules, self.weights, self.point_range = train, loss, point_range
        self.groups = 1 + train.dropout_groups
        self.set_loss = SetLoss(loss, class_names)
        self.denoiser = Denoiser(loss, self.groups)

    def no_tracks(self, model: Scatr) -> LiveTracks:
        memory = model.blank_memory(self.rules.batch_size, self.groups)
        ids = torch.full_like(memory.ranks, NO_ID, dtype=torch.int64)
        return LiveTracks(memory, ids, self.denoiser.blank_memory(memory.queries))

    def forward(self, model: Callable[..., FrameOutput], batch: Batch, tracks: LiveTracks) -> FrameResult:
        objects, continues = batch.objects, batch.motion.continues
        noisy = None
        noisy_labels: list[NoisyLabels] = []
        if self.denoiser.groups:
            noisy, *noisy_labels = self.denoiser.draw(objects, tracks.noisy, continues)
        output = model(batch.seen, batch.motion, tracks.memory, noisy)
        return self.score(output, objects, continues, tracks, noisy_labels)

    def score(
        self,
        output: FrameOutput,
        objects: Objects,
        continues: Tensor,  # bool [B]
        tracks: LiveTracks,
        noisy_labels: list[NoisyLabels],  # in the detection layer and after it; empty without denoising
    ) -> FrameResult:
        """Everything after the model. Nothing is read back to the host."""
        count, carried = output.ranks.shape[-1], tracks.ids.shape[-1]
        ordinary = output.layers.part(0, count)
        is_track = (torch.arange(count, device=continues.device) < carried) & continues[:, None, None]
        held = torch.where(is_track, nn.functional.pad(tracks.ids, (0, count - carried)), NO_ID)
        object_of_query = self.assign(ordinary, objects, held, is_track)
        losses = self.set_loss(ordinary, objects, object_of_query)
        if output.heatmap is not None:
            losses["heatmap"] = self.weights.heatmap * heatmap_loss(output.heatmap, objects, self.point_range)
        noisy_memory = tracks.noisy
        if noisy_labels:
            losses["denoising"] = self._denoising_loss(output.layers.part(count), objects, *noisy_labels)
            noisy_memory = self.denoiser.remember(output.queries.part(count), noisy_labels[-1])

        ids = assigned_ids(object_of_query[-1], objects.ids[:, None])
        index = carried_queries(output.ranks, carried)
        tracks = LiveTracks(output.remember(index), ids.gather(-1, index), noisy_memory)
        confidence = _confidence_sums(ordinary.layer(-1).confidence[:, 0], ids[:, 0], held[:, 0], continues)
        return FrameResult(losses, tracks, confidence)

    def assign(self, layers: Predictions, objects: Objects, held: Tensor, is_track: Tensor) -> Tensor:
        """-> [L, B, G, N]. The detection layer sees no tracks, so all of its queries count as proposals."""
        follows = torch.arange(len(layers.logits), device=held.device)[:, None, None, None] > 0
        is_track = is_track & follows & self.rules.follow_ids
        return second_chance_assignment(
            matching_cost(layers, objects, self.weights),
            objects.ids[:, None],
            torch.where(is_track, held, NO_ID),
            ~is_track,
            self.rules.second_chance,
        )

    def _denoising_loss(
        self, layers: Predictions, objects: Objects, first: NoisyLabels, later: NoisyLabels
    ) -> Tensor:
        ids, present = (
            torch.stack([fresh, *[merged] * (len(layers.logits) - 1)])
            for fresh, merged in zip(first, later, strict=True)
        )
        return torch.stack(
            [*self.set_loss(layers, objects, objects_of_ids(ids, objects), present).values()]
        ).sum()


def _confidence_sums(confidence: Tensor, ids: Tensor, held: Tensor, continues: Tensor) -> Tensor:
    """All [B, N] but the last. An object is newborn if no query held its ID; first frames do not count."""
    matched = (ids != NO_ID) & continues[:, None]
    tracked = (ids[..., None] == held[:, None]).any(-1)
    kinds = torch.stack([matched & ~tracked, matched & tracked]).flatten(1)
    return torch.stack([(kinds * confidence.flatten()).sum(-1), kinds.sum(-1)], dim=-1)
