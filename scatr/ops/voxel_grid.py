"""What voxelize returns, and the checks on its arguments. The kernels and their twins share both."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scatr.errors import ScatrError
from scatr.ops._native import Array, dtype_name, is_torch

MAX_POINTS = 2**29
MAX_CELLS = 2**34  # over the whole batch
MAX_SIDE = 2**24  # float32 counts no further
FEATURE_DTYPES = ("float32", "bfloat16", "float16")

Grid = tuple[int, int, int]  # (Z, Y, X)


class Voxels(NamedTuple):
    """V occupied voxels, sorted by (batch, y, x, z), made of N points.

    Voxel v holds the points `order[starts[v] : starts[v] + counts[v]]`, in input order.
    """

    features: Array  # float32 [V, F]: the mean of the voxel's points
    coords: Array  # int32 [V, 4]: (batch, z, y, x)
    point_voxel: Array  # int32 [N]: each point's voxel; -1 if it is out of range or a cap dropped it
    counts: Array  # int32 [V]: the points that the voxel kept
    order: Array  # int32 [N]: the points in range sorted by cell, those that a cap dropped included; then -1
    starts: Array  # int32 [V]
    grid: Grid
    batch_size: int


def grid_shape(voxel_size: Sequence[float], point_range: Sequence[float]) -> Grid:
    """(Z, Y, X). Where the range is no whole number of voxels, the last voxel is cut short."""
    if len(voxel_size) != 3 or len(point_range) != 6:
        raise ScatrError("voxel_size is (x, y, z) and point_range is (x0, y0, z0, x1, y1, z1)")
    sides = []
    for axis, step, low, high in zip("xyz", voxel_size, point_range[:3], point_range[3:], strict=True):
        if not (0 < step < math.inf and -math.inf < low < high < math.inf):
            raise ScatrError(
                f"along {axis}, voxels of {step} m from {low} to {high} m: the size must be positive, "
                "the range rising, and both finite"
            )
        cells = (float(high) - float(low)) / float(step)
        if cells > MAX_SIDE:
            raise ScatrError(f"the grid has {cells:.3g} cells along {axis}; the limit is {MAX_SIDE:,}")
        # The slack absorbs sizes such as 0.075, which no float holds exactly.
        sides.append(math.ceil(cells - min(cells * 1e-6, 0.1)))
    return sides[2], sides[1], sides[0]


def check_cloud(points: Array, batch_index: Array | None, batch_size: int, grid: Grid) -> None:
    if points.ndim != 2 or points.shape[1] < 3 or dtype_name(points) != "float32":
        raise ScatrError(f"points must be float32 [N, 3 or more], not {describe(points)}")
    if points.shape[0] > MAX_POINTS:
        raise ScatrError(f"{points.shape[0]:,} points are more than the limit of {MAX_POINTS:,}")
    if batch_index is not None and (
        tuple(batch_index.shape) != (points.shape[0],) or "int" not in dtype_name(batch_index)
    ):
        raise ScatrError(f"batch_index must be integer [{points.shape[0]}], not {describe(batch_index)}")
    check_grid(batch_size, grid)


def check_grid(batch_size: int, grid: Sequence[int]) -> None:
    if len(grid) != 3 or not all(1 <= side <= MAX_SIDE for side in (batch_size, *grid)):
        raise ScatrError(
            f"batch_size and the grid's (Z, Y, X) must be from 1 to {MAX_SIDE:,}, not {batch_size} and {grid}"
        )
    if batch_size * grid[0] * grid[1] * grid[2] > MAX_CELLS:
        raise ScatrError(
            f"{batch_size} grids of {tuple(grid)} have more than the limit of {MAX_CELLS:,} cells: "
            "use larger voxels, a smaller range or a smaller batch"
        )


def check_features(name: str, features: Array, rows: int) -> None:
    if features.ndim != 2 or features.shape[0] != rows or dtype_name(features) not in FEATURE_DTYPES:
        raise ScatrError(f"{name} must be float32, bfloat16 or float16 [{rows}, C], not {describe(features)}")


def check_coords(coords: Array) -> None:
    if coords.ndim != 2 or coords.shape[1] != 4 or dtype_name(coords) != "int32":
        raise ScatrError(f"coords must be int32 [V, 4], not {describe(coords)}")


def check_same_kind(first: Array, second: Array | None) -> None:
    arrays = [first] if second is None else [first, second]
    if not all(hasattr(array, "ndim") and is_torch(array) == is_torch(first) for array in arrays):
        given = " and ".join(type(array).__name__ for array in arrays)
        raise ScatrError(f"expected arrays of one kind (torch, CuPy or numpy), not {given}")


def cap(name: str, value: int | None) -> int:
    """The cap as a number; None becomes one that never binds."""
    if value is not None and value < 1:
        raise ScatrError(f"{name} must be at least 1, or None for no cap, not {value}")
    return MAX_POINTS if value is None else min(int(value), MAX_POINTS)


def describe(array: Array) -> str:
    return f"{dtype_name(array)} {list(array.shape)}"
