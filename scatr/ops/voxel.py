"""Points to voxels or pillars."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scatr.errors import ScatrError
from scatr.ops import _native
from scatr.ops._library import register
from scatr.ops._native import Array
from scatr.ops.voxel_grid import Voxels, cap, check_cloud, check_same_kind, grid_shape


def voxelize(
    points: Array,  # float32 [N, F], with x, y and z first
    voxel_size: Sequence[float],  # (x, y, z)
    point_range: Sequence[float],  # (x0, y0, z0, x1, y1, z1), half-open
    *,
    batch_index: Array | None = None,  # integer [N], in any order
    batch_size: int = 1,
    max_points: int | None = None,
    max_voxels: int | None = None,
) -> Voxels:
    """Group the points by voxel and average each group. A pillar is a voxel as tall as the range.

    Points out of range, or with a non-finite coordinate, are dropped. A voxel keeps its first `max_points`
    points, and a sample keeps the `max_voxels` voxels whose first points come earliest. The result is the
    same on every run and thread count. Takes torch, CuPy or numpy arrays, and waits for a GPU once.
    """
    return _run(points, voxel_size, point_range, batch_index, batch_size, max_points, max_voxels, False)[0]


def voxelize_padded(
    points: Array,
    voxel_size: Sequence[float],
    point_range: Sequence[float],
    *,
    batch_index: Array | None = None,
    batch_size: int = 1,
    max_points: int | None = None,
    max_voxels: int | None = None,
) -> tuple[Voxels, Array]:
    """`voxelize` with fixed shapes and no wait for the GPU; also returns the number of voxels, int32 [].

    There are as many rows as there could be voxels. The spare ones have coords of -1 and zeros elsewhere, and
    `voxel_max` and `to_bev` accept them. A point with a batch index out of range is dropped.
    """
    voxels, totals = _run(
        points, voxel_size, point_range, batch_index, batch_size, max_points, max_voxels, True
    )
    return voxels, totals[0]


def _run(
    points: Array,
    voxel_size: Sequence[float],
    point_range: Sequence[float],
    batch_index: Array | None,
    batch_size: int,
    max_points: int | None,
    max_voxels: int | None,
    padded: bool,
) -> tuple[Voxels, Array]:
    grid = grid_shape(voxel_size, point_range)
    check_same_kind(points, batch_index)
    check_cloud(points, batch_index, batch_size, grid)
    is_tensor = isinstance(points, Tensor)
    if batch_index is not None:
        batch_index = batch_index.long() if is_tensor else batch_index.astype("int64", copy=False)
    metres = [float(value) for value in (*voxel_size, *point_range)]
    caps = cap("max_points", max_points), cap("max_voxels", max_voxels)
    run = _voxelize_op if is_tensor else _voxelize
    *arrays, totals = run(points, batch_index, metres, [batch_size, *grid], *caps, padded)
    return Voxels._make([*arrays, grid, batch_size]), totals


def _most_voxels(points: Array, shape: list[int], max_voxels: int) -> int:
    return torch.sym_min(points.shape[0], shape[0] * min(math.prod(shape[1:]), max_voxels))


def _empty_outputs(points: Array, rows: int) -> tuple[Array, ...]:
    """The arrays of `Voxels`, then the totals: the number of voxels, and whether a batch index was bad."""
    size, channels = points.shape
    shapes = (rows, 4), (size,), (rows,), (size,), (rows,), (2,)
    return _native.empty(points, (rows, channels)), *(_native.empty(points, s, "int32") for s in shapes)


def _voxelize(
    points: Array,
    batch_index: Array | None,
    metres: list[float],  # the voxel size, then the range
    shape: list[int],  # (B, Z, Y, X)
    max_points: int,
    max_voxels: int,
    padded: bool,
) -> tuple[Array, ...]:
    cloud = _native.contiguous(points), _native.contiguous(batch_index), metres, shape
    outputs = _empty_outputs(points, _most_voxels(points, shape, max_voxels))
    workspace = _native.empty(points, (_native.call("voxel_workspace_words", *cloud),), "int64")
    _native.call("voxelize", *cloud, max_points, max_voxels, padded, workspace, *outputs)
    if padded:
        return outputs
    features, coords, point_voxel, counts, order, starts, totals = outputs
    rows, bad_batch_index = totals.tolist()
    if bad_batch_index:
        raise ScatrError(f"batch_index must be from 0 to {shape[0] - 1}, as batch_size is {shape[0]}")
    return features[:rows], coords[:rows], point_voxel, counts[:rows], order, starts[:rows], totals


def _fake_voxelize(
    points: Tensor,
    batch_index: Tensor | None,
    metres: list[float],
    shape: list[int],
    max_points: int,
    max_voxels: int,
    padded: bool,
) -> tuple[Tensor, ...]:
    rows: Any = (
        _most_voxels(points, shape, max_voxels) if padded else torch.library.get_ctx().new_dynamic_size()
    )
    return _empty_outputs(points, rows)


def _save_groups(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[2:4])


def _share_gradient(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    point_voxel, counts = ctx.saved_tensors
    # Dropped points read a last row of zeros.
    shares = torch.nn.functional.pad(upstream / counts.clamp(min=1)[:, None], (0, 0, 0, 1))
    return shares[point_voxel], *[None] * 6


_voxelize_op = register(
    "voxelize",
    "(Tensor points, Tensor? batch_index, float[] metres, SymInt[] shape, int max_points, int max_voxels, "
    "bool padded) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _voxelize,
    _fake_voxelize,
)
torch.library.register_autograd(_voxelize_op, _share_gradient, setup_context=_save_groups)
