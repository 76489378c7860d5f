"""Tracking on a GPU: the graph against plain launches, and sweeps on the device against those on the host."""

import itertools

import numpy as np
import pytest
import torch

from scatr import Tracker
from scatr.data.images import Views
from scatr.data.plausibility import Stream
from scatr.data.sensor import Sensor
from scatr.data.settings import PointFormat
from scatr.data.sweeps import Sweep
from scatr.errors import ScatrError
from scatr.model.backbones.image_anchors import _inverse
from scatr.model.file import ModelCard
from scatr.model.settings import TrackingSettings
from scatr.tracking.live_sweeps import DeviceSweeps, HostSweeps
from scatr.tracking.scenes import prefetched
from tests.tracking.tiny import assert_same_tracks
from tests.training.tiny import CLASSES, PAPER, build

MODELS = {"pillars": (), "paper": PAPER, "fitter": ("model.level_ground=true", "model.fit_points=8")}
UNCHECKED = Sensor(check_mounting=False)


def make_tracker(device, *recipe, precision="float32"):
    model, _ = build(*recipe, "model.track_layers=1")
    card = ModelCard(
        model.settings, PointFormat(sweeps=3), TrackingSettings(threshold=0.0), CLASSES, CLASSES, 3, 0.5
    )
    return Tracker(card, model.fold().to(device), UNCHECKED, precision)


def drive(count, top=255.0):
    """Sweeps of changing size, with a long gap before the last."""
    random = np.random.default_rng(0)
    for index in range(count):
        points = random.uniform([-20, -20, -2, 0], [20, 20, 2, top], (400 + index, 4)).astype("f4")
        pose = np.eye(4)
        cos, sin = np.cos(0.05 * index), np.sin(0.05 * index)
        pose[:2] = [cos, -sin, 0, 0.4 * index], [sin, cos, 0, 0]
        yield points, pose, 0.1 * index + 5 * (index == count - 1)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_the_graph_gives_the_tracks_of_plain_launches(gpu, name, precision, monkeypatch):
    graphed = make_tracker(gpu, *MODELS[name], precision=precision)
    monkeypatch.setenv("SCATR_GRAPHS", "0")
    plain = make_tracker(gpu, *MODELS[name], precision=precision)
    assert_same_tracks(*([tracker.step(*sweep) for sweep in drive(4)] for tracker in (graphed, plain)), 1e-4)
    graph = graphed._queries.model_step.graph
    assert (graph.recordings, graph.failed) == (1, False)
    assert graphed.frame.predictions.boxes.dtype == torch.float32


@pytest.mark.parametrize("name", MODELS)
def test_the_gpu_gives_the_tracks_of_the_cpu(gpu, name, monkeypatch):
    tracker = make_tracker(gpu, *MODELS[name])
    ours = [tracker.step(torch.from_numpy(points).to(gpu), *rest) for points, *rest in drive(10)]
    monkeypatch.setattr("scatr.runtime.device.GPU_TYPES", ("cuda",))
    tracker = make_tracker("cpu", *MODELS[name])
    assert_same_tracks(ours, [tracker.step(*sweep) for sweep in drive(10)], atol=0.01)


def test_the_graph_grows_with_the_voxels(gpu, monkeypatch):
    monkeypatch.setattr("scatr.tracking.model_step.LEAST_SPARE", 0)
    graphed = make_tracker(gpu, *PAPER)
    monkeypatch.setenv("SCATR_GRAPHS", "0")
    plain, (points, pose, _) = make_tracker(gpu, *PAPER), next(drive(2))
    frames = [np.pad(points[:size], [(0, 0), (0, 1)]) for size in (0, 3, 12, 50, 200, 20, 400)]
    tracks = ([t.advance(frame, pose, i / 2) for i, frame in enumerate(frames)] for t in (graphed, plain))
    assert_same_tracks(*tracks, 1e-4)
    assert not graphed._queries.model_step.graph.failed


