"""The whole model. `Scatr.forward` is one frame's step, in training and in tracking alike."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from scatr.model.anchors import LearnedAnchors
from scatr.model.backbone import Backbone, Seen
from scatr.model.boxes import STATE_SIZE
from scatr.model.camera import CameraBackbone
from scatr.model.decoder import BoxEmbedding, DecoderLayer
from scatr.model.image_anchors import ImageHeatmap
from scatr.model.lidar import PillarBackbone, SparseBackbone
from scatr.model.queries import Memory, Motion, NoisyQueries, Predictions, Queries
from scatr.model.settings import ModelSettings

BACKBONES: dict[str, type[Backbone]] = {
    "pillars": PillarBackbone,
    "sparse": SparseBackbone,
    "camera": CameraBackbone,
}
INCUMBENCY = 2.0  # a track query counts as this much stronger than a proposal of the same confidence


class FrameOutput(NamedTuple):
    """In the track layers the N ordinary queries are the T track queries, then the proposals."""

    layers: Predictions  # [1 + track layers, B, G, N + noisy, ...], the detection layer first
    queries: Queries  # N + noisy, after the last layer
    ranks: Tensor  # [B, G, N]: the best T are carried on
    heatmap: Tensor | ImageHeatmap | None  # a tensor is BEV logits [B, Y, X, K]

    def remember(self, index: Tensor) -> Memory:
        """The memory made of the queries `index` [B, G, T]."""
        return Memory(self.queries.detach().take(index), self.ranks.gather(-1, index))


class Scatr(nn.Module):
    def __init__(self, settings: ModelSettings, classes: int, groups: int = 1) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = BACKBONES[settings.backbone](settings)
        for part in self.backbone.pretrained_parts():
            part.requires_grad_(not self.backbone.frozen)
        self.anchors = (
            self.backbone.heatmap_anchors(groups, classes)
            if settings.anchors == "heatmap"
            else LearnedAnchors(settings, groups)
        )
        self.embed = BoxEmbedding(settings)
        self.detection_layer = DecoderLayer(settings, classes, self.backbone.cross_attention(), blocks=0)
        self.track_layers = nn.ModuleList(
            DecoderLayer(settings, classes, self.backbone.cross_attention(), settings.attention_blocks)
            for _ in range(settings.track_layers)
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)

    def blank_memory(self, batch: int, groups: int) -> Memory:
        """What to pass with the first frame. The memory's shape decides how many groups run."""
        zeros = self.anchors.features.new_zeros
        shape = (batch, groups, self.settings.track_queries)
        return Memory(Queries(zeros(*shape, self.settings.width), zeros(*shape, STATE_SIZE)), zeros(shape))

    def forward(
        self, seen: Seen, motion: Motion, memory: Memory, noisy: NoisyQueries | None = None
    ) -> FrameOutput:
        return self.decode(self.backbone(seen), motion, memory, noisy)

    def decode(
        self, pyramid: object, motion: Motion, memory: Memory, noisy: NoisyQueries | None
    ) -> FrameOutput:
        """Everything after the backbone. All shapes are static, and nothing is read back to the host."""
        count = self.settings.queries
        batch, groups, _ = memory.ranks.shape
        queries, heatmap = self.anchors(pyramid, batch, groups)
        if noisy is not None:
            blank = queries.features.new_zeros(*noisy.boxes.shape[:-1], self.settings.width)
            queries = queries.followed_by(Queries(blank, noisy.boxes))

        queries, detections = self.detection_layer(pyramid, queries, self.embed(queries.boxes))
        queries, strength = self._join_tracks(queries, detections.confidence, motion, memory, noisy)
        layers = [detections]
        for layer in self.track_layers:
            present = None if noisy is None else noisy.present
            queries, predictions = layer(pyramid, queries, self.embed(queries.boxes), strength, present)
            layers.append(predictions)
            strength = predictions.confidence

        kept = self.settings.rank_decay ** motion.elapsed.abs() * motion.continues
        earlier = nn.functional.pad(memory.ranks * kept[:, None, None], (0, self.settings.proposal_queries))
        ranks = torch.maximum(layers[-1].confidence[..., :count], earlier)
        stacked = Predictions(*(torch.stack(parts) for parts in zip(*layers, strict=True)))
        return FrameOutput(stacked, queries, ranks, heatmap)

    def _join_tracks(
        self,
        detected: Queries,
        confidence: Tensor,
        motion: Motion,
        memory: Memory,
        noisy: NoisyQueries | None,
    ) -> tuple[Queries, Tensor]:
        """Track queries, then the best detections; and the strength of each.

        Where a clip starts, the other detections stand in for the track queries.
        """
        proposals, count = self.settings.proposal_queries, self.settings.queries
        best, order = confidence[..., :count].sort(dim=-1, descending=True, stable=True)
        ordered = detected.take(order)
        parts = [memory.queries.carried_over(motion, ordered.part(proposals)), ordered.part(0, proposals)]
        if noisy is not None:
            end = count + noisy.carried.boxes.shape[2]
            parts += [noisy.carried.carried_over(motion, detected.part(count, end)), detected.part(end)]
        held = torch.where(motion.continues[:, None, None], INCUMBENCY * memory.ranks, best[..., proposals:])
        strength = torch.cat([held, best[..., :proposals], confidence[..., count:]], dim=-1)
        return parts[0].followed_by(*parts[1:]), strength
