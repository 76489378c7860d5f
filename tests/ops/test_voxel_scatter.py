"""voxel_max and to_bev against scatter_reduce, max, dense indexing and their twins."""

import math

import numpy as np
import pytest
import torch

from scatr import ops
from scatr.errors import ScatrError

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def pillars(count, device="cpu", **options):
    """Mostly small pillars and a few crowded ones, with some points out of range."""
    points = normal(count, 3, seed=1) ** 3
    return ops.voxelize(points.to(device), (1, 1, 20), (-3, -3, -10, 3, 3, 10), **options)


def assert_identical(ours, expected):
    torch.testing.assert_close(ours.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def check_max(features, voxels):
    """torch.max gives a tie's whole gradient to its first point, and a NaN's to the first NaN."""
    leaf, point_voxel = features.clone().requires_grad_(), voxels.point_voxel.cpu()
    rows = [leaf[point_voxel == voxel].max(0, keepdim=True).values for voxel in range(len(voxels.counts))]
    expected = torch.cat([leaf[:0], *rows])
    upstream = normal(*expected.shape, dtype=features.dtype, seed=2)
    expected.backward(upstream)
    for voxel_max in (ops.voxel_max, ops.voxel_max_twin):
        given = features.detach().to(voxels.counts.device).requires_grad_()
        maxima = voxel_max(given, voxels)
        maxima.backward(upstream.to(given.device))
        assert_identical(maxima, expected)
        assert_identical(given.grad, leaf.grad)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [1, 7, 32, 100])
def test_max_with_ties(backend, dtype, channels):
    voxels = pillars(600, backend.device)
    assert voxels.counts.max() > 64
    check_max((normal(600, channels, dtype=dtype) * 2).round() - 3, voxels)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_max_of_non_finite_tiny_and_zero_values(backend, dtype):
    limits = torch.finfo(dtype)
    ladder = [
        -math.inf,
        limits.min,
        -limits.tiny / 2,
        -0.0,
        0.0,
        limits.tiny / 2,
        math.inf,
        -math.nan,
        math.nan,
    ]
    # Channel c draws from the lowest c + 1 values, so that each value wins somewhere.
    picks = (normal(500, 9).abs() * 1000).long() % torch.arange(1, 10)
    check_max(torch.tensor(ladder, dtype=dtype)[picks], pillars(500, backend.device))


@pytest.mark.parametrize(("count", "channels"), [(0, 4), (1, 3), (40, 0), (500, 1030)])
def test_max_of_odd_and_empty_shapes(backend, count, channels):
    check_max(normal(count, channels), pillars(count, backend.device))


def test_max_leaves_out_what_the_caps_dropped(backend):
    check_max(normal(900, 8), pillars(900, backend.device, max_points=70, max_voxels=9))


def test_each_level_of_vector_instructions(cpu_level):
    for dtype, channels in zip(DTYPES, (117, 21, 6), strict=True):
        check_max(normal(300, channels, dtype=dtype), pillars(300))
        check_bev("cpu", 50, channels, 2, (2, 5, 7), dtype)


def test_a_real_sweep_equals_scatter_reduce(backend, mini_cut):
    points = torch.from_numpy(np.fromfile(next((mini_cut / "original").iterdir()), np.float32)).view(-1, 5)
    points = points.to(backend.device)
    voxels = ops.voxelize(points, (0.6, 0.6, 8), (-54, -54, -5, 54, 54, 3))
    kept = voxels.point_voxel >= 0
    index = voxels.point_voxel[kept].long()[:, None].expand(-1, 5)
    expected = voxels.features.scatter_reduce(0, index, points[kept], "amax", include_self=False)
    bev = ops.to_bev(ops.voxel_max(points, voxels), voxels.coords, 1, voxels.grid)
    assert torch.equal(bev[0][:, voxels.coords[:, 2], voxels.coords[:, 3]].T, expected)
    assert bev.count_nonzero() == expected.count_nonzero()


