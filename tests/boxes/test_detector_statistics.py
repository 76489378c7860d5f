import numpy as np
import pytest
import torch
from scipy.special import expit

from scatr.data.detections import DetectorStatistics, moved_states
from scatr.geometry import boxes_to_sensor, boxes_to_world, inverse_pose, make_pose
from scatr.model.queries import encode_boxes
from scatr.tracks import NO_TRACKS, Tracks


def random_pose(random, scale=(1, 1, 1)):
    """A sensor that leans a little, far from the origin."""
    pose = make_pose(random.uniform(-1e6, 1e6, 3), random.normal(size=4) * (1, 0.02, 0.02, 1))
    return pose @ np.diag([*scale, 1])


def detections(random, scores, pose=None, names=None):
    count = len(scores)
    boxes = random.uniform([-50, -50, -2, 1, 1, 1, -3], [50, 50, 0, 5, 2, 2, 3], (count, 7))
    placed = boxes_to_world(np.eye(4) if pose is None else pose, boxes, random.normal(size=(count, 2)))
    return Tracks(np.full(count, -1), np.array(names or ["car"] * count), np.array(scores, float), *placed)


@pytest.mark.parametrize("seed", range(5))
def test_states_are_the_boxes_as_the_sensor_sees_them(seed):
    random = np.random.default_rng(seed)
    pose, mirrored = random_pose(random), np.diag([1.1, -1.1, 1.1, 1])
    np.testing.assert_allclose(inverse_pose(pose @ mirrored), np.linalg.inv(pose @ mirrored), atol=1e-8)
    found = detections(random, random.random(9), pose)
    found.velocities[0] = 0  # which means unknown

    def expected(world_from_sensor):
        seen = boxes_to_sensor(world_from_sensor, found.boxes, found.velocities)
        seen[1][0] = np.nan
        return encode_boxes(*map(torch.from_numpy, seen))

    states = DetectorStatistics().observe(found, pose)[1].states
    np.testing.assert_allclose(states, expected(pose), atol=1e-5)
    np.testing.assert_allclose(
        moved_states(states, mirrored), expected(pose @ np.linalg.inv(mirrored)), atol=1e-5
    )


@pytest.mark.parametrize("written", [lambda x: x, expit, lambda x: 100 * expit(x)])
def test_cues_place_a_score_in_its_range_on_any_scale(written):
    logits = np.array([-2.0, 0.0, 1.0, 4.0])
    found = detections(np.random.default_rng(0), written(logits))
    _, frame = DetectorStatistics().observe(found, np.eye(4))
    excess = logits + 2
    expected = np.arcsinh(logits / 2), 4 * excess / 6 - 2, np.log1p(excess) - 1, np.log((excess + 0.3) / 3.05)
    np.testing.assert_allclose(frame.cues.T, expected, atol=1e-5)


@pytest.mark.parametrize(("names", "recurring"), [(["car", "car"], 1), (["bus", "car"], 0)])
def test_a_weak_box_recurs_only_in_its_own_class(names, recurring):
    first, _ = DetectorStatistics().observe(detections(np.random.default_rng(0), [0.1, 0.9]), np.eye(4))
    before = first.numbers.copy()
    _, frame = first.observe(detections(np.random.default_rng(0), [0.1, 0.9], names=names), np.eye(4))
    assert frame.context[6] == pytest.approx(4 * (recurring + 1) / 3 - 2, abs=1e-4)
    assert (first.numbers == before).all()


def test_frames_with_no_box_leave_no_trace():
    statistics, frame = DetectorStatistics().observe(NO_TRACKS, np.eye(4))
    assert not frame.context.any()
    found = detections(np.random.default_rng(0), [0.1, 0.9])
    ours, fresh = (each.observe(found, np.eye(4))[1] for each in (statistics, DetectorStatistics()))
    assert (ours.context == fresh.context).all()
