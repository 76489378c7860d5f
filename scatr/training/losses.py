"""The matching cost and the losses. Axes: L layers, B samples, G groups, M objects, N queries, K classes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from scatr.model.boxes import CENTRE, HEADING, STATE_SIZE, VELOCITY
from scatr.model.queries import Predictions, take
from scatr.ranks import mean_over_ranks
from scatr.training.batch import Objects
from scatr.training.settings import LossSettings

ALPHA = 0.25  # of the focal loss, whose gamma is 2
POSITION_WEIGHT = 2.0
SIZE_COST = 0.5


def focal_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The focal loss of each logit if its target is 1, and if it is 0."""
    log_yes = logsigmoid(logits)
    yes = log_yes.exp()
    return -ALPHA * (1 - yes).square() * log_yes, (1 - ALPHA) * yes.square() * (logits - log_yes)


@torch.no_grad()
def matching_cost(predictions: Predictions, objects: Objects, settings: LossSettings) -> Tensor:
    """Predictions [L, B, G, N, ...] -> [L, B, G, M, N]."""
    positive, negative = focal_terms(predictions.logits.mT.contiguous())
    classes = objects.classes[:, None].expand(*positive.shape[:-2], -1)
    cost = take((positive - negative) * settings.classes, classes)
    # One term at a time, so that no tensor is larger than the cost itself.
    terms = predictions.boxes[..., :6].mT.contiguous()
    for term, weight in enumerate([POSITION_WEIGHT] * 3 + [SIZE_COST] * 3):
        error = terms[..., term, None, :] - objects.boxes[:, None, :, term, None]
        cost.add_(error.abs_(), alpha=settings.boxes * weight)
    return cost


class SetLoss(nn.Module):
    """The losses of queries whose objects are decided, summed over layers."""

    term_weights: Tensor
    forgiveness: Tensor

    def __init__(self, settings: LossSettings, class_names: Sequence[str]) -> None:
        super().__init__()
        self.settings = settings
        weights = torch.ones(len(class_names), STATE_SIZE)
        weights[:, CENTRE], weights[:, VELOCITY] = POSITION_WEIGHT, settings.velocity
        weights[torch.tensor([name == "traffic_cone" for name in class_names]), HEADING] = 0
        self.register_buffer("term_weights", weights)
        forgiveness = [1.0 if name == "barrier" else settings.forgive_half_turn for name in class_names]
        self.register_buffer("forgiveness", torch.tensor(forgiveness))

    def forward(
        self,
        predictions: Predictions,  # [L, B, G, N, ...]
        objects: Objects,
        object_of_query: Tensor,  # int64 [L, B, G, N]; -1 for background
        counted: Tensor | None = None,  # bool [L, B, G, N]; False for padding queries
    ) -> dict[str, Tensor]:
        matched = object_of_query >= 0
        index = object_of_query.clamp(min=0)
        classes = objects.classes[:, None].expand(*index.shape[:-1], -1).gather(-1, index)
        targets = take(objects.boxes[:, None].expand(*index.shape[:-1], -1, -1), index)
        share = 1 / mean_over_ranks(matched.sum((1, 2, 3), keepdim=True).float()).clamp(min=1)

        every_class = torch.arange(len(self.forgiveness), device=index.device)
        is_target = (classes[..., None] == every_class) & matched[..., None]
        class_loss = torch.where(is_target, *focal_terms(predictions.logits)).sum(-1)
        if counted is not None:
            class_loss = class_loss * counted
        box_share = share * (matched & (predictions.confidence >= self.settings.min_box_confidence))
        box_loss, quality_loss = self._box_losses(predictions, targets, classes)
        return {
            "class": self.settings.classes * (class_loss * share).sum(),
            "box": self.settings.boxes * (box_loss * box_share).sum(),
            "quality": (quality_loss * box_share).sum(),
        }

    def _box_losses(
        self, predictions: Predictions, targets: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        guess = predictions.boxes.detach()
        weights = self.term_weights[classes] * targets.isfinite()
        targets = targets.nan_to_num(0.0)
        agrees = (guess[..., HEADING] * targets[..., HEADING]).sum(-1) > 0
        forgiven = (self.forgiveness[classes] * ~agrees)[..., None]
        errors = (predictions.boxes - targets).abs()
        turned = (predictions.boxes[..., HEADING] + targets[..., HEADING]).abs()
        relief = (turned - errors[..., HEADING]) * forgiven * weights[..., HEADING]
        box_loss = (errors * weights).sum(-1) + relief.sum(-1)

        centreness = (-(guess[..., CENTRE] - targets[..., CENTRE]).norm(dim=-1)).exp()
        quality = torch.stack([centreness, (agrees | (forgiven[..., 0] == 1)).float()], dim=-1)
        return box_loss, binary_cross_entropy_with_logits(predictions.quality, quality, reduction="none").sum(
            -1
        )
