"""The last stage: each box is fitted to the points around it, seen in the box's own frame.

Pillars are too coarse to tell a heading or a size. As in LiDAR R-CNN (Li et al., 2021) a PointNet reads the
points themselves. A track's heading, size and velocity are then updated as by a filter with learned gains.

Shapes: B samples, G query groups, N queries, K points of a query.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from scatr.model.layers import HiddenLayers, Linear
from scatr.model.point_lookup import DIRECTION_TERMS, POINT_TERMS, PointIndex, PointLookup
from scatr.model.queries import HEADING, SIZE, VELOCITY, Predictions, Queries
from scatr.model.settings import ModelSettings

TRACKED_SCORE = 0.1  # a carried query that scored less has no box worth keeping
SPUN = 0.15  # the share of training boxes turned at random, or a wrong heading would be trusted for seconds
CONTEXT_TERMS = 21 + DIRECTION_TERMS


class Prior(NamedTuple):
    """What was known of each query before this frame."""

    boxes: Tensor  # [B, G, N, 10], moved into this frame
    scores: Tensor  # [B, G, N]; 0 for a query that was not carried
    elapsed: Tensor  # [B], seconds


class BoxFitter(nn.Module):
    def __init__(self, settings: ModelSettings, classes: int) -> None:
        super().__init__()
        width = settings.width
        self.lookup = PointLookup(settings)
        self.point_net = nn.Sequential(nn.Linear(POINT_TERMS, 32), nn.ReLU(inplace=True), nn.Linear(32, 64))
        self.trunk = HiddenLayers(64 + CONTEXT_TERMS, 2 * width, 1)
        self.mix = HiddenLayers(3 * width, 2 * width, 1)
        self.update = Linear(2 * width, width)
        self.norm = nn.LayerNorm(width)
        self.classify = Linear(width, classes)
        self.refine = Linear(2 * width, 15)
        for layer in (self.classify, self.refine):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(
        self, index: PointIndex, features: Tensor, rough: Predictions, prior: Prior
    ) -> tuple[Queries, Predictions]:
        """`features` [B, G, N, C] and `rough` are those of the last decoder layer."""
        with torch.no_grad():
            tracked = (prior.scores >= TRACKED_SCORE)[..., None]
            boxes = rough.boxes.detach()
            earlier = torch.where(tracked, prior.boxes, boxes)
            # The frame is a track's own heading, so that each frame improves on the one before.
            yaw = torch.atan2(earlier[..., 6:7], earlier[..., 7:8])
            if self.training:
                yaw = yaw + 2 * math.pi * torch.rand_like(yaw) * (torch.rand_like(yaw) < SPUN)
            turn = yaw.cos(), yaw.sin()
            elapsed = prior.elapsed[:, None, None, None]
            log_gap = (2 * elapsed.abs()).clamp(min=0.02).log().expand_as(yaw)
            points, count, directions = self.lookup.around(index, boxes, *turn)
            known = [prior.scores[..., None], log_gap, count.log1p() / 2, directions]
            context = _context(boxes, earlier, turn, elapsed, known)

        described = self.point_net(points.flatten(0, 2))[:, None].permute(
            0, 3, 1, 2
        )  # channels-last is quickest
        pooled = nn.functional.max_pool2d(described, (1, points.shape[-2])).view(*count.shape[:-1], -1)
        shape = self.trunk(torch.cat([pooled * (count > 0), context.to(pooled.dtype)], dim=-1))
        hidden = shape + self.mix(torch.cat([shape, features.to(shape.dtype)], dim=-1))
        features = self.update(hidden, features, norm=self.norm)
        shift, growth, axis, push, gains, centreness, front = (
            self.refine(hidden).float().split([3, 3, 2, 2, 3, 1, 1], dim=-1)
        )

        centre = boxes[..., :3] + torch.cat([_turned(shift[..., :2], *turn), shift[..., 2:]], dim=-1)
        size_gain, decoder_gain = torch.where(tracked, gains[..., :2].sigmoid(), 1).split(1, dim=-1)
        size = torch.lerp(earlier[..., SIZE], boxes[..., SIZE] + growth, size_gain)
        # The way from where a track was expected to where it is found is its velocity's error times the gap.
        rate = (gains[..., 2:] + log_gap).sigmoid() * tracked * elapsed / elapsed.square().clamp(min=1e-4)
        velocity = torch.lerp(earlier[..., VELOCITY], boxes[..., VELOCITY], decoder_gain) + _turned(
            push, *turn
        )
        velocity = velocity + rate * (centre.detach() - earlier[..., :3])[..., :2]
        heading = _turned(_half_angle(axis), *turn).flip(-1) * torch.where(front < 0, -1, 1)

        fitted = torch.cat([centre, size, heading, velocity], dim=-1)
        # Yawness is the logit that the front is right, so a box that is turned round takes its opposite.
        quality = torch.cat(
            [rough.quality[..., :1] + centreness, torch.where(front < 0, -front, front)], dim=-1
        )
        return Queries(features, fitted), Predictions(
            rough.logits + self.classify(features).float(), fitted, quality
        )


def _context(
    boxes: Tensor, earlier: Tensor, turn: tuple[Tensor, Tensor], elapsed: Tensor, more: list[Tensor]
) -> Tensor:
    """[B, G, N, CONTEXT_TERMS]: the rough box and how it differs from the earlier one, in its frame."""
    distance = boxes[..., :2].norm(dim=-1, keepdim=True).clamp(min=1)
    surprise = (boxes - earlier)[..., :2] * elapsed.sign()
    vectors = [
        boxes[..., :2] / distance,
        boxes[..., HEADING].flip(-1),
        surprise,
        earlier[..., VELOCITY],
        boxes[..., VELOCITY],
    ]
    local = _turned(torch.stack(vectors, dim=-2), turn[0][..., None], -turn[1][..., None]).flatten(-2)
    certainty = earlier[..., HEADING].norm(dim=-1, keepdim=True)
    sizes = boxes[..., SIZE], 3 * (boxes - earlier)[..., SIZE]
    return torch.cat([local.asinh(), *sizes, distance / 25, certainty, *more], dim=-1)


def _turned(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Vectors [..., 2], turned counter-clockwise."""
    x, y = vectors.split(1, dim=-1)
    return torch.cat([x * cos - y * sin, x * sin + y * cos], dim=-1)


def _half_angle(axis: Tensor) -> Tensor:
    """The vector as long as (1, 0) + `axis` [..., 2], at half its angle.

    An axis is the same after a half turn, so the network gives twice its angle, which has no such ambiguity.
    """
    x, y = axis[..., :1] + 1, axis[..., 1:]
    length = (x * x + y * y + 1e-4).sqrt()
    return length * nn.functional.normalize(torch.cat([x + length, y], dim=-1), dim=-1, eps=1e-2)
