"""The losses of the dense heatmaps that anchors come from. Axes: B samples, M objects, K classes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from scatr.model.boxes import CENTRE
from scatr.model.camera_attention import project
from scatr.model.image_anchors import ImageHeatmap
from scatr.model.queries import take
from scatr.ranks import mean_over_ranks
from scatr.training.assignment import NO_ID
from scatr.training.batch import Objects
from scatr.training.losses import ALPHA, focal_terms

NEGATIVES = 1024
LEAST_SPREAD = 0.6  # cells
OFFSET_WEIGHT, DEPTH_WEIGHT = 0.3, 1.5  # beside the focal loss


def heatmap_loss(heatmap: Tensor | ImageHeatmap, objects: Objects, point_range: Sequence[float]) -> Tensor:
    if isinstance(heatmap, ImageHeatmap):
        return _image_loss(heatmap, objects)
    _, rows, columns, _ = heatmap.shape
    x0, y0, _, x1, y1, _ = point_range
    cell = (x1 - x0) / columns
    x = ((objects.boxes[..., 0] - x0) / cell).long().clamp(0, columns - 1)
    y = ((objects.boxes[..., 1] - y0) * (rows / (y1 - y0))).long().clamp(0, rows - 1)
    spread, is_object = objects.boxes[..., 3:5].mean(-1).exp() / (3 * cell), objects.ids != NO_ID
    return _per_object(_peak_loss(heatmap, x, y, spread, objects.classes, is_object), is_object)


def _image_loss(heatmap: ImageHeatmap, objects: Objects) -> Tensor:
    """An object counts in each camera that sees its centre. The images are taken as one tall map."""
    _, cameras, rows, columns, _ = heatmap.logits.shape
    locations, shares, depth = project(objects.boxes[..., CENTRE], heatmap.image_from_lidar)
    seen = ((shares > 0) & (objects.ids != NO_ID)[..., None]).flatten(1)
    across, down = locations[..., 0] * columns, locations[..., 1] * rows
    x, y = across.long().clamp(0, columns - 1), down.long().clamp(0, rows - 1)
    first_rows = rows * torch.arange(cameras, device=y.device)

    of_u, _, of_depth = heatmap.image_from_lidar[:, None, :, :, :3].unbind(-2)
    focal_length = columns * torch.linalg.cross(of_u, of_depth).norm(dim=-1) / of_depth.square().sum(-1)
    size = objects.boxes[..., 3:6].mean(-1, keepdim=True).exp()
    spread = (size * focal_length / (10 * depth)).flatten(1)
    classes = objects.classes.repeat_interleave(cameras, dim=1)
    peaks = _peak_loss(
        heatmap.logits.flatten(1, 2), x.flatten(1), (y + first_rows).flatten(1), spread, classes, seen
    )

    # A peak often lies a cell off, so nine cells round a centre learn to place it: [B, M, cameras, 9].
    nine = torch.arange(9, device=x.device)
    x, y = (
        (x[..., None] + nine % 3 - 1).clamp(0, columns - 1),
        (y[..., None] + nine // 3 - 1).clamp(0, rows - 1),
    )
    index = ((y + first_rows[:, None]) * columns + x).flatten(1)
    offsets = torch.stack([across[..., None] - x, down[..., None] - y], dim=-1).flatten(1, 3) - 0.5
    missed = (take(heatmap.placement, index)[..., :2] - offsets).abs().sum(-1).view_as(x)
    misjudged = (heatmap.locate(index)[1].view_as(x) * depth[..., None] - 1).abs()
    # Beyond an error of a tenth the loss grows ever more slowly, since a hidden object cannot be judged.
    placing = OFFSET_WEIGHT * missed + DEPTH_WEIGHT * (misjudged / 0.1).log1p()
    return _per_object(peaks + (placing.mean(-1).flatten(1) * seen).sum(), seen)


def _peak_loss(
    logits: Tensor, x: Tensor, y: Tensor, spread: Tensor, classes: Tensor, is_object: Tensor
) -> Tensor:
    """CornerNet's focal loss of logits [B, Y, X, K], summed, for objects [B, M] in the cells (x, y).

    It spares the cells near an object's centre, and falls with the cube of a negative's probability, so only
    the highest cells are taken as negatives.
    """
    _, rows, columns, class_count = logits.shape
    cells = logits.flatten(1, 2)
    highest = cells.detach().amax(-1).topk(min(NEGATIVES, rows * columns), sorted=False).indices
    positive, negative = focal_terms(take(cells, torch.cat([y * columns + x, highest], dim=1)))

    # [B, M, negatives]: a Gaussian round each object's cell.
    across, down = highest[:, None] % columns - x[..., None], highest[:, None] // columns - y[..., None]
    exponent = (across**2 + down**2) / (-2 * spread.clamp(min=LEAST_SPREAD)[..., None].square())
    heat = exponent.clamp(min=-20).exp() * is_object[..., None]
    targets = heat.new_zeros(len(heat), class_count, heat.shape[-1])
    targets.scatter_reduce_(1, classes[..., None].expand_as(heat), heat, "amax")

    count = x.shape[1]
    found = positive[:, :count].gather(-1, classes[..., None])[..., 0] * is_object / ALPHA
    false = negative[:, count:] * (1 - targets.mT) ** 4 / (1 - ALPHA)
    return found.sum() + false.sum()


def _per_object(total: Tensor, is_object: Tensor) -> Tensor:
    return total / mean_over_ranks(is_object.sum().float()).clamp(min=1)