def check_bev(device, count, channels, batch_size, grid, dtype, memory_format=torch.channels_last):
    height, rows, columns = grid
    cells = normal(batch_size * math.prod(grid)).argsort()[:count].sort().values
    batch, y, x, z = torch.unravel_index(cells, (batch_size, rows, columns, height))
    coords = torch.stack([batch, z, y, x], 1).int()
    leaf = normal(count, channels, dtype=dtype).requires_grad_()
    dense = leaf.new_zeros(batch_size, channels, *grid)
    dense[batch, :, z, y, x] = leaf
    expected = dense.flatten(1, 2)
    upstream = normal(*expected.shape, dtype=dtype, seed=2).contiguous(memory_format=memory_format)
    expected.backward(upstream)
    for to_bev in (ops.to_bev, ops.to_bev_twin):
        features = leaf.detach().to(device).requires_grad_()
        bev = to_bev(features, coords.to(device), batch_size, grid)
        bev.backward(upstream.to(device))
        assert bev.permute(0, 2, 3, 1).is_contiguous()
        assert_identical(bev, expected)
        assert_identical(features.grad, leaf.grad)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("channels", "height"), [(32, 1), (5, 1), (16, 2), (3, 2), (8, 3), (2, 70)])
def test_bev_equals_dense_indexing(backend, dtype, channels, height):
    check_bev(backend.device, 60, channels, 3, (height, 5, 7), dtype)


@pytest.mark.parametrize(
    ("count", "channels", "grid"),
    [(0, 4, (2, 3, 3)), (1, 1, (1, 1, 1)), (18, 4, (2, 3, 3)), (4, 0, (1, 2, 2))],
)
def test_bev_of_empty_and_full_grids_under_a_channels_first_gradient(backend, count, channels, grid):
    check_bev(backend.device, count, channels, 1, grid, torch.float32, torch.contiguous_format)


def test_slices_that_are_unaligned_or_strided(backend):
    voxels = pillars(200, backend.device)
    storage = normal(200 * 16 + 1).to(backend.device)
    for features in (storage[1:].view(200, 16), storage[1:].view(16, 200).T):
        assert torch.equal(ops.voxel_max(features, voxels), ops.voxel_max_twin(features, voxels))
        inputs = features[: len(voxels.coords)], voxels.coords, 1, voxels.grid
        assert torch.equal(ops.to_bev(*inputs), ops.to_bev_twin(*inputs))


def test_numpy_arrays():
    points, grid = normal(100, 4), ((1, 1, 1), (-2, -2, -1, 2, 2, 1))
    results = []
    for given in (points, points.numpy()):
        voxels = ops.voxelize(given, *grid)
        results.append(ops.to_bev(ops.voxel_max(given, voxels), voxels.coords, 1, voxels.grid))
    np.testing.assert_array_equal(results[1], results[0].numpy(), strict=True)


def test_coords_outside_the_grid_are_never_written(backend):
    coords = torch.tensor([[0, 0, 1, 1], [0, 0, 0, 2]], dtype=torch.int32, device=backend.device)
    inputs = torch.ones(2, 4, device=backend.device), coords, 1, (1, 2, 2)
    if backend.name == "cpu":
        with pytest.raises(ScatrError, match=r"coords\[1\] is \(0, 0, 0, 2\)"):
            ops.to_bev(*inputs)
    else:
        assert ops.to_bev(*inputs).sum() == 4


def test_bad_arguments_are_named():
    voxels = pillars(10)
    with pytest.raises(ScatrError, match=r"point_features must be .* \[10, C\], not float32 \[9, 4\]"):
        ops.voxel_max(normal(9, 4), voxels)
    with pytest.raises(ScatrError, match="not float64"):
        ops.to_bev(voxels.features.double(), voxels.coords, 1, voxels.grid)
    with pytest.raises(ScatrError, match=r"int32 \[V, 4\], not int64"):
        ops.to_bev(voxels.features, voxels.coords.long(), 1, voxels.grid)
    with pytest.raises(ScatrError, match="limit"):
        ops.to_bev(voxels.features, voxels.coords, 1, (2**12, 2**12, 2**12))


def test_opcheck():
    voxels, features = pillars(30), normal(30, 4).requires_grad_()
    maxima = ops.voxel_max(features, voxels).detach().requires_grad_()
    groups = voxels.order, voxels.point_voxel, voxels.starts, voxels.counts
    torch.library.opcheck(torch.ops.scatr.voxel_max.default, (features, *groups))
    torch.library.opcheck(torch.ops.scatr.to_bev.default, (maxima, voxels.coords, [1, *voxels.grid]))
