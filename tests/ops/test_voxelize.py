"""voxelize against a point-by-point loop, torch.unique and its twin."""

import math

import numpy as np
import pytest
import torch

from scatr import ops
from scatr.errors import ScatrError

SIZE, RANGE = (0.5, 0.25, 1.0), (-4, -2, -1, 4, 2, 2)
PAPER = (0.075, 0.075, 0.2), (-54, -54, -5, 54, 54, 3)
INDEX_FIELDS = ("coords", "point_voxel", "counts", "order", "starts")


def cloud(count, channels=4, spread=2.0, seed=0):
    return torch.randn(count, channels, generator=torch.Generator().manual_seed(seed)) * spread


def samples(count, batch_size):
    return torch.randint(batch_size, (count,), generator=torch.Generator().manual_seed(1))


def one_by_one(points, size, bounds, batch_index=None, batch_size=1, max_points=None, max_voxels=None):
    """Each voxel's points as spconv's sequential loop finds them, keyed and sorted by (batch, y, x, z)."""
    low, high, size = np.float32(bounds[:3]), np.float32(bounds[3:]), np.float32(size)
    last = np.array(ops.grid_shape(size, bounds)[::-1]) - 1
    members, opened = {}, [0] * batch_size
    for i, xyz in enumerate(points[:, :3].numpy()):
        if not ((low <= xyz) & (xyz < high)).all():
            continue
        x, y, z = np.minimum(np.floor((xyz - low) / size).astype(int), last).tolist()
        batch = 0 if batch_index is None else int(batch_index[i])
        if (batch, y, x, z) not in members:
            if opened[batch] == max_voxels:
                continue
            opened[batch] += 1
        members.setdefault((batch, y, x, z), []).append(i)
    return {key: members[key][:max_points] for key in sorted(members)}


def on(device, options):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}


def check(device, points, size=SIZE, bounds=RANGE, **options):
    """Checks values and gradients against the loop, and the grouping against the twin."""
    members = one_by_one(points, size, bounds, **options)
    point_voxel = torch.full((len(points),), -1, dtype=torch.int32)
    for voxel, group in enumerate(members.values()):
        point_voxel[group] = voxel
    counts = torch.tensor([len(group) for group in members.values()], dtype=torch.int32)
    exact, kept = points.double().requires_grad_(), point_voxel >= 0
    means = exact.new_zeros(len(counts), exact.shape[1]).index_add(0, point_voxel[kept], exact[kept])
    means = means / counts[:, None]
    upstream = cloud(*means.shape, seed=2)
    means.backward(upstream.double())

    results = []
    for voxelize, tolerance in ((ops.voxelize, 1e-6), (ops.voxelize_twin, 1e-4)):  # the twin sums in float32
        leaf = points.detach().to(device).requires_grad_()
        voxels = voxelize(leaf, size, bounds, **on(device, options))
        voxels.features.backward(upstream.to(device))
        assert voxels.coords.tolist() == [[batch, z, y, x] for batch, y, x, z in members]
        torch.testing.assert_close(voxels.point_voxel.cpu(), point_voxel)
        torch.testing.assert_close(voxels.counts.cpu(), counts)
        torch.testing.assert_close(
            voxels.features.cpu(), means.float(), rtol=tolerance, atol=tolerance, equal_nan=True
        )
        torch.testing.assert_close(leaf.grad.cpu(), exact.grad.float())
        results.append(voxels)
    assert_same_groups(*results)
    return results[0]


def assert_same_groups(ours, theirs):
    for field in INDEX_FIELDS:
        torch.testing.assert_close(getattr(ours, field).cpu(), getattr(theirs, field).cpu(), msg=field)
    assert (ours.grid, ours.batch_size) == (theirs.grid, theirs.batch_size)


@pytest.mark.parametrize(
    ("max_points", "max_voxels"), [(None, None), (2, None), (None, 37), (1, 1), (3, 190)]
)
def test_an_interleaved_batch_under_each_cap(backend, max_points, max_voxels):
    batch_index = samples(1500, 3) * 2  # the odd samples are empty
    batch_index[:400] = 0  # so that a cap can bind in one sample alone
    options = {"max_points": max_points, "max_voxels": max_voxels}
    check(backend.device, cloud(1500, 5), batch_index=batch_index, batch_size=6, **options)


@pytest.mark.parametrize(("count", "channels"), [(0, 3), (1, 3), (2, 4), (33, 7), (257, 8), (300, 19)])
def test_odd_and_empty_shapes(backend, count, channels):
    check(backend.device, cloud(count, channels, spread=0.4), max_voxels=20)


def test_no_point_in_range(backend):
    voxels = check(backend.device, cloud(50) + 100)
    assert (voxels.features.shape, voxels.coords.shape) == ((0, 4), (0, 4))


