import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from scatr.errors import ScatrError
from scatr.geometry import make_pose
from scatr.sim.raycast import BOX, CYLINDER, ELLIPSOID, Primitives, cast_rays

MAX_RANGE = 30.0


def unit(x, y, z):
    rays = np.array(np.broadcast_arrays(x, y, z))
    return np.ascontiguousarray(rays / np.linalg.norm(rays, axis=0), np.float32)


def spinning():
    azimuths = np.linspace(3.1, -3.1, 61)
    return unit(np.cos(azimuths), np.sin(azimuths), np.linspace(-1.5, 1.5, 12)[:, None])


def pinhole():
    return unit(1.0, np.linspace(1, -1, 37), np.linspace(0.6, -0.6, 20)[:, None])


def gauge(shape, points):
    """At most 1 inside the unit shape."""
    x, y, z = np.abs(np.moveaxis(points, -1, 0))
    if shape == BOX:
        return np.maximum(np.maximum(x, y), z)
    return np.maximum(np.hypot(x, y), z) if shape == CYLINDER else np.sqrt(x * x + y * y + z * z)


def march(shape, origin, rays):
    """Where rays enter a shape, by search alone: the gauge is convex along a ray."""
    low, high = np.zeros(len(rays)), np.full(len(rays), MAX_RANGE)

    def depth(t):
        return gauge(shape, origin + t[:, None] * rays)

    for _ in range(40):
        a, b = (2 * low + high) / 3, (low + 2 * high) / 3
        falling = depth(a) > depth(b)
        low, high = np.where(falling, a, low), np.where(falling, high, b)
    hit, low = (depth(high) < 1) & (gauge(shape, origin) > 1), np.zeros(len(rays))
    for _ in range(25):
        middle = (low + high) / 2
        outside = depth(middle) > 1
        low, high = np.where(outside, middle, low), np.where(outside, high, middle)
    return np.where(hit, high, MAX_RANGE)


@pytest.mark.parametrize("grid", [spinning, pinhole])
@pytest.mark.parametrize("seed", range(3))
def test_hits_match_a_search_along_every_ray(grid, seed, cpu_level):
    rng, directions, count = np.random.default_rng(seed), grid(), 30
    pose = make_pose(np.array([900.0, -400, 2]), rng.normal(size=4))
    axes = Rotation.from_quat(rng.normal(size=(count, 4))).as_matrix() * rng.lognormal(
        0.2, 0.7, (count, 1, 3)
    )
    centres = pose[:3, 3] + rng.normal(0, 7, (count, 3))
    poses = np.concatenate([axes, centres[..., None]], axis=2).astype(np.float32)
    shapes = rng.choice([BOX, CYLINDER, ELLIPSOID], count).astype(np.int32)
    dither = rng.random(directions.shape[1:], np.float32)
    hits = cast_rays(
        Primitives(shapes, poses, np.ones(count, np.float32)), pose, directions, dither, MAX_RANGE
    )

    to_unit = np.linalg.inv(poses[:, :, :3].astype(float))
    origins = np.einsum("pij,pj->pi", to_unit, pose[:3, 3] - poses[:, :, 3])
    turns, rays = to_unit @ pose[:3, :3], directions.reshape(3, -1).T
    ranges = np.array([march(shapes[p], origins[p], rays @ turns[p].T) for p in range(count)])
    nearest = np.where(ranges.min(axis=0) < MAX_RANGE, ranges.argmin(axis=0), -1)
    assert (nearest >= 0).sum() > 50
    np.testing.assert_array_equal(hits.primitives.ravel(), nearest)
    np.testing.assert_allclose(hits.ranges.ravel(), ranges.min(axis=0), atol=2e-3)

    normals, nudges = hits.normals.reshape(3, -1).T, 1e-7 * np.eye(3)
    assert not normals[nearest < 0].any()
    for p in np.unique(nearest[nearest >= 0]):
        on = (rays * ranges[p, :, None])[nearest == p, None]
        ahead, behind = (gauge(shapes[p], origins[p] + (on + d) @ turns[p].T) for d in (nudges, -nudges))
        slope = (ahead - behind) / np.linalg.norm(ahead - behind, axis=1, keepdims=True)
        np.testing.assert_allclose(normals[nearest == p], slope, atol=1e-2)


def walls(*opacities):
    poses = [np.column_stack([np.diag([0.1, 50, 50]), (2 + n, 0, 0)]) for n in range(len(opacities))]
    return Primitives(np.zeros(len(opacities), np.int32), np.float32(poses), np.float32(opacities))


def test_opacity_is_the_share_of_rays_that_stop():
    directions = pinhole()
    dither = np.linspace(0, 1, directions[0].size, endpoint=False, dtype=np.float32).reshape(20, 37)
    hits = cast_rays(walls(0.3, 1), np.eye(4), directions, dither, MAX_RANGE)
    assert np.bincount(hits.primitives.ravel()) / dither.size == pytest.approx([0.3, 0.7], abs=0.01)


def test_columns_out_of_order_are_refused():
    directions = np.ascontiguousarray(pinhole()[:, :, ::-1])
    with pytest.raises(ScatrError, match="clockwise"):
        cast_rays(walls(1), np.eye(4), directions, np.zeros((20, 37), np.float32), MAX_RANGE)
