"""The values that pass between decoder layers and between frames.

Shapes: B samples, G query groups, N queries, T track queries, C channels, K classes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from scatr.model.boxes import advance_boxes


def take(values: Tensor, index: Tensor) -> Tensor:
    """The rows `index` [..., I] of `values` [..., N, C] -> [..., I, C]."""
    return values.gather(-2, index[..., None].expand(*index.shape, values.shape[-1]))


class Motion(NamedTuple):
    """How each sample's frame follows its previous one."""

    current_from_previous: Tensor  # [B, 4, 4]
    elapsed: Tensor  # [B], seconds; negative when played backwards
    continues: Tensor  # bool [B]; False on a clip's first frame, where the memory is ignored


class Queries(NamedTuple):
    features: Tensor  # [B, G, N, C]
    boxes: Tensor  # float32 [B, G, N, 10], as in `scatr.model.boxes`

    def take(self, index: Tensor) -> "Queries":
        return Queries(take(self.features, index), take(self.boxes, index))

    def part(self, start: int, stop: int | None = None) -> "Queries":
        return Queries(self.features[:, :, start:stop], self.boxes[:, :, start:stop])

    def detach(self) -> "Queries":
        return Queries(self.features.detach().float(), self.boxes.detach())

    def followed_by(self, *others: "Queries") -> "Queries":
        return Queries(*(torch.cat(parts, dim=2) for parts in zip(self, *others, strict=True)))

    def carried_over(self, motion: Motion, fresh: "Queries") -> "Queries":
        """These queries of the previous frame, moved into the current one; `fresh` where a clip starts."""
        continues = motion.continues[:, None, None, None]
        boxes = advance_boxes(self.boxes, motion.current_from_previous, motion.elapsed)
        return Queries(
            torch.where(continues, self.features, fresh.features), torch.where(continues, boxes, fresh.boxes)
        )


class Memory(NamedTuple):
    """The track queries that one frame leaves to the next."""

    queries: Queries  # T of them
    ranks: Tensor  # [B, G, T]: confidence, held up by that of earlier frames


class NoisyQueries(NamedTuple):
    """Denoising queries, D groups of E in each query group. Ordinary queries never see them."""

    boxes: Tensor  # [B, G, D * E, 10]
    present: Tensor  # bool [B, G, D, E]; False for padding, once `carried` has taken its place
    carried: Queries  # of the previous frame; they replace the first ones after the detection layer


class Predictions(NamedTuple):
    """What the heads say of each query. A leading axis may count layers."""

    logits: Tensor  # [..., N, K]
    boxes: Tensor  # [..., N, 10]
    quality: Tensor  # [..., N, 2]: logits of centreness and yawness

    @property
    def confidence(self) -> Tensor:
        return self.logits.detach().amax(-1).sigmoid()

    def part(self, start: int, stop: int | None = None) -> "Predictions":
        return Predictions(*(values[..., start:stop, :] for values in self))

    def layer(self, index: int) -> "Predictions":
        return Predictions(*(values[index] for values in self))