@pytest.mark.parametrize("max_points", [None, 10, 300])
def test_crowded_pillars(backend, max_points):
    points = torch.cat([cloud(1500, 5, spread=0.2), cloud(300, 5)])[samples(1800, 1800).argsort()]
    voxels = check(backend.device, points, (0.5, 0.5, 3), max_points=max_points)
    assert voxels.grid == (1, 8, 16)
    assert voxels.counts.max() >= (max_points or 301)


@pytest.mark.parametrize(
    "size", [(2, 2, 0.003), (8, 4, 3), (3, 0.7, 2)], ids=["tall", "one cell", "cut short"]
)
def test_any_grid(backend, size):
    check(backend.device, cloud(700), size)


def test_ranges_are_half_open_and_nothing_in_them_is_lost(backend):
    size, bounds = (0.3, 0.3, 0.2), PAPER[1]
    low, high = torch.tensor(bounds, dtype=torch.float32).view(2, 3)
    edges = [low, high.nextafter(low), high, low.nextafter(2 * low)]
    points = torch.cat([torch.diag(edge) for edge in edges])
    voxels = check(backend.device, points, size, bounds)
    assert (voxels.point_voxel >= 0).tolist() == [True] * 6 + [False] * 6
    assert voxels.coords.amax(0).tolist() == [0, 39, 359, 359]


def test_non_finite_coordinates_are_dropped_and_other_columns_stay_in_their_voxel(backend):
    points = cloud(200, spread=0.5)
    for row, value in enumerate([math.nan, math.inf, -math.inf, 3e38] * 3):
        points[row, row % 3] = value
    points[12] = torch.tensor([0, 0, 0, math.nan])
    voxels = check(backend.device, points)
    assert (voxels.point_voxel[:12] == -1).all()
    assert voxels.features.isnan().sum() == 1


def test_a_real_sweep_equals_torch_unique(backend, mini_cut):
    points = torch.from_numpy(np.fromfile(next((mini_cut / "original").iterdir()), np.float32)).view(-1, 5)
    size, bounds = PAPER
    low, high = torch.tensor(bounds).view(2, 3)
    inside = points[((points[:, :3] >= low) & (points[:, :3] < high)).all(1)]
    cells = ((inside[:, :3] - low) / torch.tensor(size)).int()
    yxz, inverse, counts = cells[:, [1, 0, 2]].unique(dim=0, return_inverse=True, return_counts=True)
    means = torch.zeros(len(yxz), 5).double().index_add(0, inverse, inside.double()) / counts[:, None]

    voxels = ops.voxelize(points.to(backend.device), size, bounds)
    assert torch.equal(voxels.coords[:, [2, 3, 1]].cpu(), yxz)
    torch.testing.assert_close(voxels.features.cpu(), means.float())
    assert_same_groups(voxels, ops.voxelize_twin(points, size, bounds))


def test_a_crowded_voxel_spread_through_a_long_input_on_a_large_grid(backend):
    """On a GPU its sort takes several windows, and each block of the scan several tiles."""
    points, batch_index = torch.full((400_000, 3), 99.0), torch.ones(400_000, dtype=torch.int64)
    points[::197], points[5::400], batch_index[5::800] = 0.01, cloud(1000, 3), 0
    options = {"batch_index": batch_index, "batch_size": 2, "max_points": 2000, "max_voxels": 300}
    voxels = ops.voxelize(points.to(backend.device), *PAPER, **on(backend.device, options))
    assert (len(voxels.counts), voxels.counts.max()) == (600, 2000)
    assert_same_groups(voxels, ops.voxelize_twin(points, *PAPER, **options))


