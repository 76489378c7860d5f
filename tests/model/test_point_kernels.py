"""The leveller's and the point lookup's CPU kernels, beside their twins."""

import numpy as np
import pytest
import torch

from scatr.errors import ScatrError
from scatr.model.backbones.lidar import LidarBackbone
from scatr.model.ground import Leveller
from scatr.model.point_lookup import PointLookup
from scatr.model.queries import encode_boxes
from scatr.model.settings import ModelSettings
from scatr.ops import fused

pytestmark = pytest.mark.usefixtures("cpu_level")
RANGE = (-30.0, -50.0, -5.0, 42.0, 46.0, 3.0)


@pytest.fixture(params=[1, 3], autouse=True)
def threads(request, set_threads):
    set_threads(request.param)


def clouds(*sizes):
    """Sloping, wavy ground with things on it, some of it out of range, and a few NaNs and infinities."""
    rng, found = np.random.default_rng(0), []
    for size in sizes:
        x, y = rng.normal(0, 20, (2, size))
        z = rng.normal(0, 0.04) * x + 0.4 * np.sin(y / 15) - 1.8 + 3 * rng.random(size) ** 3
        points = np.column_stack([x, y, z, rng.random((size, 2))]).astype(np.float32)
        for row, value in enumerate((np.nan, np.inf, -np.inf) * 3 * (size > 9)):
            points[row, row // 3] = value
        found.append(points)
    return LidarBackbone.collate(found)


@pytest.mark.parametrize("sizes", [(0,), (5,), (30_001, 0, 900)])
def test_levelling_equals_its_twin(sizes):
    leveller, batch = Leveller(ModelSettings(point_range=RANGE)), clouds(*sizes)
    (levelled, ground), (expected, expected_ground) = leveller(batch), leveller.twin(batch)
    torch.testing.assert_close(ground.rise, expected_ground.rise, atol=2e-5, rtol=0)
    torch.testing.assert_close(levelled.points, expected.points, atol=2e-5, rtol=0, equal_nan=True)


def test_a_batch_may_have_more_columns_and_wider_sample_numbers():
    settings, batch = ModelSettings(), clouds(500, 300)
    wider = batch._replace(points=torch.nn.functional.pad(batch.points, (0, 2)), samples=batch.samples.long())
    found, expected = (PointLookup(settings).index(Leveller(settings)(each)[0]) for each in (wider, batch))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_levelling_refuses_a_sample_that_is_not_in_the_batch():
    with pytest.raises(ScatrError, match="out of range"):
        Leveller(ModelSettings())(clouds(20, 20)._replace(size=1))


@pytest.mark.parametrize("samples", [8, 21, 32])
@pytest.mark.parametrize("sizes", [(0,), (60_000, 0, 900)])
def test_the_points_around_boxes_equal_the_twin_s(monkeypatch, sizes, samples):
    lookup, batch = PointLookup(ModelSettings(point_range=RANGE, fit_points=samples)), clouds(*sizes)
    rng, shape = np.random.default_rng(1), (len(sizes), 2, 40)
    placed = rng.uniform((-45, -55, -2, 0.05, 0.05, 1, -4), (45, 55, 1, 25, 3, 3, 4), (*shape, 7))
    boxes = encode_boxes(torch.tensor(placed).float(), torch.zeros(*shape, 2))
    boxes[0, 0, 0, 0] = 1e30
    index = lookup.index(batch)
    found = lookup.around(index, boxes, boxes[..., 7:8], boxes[..., 6:7])
    monkeypatch.setattr(fused, "enabled", False)
    torch.testing.assert_close(index, lookup.index(batch), atol=0, rtol=0)
    expected = lookup.around(index, boxes, boxes[..., 7:8], boxes[..., 6:7])
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    assert found.counts.any() == any(sizes)
