import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from scatr.model.backbones.lidar import LidarBackbone
from scatr.model.fitter import BoxFitter, Prior
from scatr.model.point_lookup import _directions
from scatr.model.queries import Predictions, decode_boxes, encode_boxes
from scatr.model.settings import ModelSettings
from scatr.training.compiled import compile_step
from tests.training.tiny import DENOISING, build, collate, frame

CAR = (10.3, -6.1, -1.0, 4.4, 1.8, 1.6, 0.6)


def corner(yaw):
    """Points on the back and on one side of CAR, were it turned to `yaw`."""
    outline = np.concatenate([np.linspace(-2.2, 2.2, 30) + 0.9j, -2.2 + 1j * np.linspace(-0.9, 0.9, 12)])
    place = outline * np.exp(1j * yaw) + complex(*CAR[:2])
    return np.column_stack([place.real, place.imag, np.full((42, 3), (-1, 0, 0))]).astype(np.float32)


def state(box=CAR, velocity=(0.0, 0.0)):
    return encode_boxes(torch.tensor(box), torch.tensor(velocity))[None, None, None]


@pytest.fixture
def fitter():
    return BoxFitter(ModelSettings(fit_points=32), classes=2).eval()


def fit(fitter, rough, earlier, score, elapsed):
    index = fitter.lookup.index(LidarBackbone.collate([corner(0.6)]))
    zeros = torch.zeros(1, 1, 1, 64)
    prior = Prior(earlier, torch.full((1, 1, 1), score), torch.tensor([elapsed]))
    _, predictions = fitter(index, zeros, Predictions(zeros[..., :2], rough, zeros[..., :2]), prior)
    return (values.detach().flatten() for values in decode_boxes(predictions.boxes))


def test_a_box_reads_its_own_points_in_its_own_frame(fitter):
    ground = corner(0.0) - np.float32([0, 0, 0.8, 0, 0])
    far = corner(0.6) + np.float32([0, 6, 0, 0, 0])
    index = fitter.lookup.index(LidarBackbone.collate([far, np.concatenate([ground, far, corner(0.6)])]))
    boxes = state().expand(2, -1, -1, -1)
    points, counts, _ = fitter.lookup.around(index, boxes, boxes[..., 7:8], boxes[..., 6:7])
    ahead, left = points[1, 0, 0, :, :2].T
    assert counts[0] == 0
    assert counts[1] > 35
    assert (((left - 0.9).abs() < 0.1) | ((ahead + 2.2).abs() < 0.1)).all()
    assert min(ahead.max() - ahead.min() - 4, left.max() - left.min() - 1.5) > 0


@pytest.mark.parametrize("yaw", [0.0, 0.3, -0.6])
def test_directions_between_points_give_a_corner_its_angle(yaw):
    cos, sin = _directions(torch.from_numpy(corner(yaw)))[2:4]
    assert torch.atan2(sin, cos) / 4 == pytest.approx(yaw, abs=0.03)


@pytest.mark.parametrize("elapsed", [0.1, 0.5, -0.5])
def test_at_full_gain_a_track_takes_the_velocity_that_it_showed(fitter, elapsed):
    """It was expected to move at (2, 0), and moved at (5, 1). Its size is held, and so is its heading."""
    fitter.refine.bias.data[10:13] = torch.tensor([-20.0, -20, 20])
    found = (CAR[0] + 3 * elapsed, CAR[1] + elapsed, -1.0, 3.0, 1.5, 1.2, -1.0)
    box, velocity = fit(fitter, state(found), state(velocity=(2.0, 0.0)), 0.5, elapsed)
    torch.testing.assert_close(velocity, torch.tensor([5.0, 1.0]), atol=1e-3, rtol=0)
    torch.testing.assert_close(box, torch.tensor([*found[:3], *CAR[3:]]))


@pytest.mark.parametrize("front", [1.0, -1.0])
def test_a_new_box_turns_by_half_the_axis_angle_and_then_to_its_front(fitter, front):
    fitter.refine.bias.data[[6, 7, 14]] = torch.tensor([np.cos(2.0) - 1, np.sin(2.0), front]).float()
    box, _ = fit(fitter, state(), torch.zeros(1, 1, 1, 10), 0.0, 0.0)
    assert box[6] == pytest.approx(1.6 if front > 0 else 1.6 - np.pi, abs=1e-3)
    torch.testing.assert_close(box[:6], torch.tensor(CAR[:6]))


def test_it_compiles_once_whatever_the_points_and_trains_on_none():
    model, criterion = build(
        *DENOISING, "model.track_layers=1", "model.level_ground=true", "model.fit_points=8"
    )
    torch.compiler.reset()
    compile_step(model, criterion, counter := CompileCounter())
    tracks = criterion.no_tracks(model)
    for points in (500, 0):
        result = criterion(model, collate([frame(points=points, starts_clip=bool(points))]), tracks)
        sum(result.losses.values()).backward()
        tracks = result.tracks
    assert counter.frame_count == 2
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.fitter.parameters())