def test_every_level_and_thread_count_gives_the_same_bits(cpu_level, set_threads):
    points = cloud(60_000, 5) * torch.tensor([8, 8, 1, 1, 1]) * cloud(60_000, 1, 1, seed=3) ** 4
    options = {"batch_index": samples(60_000, 200) // 100 * 199, "batch_size": 200}  # keys of 34 bits
    options |= {"max_points": 10, "max_voxels": 9000}
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(ops.voxelize(points, *PAPER, **options))
    assert len(results[0].counts) == 18_000
    assert torch.equal(results[0].features, results[1].features)
    for voxels in results:
        assert_same_groups(voxels, ops.voxelize_twin(points, *PAPER, **options))


def test_the_padded_form_gives_the_same_map_and_gradient(backend):
    results = []
    for voxelize in (ops.voxelize, lambda *args, **options: ops.voxelize_padded(*args, **options)[0]):
        points = cloud(300).to(backend.device).requires_grad_()
        voxels = voxelize(points, SIZE, RANGE, max_points=2)
        features = voxels.features * ops.voxel_max(points, voxels)
        bev = ops.to_bev(features, voxels.coords, 1, voxels.grid)
        results.append((bev, *torch.autograd.grad(bev.square().sum(), points)))
    torch.testing.assert_close(*results, rtol=0, atol=0)

    padded, count = ops.voxelize_padded(points, SIZE, RANGE, max_voxels=250)
    assert count == len(ops.voxelize(points, SIZE, RANGE).counts) < len(padded.counts) == 250
    assert (padded.coords[count:] == -1).all()
    assert not padded.features[count:].any()
    assert not padded.counts[count:].any()


def test_the_padded_form_reads_nothing_back_and_compiles_whole():
    voxelize_padded, voxel_max, to_bev = ops.voxelize_padded, ops.voxel_max, ops.to_bev

    def encode(points):
        voxels, count = voxelize_padded(points, SIZE, RANGE, max_voxels=100)
        return to_bev(voxel_max(points, voxels), voxels.coords, 1, voxels.grid), count

    assert [out.shape for out in encode(torch.empty(1000, 5, device="meta"))] == [(1, 15, 16, 16), ()]
    compiled = torch.compile(encode, fullgraph=True, backend="eager")
    for count in (50, 300):  # the second size makes the shapes dynamic
        torch.testing.assert_close(compiled(cloud(count)), encode(cloud(count)))


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_strided_points_and_narrow_batch_indices(backend, kind):
    points, batch_index = cloud(200, 8), samples(200, 2).to(torch.uint8)
    expected = ops.voxelize_twin(points[:, ::2], SIZE, RANGE, batch_index=batch_index, batch_size=2)
    points, narrow = (x.numpy() if kind == "numpy" else x.to(backend.device) for x in (points, batch_index))
    voxels = ops.voxelize(points[:, ::2], np.array(SIZE), RANGE, batch_index=narrow, batch_size=2)
    assert type(voxels.features) is type(narrow)
    np.testing.assert_allclose(voxels.features.tolist(), expected.features, atol=1e-6)
    assert voxels.coords.tolist() == expected.coords.tolist()


def test_cupy_arrays_stay_on_the_gpu():
    cupy = pytest.importorskip("cupy")
    if not torch.cuda.is_available():
        pytest.skip("no GPU")

    def pipeline(points):
        voxels = ops.voxelize(points, SIZE, RANGE)
        return ops.to_bev(ops.voxel_max(points, voxels), voxels.coords, 1, voxels.grid)

    points = cloud(500).numpy()
    np.testing.assert_array_equal(pipeline(cupy.asarray(points)).get(), pipeline(points))


@pytest.mark.parametrize("index", [-1, 2, 2**32])
def test_a_batch_index_out_of_range_is_refused(backend, index):
    points, batch_index = torch.zeros(3, 3), torch.tensor([0, index, 1])
    options = on(backend.device, {"points": points, "batch_index": batch_index, "batch_size": 2})
    with pytest.raises(ScatrError, match="from 0 to 1"):
        ops.voxelize(voxel_size=SIZE, point_range=RANGE, **options)
    assert ops.voxelize_padded(voxel_size=SIZE, point_range=RANGE, **options)[0].point_voxel[1] == -1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"points": torch.zeros(5, 2)}, r"float32 \[N, 3 or more\]"),
        ({"points": torch.zeros(5, 3).double()}, "not float64"),
        ({"points": [[0.0, 0.0, 0.0]]}, "not list"),
        ({"points": torch.zeros(1, 3).expand(2**29 + 1, 3)}, "limit of 536,870,912"),
        ({"voxel_size": (1, 1)}, r"voxel_size is \(x, y, z\)"),
        ({"voxel_size": (1, 0, 1)}, "along y"),
        ({"voxel_size": (1e-9, 1, 1)}, "cells along x"),
        ({"voxel_size": (1e-3, 1e-3, 1e-3)}, "limit of 17,179,869,184 cells"),
        ({"point_range": (-4, 4, -2, 2, -1, 2)}, "along y"),
        ({"point_range": (0, 0, 0, 1, 1, math.nan)}, "along z"),
        ({"batch_index": torch.zeros(5)}, "must be integer"),
        ({"batch_index": torch.zeros(4).long()}, r"integer \[5\]"),
        ({"batch_index": np.zeros(5, int)}, "one kind"),
        ({"batch_size": 0}, "batch_size"),
        ({"max_points": 0}, "max_points must be at least 1"),
        ({"max_voxels": -1}, "max_voxels must be at least 1"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ScatrError, match=message):
        ops.voxelize(**{"points": torch.zeros(5, 3), "voxel_size": SIZE, "point_range": RANGE} | changes)


def test_sizes_that_no_float_holds_give_whole_grids():
    assert ops.grid_shape(*PAPER) == ops.grid_shape(*map(np.float32, PAPER)) == (40, 1440, 1440)
    assert ops.grid_shape((0.16, 0.16, 4), (0, -39.68, -3, 69.12, 39.68, 1)) == (1, 496, 432)


@pytest.mark.parametrize("padded", [False, True])
def test_opcheck(padded):
    inputs = cloud(60).requires_grad_(), samples(60, 2), [float(x) for x in (*SIZE, *RANGE)]
    ops.voxelize(inputs[0], SIZE, RANGE)  # registers the op
    torch.library.opcheck(torch.ops.scatr.voxelize.default, (*inputs, [2, 3, 16, 16], 2, 25, padded))