def test_a_camera_model_replays_whole(gpu, monkeypatch):
    recipe = "model.backbone=camera", "model.encoder_widths=8,8"
    graphed = make_tracker(gpu, *recipe)
    monkeypatch.setenv("SCATR_GRAPHS", "0")
    plain, random = make_tracker(gpu, *recipe), np.random.default_rng(0)
    lens = np.array([[[0.5, 0.5, 0, 0], [0, 0.5, -1, 0], [0, 1, 0, 0]]], "f4")
    frames = [
        Views(random.integers(0, 255, (1, 32, 64, 3), "u1"), lens, np.array([0, 0, 1], "f4"))
        for _ in range(3)
    ]
    tracks = (
        [t.advance(views, np.eye(4), i / 2) for i, views in enumerate(frames)] for t in (graphed, plain)
    )
    assert_same_tracks(*tracks, 1e-4)
    assert graphed._queries.model_step.graph.recording
    matrices = torch.randn(5, 2, 3, 3, dtype=torch.float64, device=gpu)
    torch.testing.assert_close(_inverse(matrices), torch.linalg.inv(matrices))


def test_the_default_precision_follows_the_hardware_whatever_the_models_size(gpu):
    assert make_tracker(gpu, precision="auto")._queries.precision == "auto"


@pytest.mark.parametrize(
    ("sensor", "top", "columns", "point_format"),
    [
        ({}, 255, 4, PointFormat(sweeps=3, near=5.0)),
        ({"heading": 0, "pitch": 5, "body": (-9, -4, 6, 5)}, 1, 4, PointFormat(sweeps=20, max_age=9.0)),
        ({"intensity_max": 1000, "height": 1}, 1100, 5, PointFormat(near=5.0, near_in_past_only=True)),
        ({}, 255, 3, PointFormat(intensity=False, near=0.0)),
    ],
)
def test_sweeps_on_the_device_merge_as_on_the_host(gpu, sensor, top, columns, point_format, monkeypatch):
    sensor, seen = Sensor(**sensor, check_mounting=False), []
    host, device = HostSweeps(sensor, point_format), DeviceSweeps(sensor, point_format, gpu)
    monkeypatch.setattr(device.stream, "take", lambda *a: seen.append(a) or Stream.take(device.stream, *a))
    on_host, on_device = [], []
    for points, pose, time in itertools.islice(drive(20, top), 19):
        points[:3] = [np.nan, 9, 0, 0], [9, 9, 0, np.inf], [5, 0, 0, -1]
        points = np.column_stack([points, points])[:, :columns].astype("f8")
        given = torch.tensor(points, device=gpu)
        on_host.append(Sweep(host.take(points, pose, time), pose, time))
        on_device.append(Sweep(device.take(given, pose, time), pose, time))
        given.zero_()  # as a driver reuses its buffer
        merged = device.merge(on_device).cpu().numpy()
        np.testing.assert_allclose(merged[np.isfinite(merged).all(1)], host.merge(on_host), atol=1e-4)
    assert len(seen) == 7


def test_a_bad_sweep_on_the_device_is_refused(gpu):
    tracker, (points, pose, time) = make_tracker(gpu), next(drive(2, top=60_000))
    with pytest.raises(ScatrError, match="intensity_max"):
        tracker.step(torch.from_numpy(points).to(gpu), pose, time)
    for points, pose, time in drive(9):
        tracker.add_sweep(torch.from_numpy(points).to(gpu), pose, time)
    with pytest.raises(ScatrError, match="a row for each point"):
        tracker.step(torch.from_numpy(points.T).to(gpu), pose, time + 1)


def test_prefetching_keeps_the_order_and_raises_in_turn():
    def frames():
        yield from range(3)
        raise ScatrError("cut short")

    ahead = prefetched(frames())
    assert [next(ahead) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(ScatrError, match="cut short"):
        next(ahead)
    assert list(prefetched(iter(range(3)))) == [0, 1, 2]
