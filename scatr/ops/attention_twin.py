"""Deformable attention in plain PyTorch: the kernels' specification, and the stock route in benchmarks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample


def deformable_attention_twin(
    value: Tensor,  # [B, sum(h * w), H or 1, D]
    shapes: Sequence[Sequence[int]],
    locations: Tensor,  # [B, Q, H or 1, L, P, 2]
    weights: Tensor,  # [B, Q, H, L, P]
) -> Tensor:  # [B, Q, H * D]
    """As `deformable_attention`, and in float64 too."""
    batch, _, value_heads, channels = value.shape
    _, queries, location_heads, _, points, _ = locations.shape
    dtype = torch.promote_types(value.dtype, torch.float32)
    # Heads with their own values and their own points join the batch. Otherwise nothing need be repeated:
    # they join the channels (own values) or the queries (own points).
    in_batch = min(value_heads, location_heads)
    in_channels, in_queries = value_heads // in_batch, location_heads // in_batch
    grids = (
        2 * locations.to(dtype).nan_to_num(-2).clamp(-2, 3).transpose(1, 2) - 1
    )  # -2 and 3 are outside any map
    levels = value.to(dtype).split([height * width for height, width in shapes], dim=1)

    out = value.new_zeros((batch, weights.shape[2], channels, queries), dtype=dtype)
    for level, grid, weight, shape in zip(levels, grids.unbind(3), weights.unbind(3), shapes, strict=True):
        image = level.permute(0, 2, 3, 1).reshape(batch * in_batch, in_channels * channels, *shape)
        grid = grid.reshape(batch * in_batch, in_queries * queries, points, 2)
        samples = grid_sample(image, grid, align_corners=False)
        samples = samples.view(batch, in_batch * in_channels, channels, in_queries, queries, points)
        samples = samples.transpose(2, 3).flatten(1, 2)  # [B, H or 1, D, Q, P]
        out = out + (samples * weight.transpose(1, 2).unsqueeze(2)).sum(-1)
    return out.flatten(1, 2).transpose(1, 2).to(value.dtype).contiguous()
