"""The whole model. `Scatr.forward` is one frame's step, in training and in tracking alike."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from scatr.data.inputs import PointInput
from scatr.errors import ScatrError
from scatr.model.backbones import find_backbone
from scatr.model.backbones.anchors import Heatmap, LearnedAnchors
from scatr.model.backbones.base import Backbone
from scatr.model.backbones.lidar import PillarBackbone
from scatr.model.decoder.layer import BoxEmbedding, DecoderLayer
from scatr.model.decoder.sparse4d import AttentionMaps
from scatr.model.fitter import BoxFitter, Prior
from scatr.model.ground import Ground, Leveller, keeping_heights
from scatr.model.point_lookup import PointIndex
from scatr.model.queries import STATE_SIZE, DenoisingQueries, Links, Motion, Predictions, Queries, TrackState
from scatr.model.settings import ModelSettings
from scatr.ops.fused import can_fuse
from scatr.runtime.graphs import may_replay

TRACK_BONUS = 2.0  # in self-attention, the factor by which a track query outranks an equal proposal


class Encoded(NamedTuple):
    """What passes from the dynamic half of the model to the static one."""

    features: Any  # between the backbone's halves
    points: PointIndex | None
    ground: Ground | None


class FrameOutput(NamedTuple):
    """What the model makes of one frame. In the track layers its N ordinary queries are the T track queries,
    then the proposals."""

    layers: Predictions  # [L, B, G, N + noisy, ...]: the detection layer, track layers, and any fitter
    queries: Queries  # N + noisy, after the last layer
    scores: Tensor  # [B, G, N]: the best T are carried on
    heatmap: Heatmap | None
    links: Links | None = None  # where the proposals are a detector's boxes

    def carry(self, index: Tensor) -> TrackState:
        """The track state made of the queries `index` [B, G, T]."""
        return TrackState(self.queries.detach().take(index), self.scores.gather(-1, index))


class Scatr(nn.Module):
    """A backbone, a detection layer that makes proposals, and track layers that refine them with the tracks.

    It keeps nothing between frames: the `TrackState` is passed in, and the next is taken from the output.
    """

    def __init__(
        self,
        settings: ModelSettings,
        classes: int,
        groups: int = 1,
        backbone: type[Backbone] | str | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        backbone_type = find_backbone(settings.backbone, backbone)
        backbone_type.check(settings)
        if (settings.level_ground or settings.fit_points) and not issubclass(
            backbone_type.input_type, PointInput
        ):
            raise ScatrError("model.level_ground and model.fit_points need a backbone that reads points")
        self.backbone = backbone_type(settings)
        for part in self.backbone.pretrained_parts():
            part.requires_grad_(not self.backbone.frozen)
        self.build_decoder(classes, groups)

    def build_decoder(self, classes: int, groups: int) -> None:
        settings = self.settings
        self.anchors = (
            self.backbone.heatmap_anchors(groups, classes)
            if settings.anchors == "heatmap"
            else LearnedAnchors(settings, groups)
        )
        self.embed = BoxEmbedding(settings)
        self.attention_maps = maps = AttentionMaps(settings.width) if settings.decoder == "sparse4d" else None
        self.detection_layer = DecoderLayer(settings, classes, self.backbone.cross_attention(), 0, maps)
        self.track_layers = nn.ModuleList(
            DecoderLayer(settings, classes, self.backbone.cross_attention(), settings.attention_blocks, maps)
            for _ in range(settings.track_layers)
        )
        self.leveller = Leveller(settings) if settings.level_ground else None
        self.fitter = BoxFitter(settings, classes) if settings.fit_points else None
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)

    def fold(self) -> "Scatr":
        """Make this model faster, and fit for tracking alone: it can then be neither trained nor saved.

        Each module with a `fold` method computes once whatever depends only on its weights.
        """
        for module in list(self.eval().requires_grad_(False).modules())[1:]:
            if fold := getattr(module, "fold", None):
                fold()
        return self

    def suits_tape(self) -> bool:
        """Whether a CPU should replay `static_part` from a tape: it is small, and its code is known."""
        is_known = type(self) is Scatr and type(self.backbone) is PillarBackbone
        draws_on_host = self.training and self.settings.dropout  # see `cpu_attention`
        return is_known and not draws_on_host and can_fuse(next(self.parameters())) and may_replay()

    @property
    def carried_width(self) -> int:
        """The length of a feature in the track state."""
        return self.settings.width

    def initial_state(self, batch: int, groups: int) -> TrackState:
        """What to pass with the first frame. The state's shape decides how many groups run."""
        zeros = next(self.parameters()).new_zeros
        shape = (batch, groups, self.settings.track_queries)
        return TrackState(Queries(zeros(*shape, self.carried_width), zeros(*shape, STATE_SIZE)), zeros(shape))

    def forward(
        self, inputs: Any, motion: Motion, state: TrackState, noisy: DenoisingQueries | None = None
    ) -> FrameOutput:
        """`inputs` is a batch as the backbone collates it."""
        return self.static_part(self.dynamic_part(inputs), motion, state, noisy)

    def prepare(self, inputs: Any) -> Any:
        """`Backbone.prepare`, unless the leveller or the fitter needs the points as they are."""
        return inputs if self.leveller or self.fitter else self.backbone.prepare(inputs)

    def dynamic_part(self, inputs: Any) -> Encoded:
        """The first half of `forward`, whose shapes follow the points."""
        ground = None
        if self.leveller:
            inputs, ground = self.leveller(inputs)
        points = self.fitter.lookup.index(inputs) if self.fitter else None
        return Encoded(self.backbone.halves()[0](inputs), points, ground)

    def static_part(
        self, encoded: Encoded, motion: Motion, state: TrackState, noisy: DenoisingQueries | None
    ) -> FrameOutput:
        """The second half, which a GPU replays as a graph: shapes are fixed, and the host reads nothing."""
        features, points, ground = encoded
        if ground is not None:  # queries then hold heights above the ground, and predictions the sensor's
            motion = keeping_heights(motion)
            noisy = noisy and noisy._replace(boxes=ground.lift(noisy.boxes, -1))
        output = self.decode(self.backbone.halves()[1](features), motion, state, noisy, points)
        if ground is None:
            return output
        return output._replace(layers=output.layers._replace(boxes=ground.lift(output.layers.boxes)))

    def decode(
        self,
        pyramid: object,
        motion: Motion,
        state: TrackState,
        noisy: DenoisingQueries | None,
        points: PointIndex | None = None,
    ) -> FrameOutput:
        """Everything after the backbone. All shapes are static, and nothing is read back to the host."""
        count = self.settings.queries
        batch, groups, _ = state.scores.shape
        queries, heatmap = self.anchors(pyramid, batch, groups)
        if noisy is not None:
            blank = queries.features.new_zeros(*noisy.boxes.shape[:-1], self.settings.width)
            queries = queries.followed_by(Queries(blank, noisy.boxes))

        queries, detections = self.detection_layer(pyramid, queries, self.embed(queries.boxes), motion)
        queries, confidence = self._join_tracks(queries, detections.confidence, motion, state, noisy)
        layers, expected = [detections], queries.boxes
        for layer in self.track_layers:
            present = None if noisy is None else noisy.present
            queries, predictions = layer(
                pyramid, queries, self.embed(queries.boxes), motion, confidence, present
            )
            layers.append(predictions)
            confidence = predictions.confidence
        if self.fitter:
            carried = state.scores * motion.continues[:, None, None]
            carried = nn.functional.pad(carried, (0, expected.shape[2] - carried.shape[2]))
            queries, predictions = self.fitter(
                points, queries.features, layers[-1], Prior(expected, carried, motion.elapsed)
            )
            layers.append(predictions)

        kept = self.settings.rank_decay ** motion.elapsed.abs() * motion.continues
        earlier = nn.functional.pad(state.scores * kept[:, None, None], (0, self.settings.proposal_queries))
        scores = torch.maximum(layers[-1].confidence[..., :count], earlier)
        stacked = Predictions(*(torch.stack(parts) for parts in zip(*layers, strict=True)))
        return FrameOutput(stacked, queries, scores, heatmap)

    def _join_tracks(
        self,
        detected: Queries,
        confidence: Tensor,
        motion: Motion,
        state: TrackState,
        noisy: DenoisingQueries | None,
    ) -> tuple[Queries, Tensor]:
        """Track queries, then the best detections; and the confidence of each.

        Where a clip starts, the other detections stand in for the track queries.
        """
        proposals, count = self.settings.proposal_queries, self.settings.queries
        best, order = confidence[..., :count].sort(dim=-1, descending=True, stable=True)
        ordered = detected.take(order)
        parts = [state.queries.carried_over(motion, ordered.part(proposals)), ordered.part(0, proposals)]
        if noisy is not None:
            end = count + noisy.carried.boxes.shape[2]
            parts += [noisy.carried.carried_over(motion, detected.part(count, end)), detected.part(end)]
        held = torch.where(motion.continues[:, None, None], TRACK_BONUS * state.scores, best[..., proposals:])
        confidence = torch.cat([held, best[..., :proposals], confidence[..., count:]], dim=-1)
        return parts[0].followed_by(*parts[1:]), confidence
