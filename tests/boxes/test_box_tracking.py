"""The shipped box model, live and through the commands."""

import json
from dataclasses import replace

import numpy as np
import pytest

from scatr import Tracker, track, train
from scatr.cli import run
from scatr.data import open_dataset
from scatr.errors import ScatrError
from scatr.geometry import boxes_to_sensor, make_pose, quaternion_from_yaw
from scatr.metrics import read_submission, score_hota, score_tracking
from scatr.model.file import SHIPPED, read_model_file
from scatr.results.detections import of_classes, read_detections, with_detections
from scatr.results.submission import Submission, frames_by_token
from scatr.sim.boxes.scenes import simulated_boxes
from scatr.tracking.baselines import link_scene
from scatr.tracking.scenes import track_scene
from scatr.tracks import Tracks

CAR = np.array([[3.0, 20, -1, 4.2, 1.8, 1.6, 1.5]])


@pytest.fixture
def tracker():
    return Tracker.load("boxes")


def command(module, *words):
    with pytest.raises(SystemExit) as stop:
        run(module.main, list(map(str, words)))
    return stop.value.code


def live(tracker, scene, scores=lambda s: s, names=lambda n: n, moved=None):
    tracker.reset()
    frames = []
    for frame, found in enumerate(scene.detections):
        pose = scene.world_from_lidar(frame)
        boxes, velocities = boxes_to_sensor(pose, found.boxes, found.velocities)
        classes, time = [names(name) for name in found.classes], scene.times_us[frame] / 1e6
        pose = pose if moved is None else moved @ pose
        frames.append(tracker.step_boxes(boxes, classes, scores(found.scores), pose, time, velocities))
    return Tracks.join(frames)


def test_the_shipped_model_is_small_and_saw_only_simulated_boxes():
    assert (SHIPPED / "boxes.safetensors").stat().st_size < 2e6
    card, _, extra = read_model_file("boxes")
    assert 'root = ""' in card.config
    assert 'start_from = ""' in card.config
    assert not extra


def test_it_beats_simpletrack_on_new_simulated_scenes(tracker):
    scenes = [simulated_boxes(7, number) for number in range(12)]

    def amota(tracks):
        cars = of_classes(Submission.from_frames(frames_by_token(scenes, tracks), "tracking"), ["car"])
        return score_tracking(cars, scenes).summary()["label_metrics"]["amota"]["car"]

    def in_0_to_1(scene):
        ranked = np.sort(np.concatenate([found.scores for found in scene.detections]))
        return [
            replace(d, scores=ranked.searchsorted(d.scores, "right") / len(ranked)) for d in scene.detections
        ]

    ours = amota([list(track_scene(tracker, scene)) for scene in scenes])
    assert ours > 0.05 + amota([link_scene("simpletrack", in_0_to_1(s), s.times_us) for s in scenes])


def test_live_tracks_do_not_depend_on_names_score_units_or_the_world(tracker):
    scene = simulated_boxes(3, 0)
    scale = max(np.abs(found.scores).max(initial=1) for found in scene.detections) / 4
    scene = replace(scene, detections=[replace(d, scores=d.scores / scale) for d in scene.detections])
    logits = live(tracker, scene)
    assert len(logits) > 100
    far_away = make_pose(np.array([4e5, 5e6, 300]), quaternion_from_yaw(np.array(2.0)))
    for other in (
        Tracks.join(list(track_scene(tracker, scene))),
        live(tracker, scene, scores=lambda s: 1 / (1 + np.exp(-s))),
        live(tracker, scene, scores=lambda s: 100 / (1 + np.exp(-s))),
        renamed := live(tracker, scene, names=lambda name: f"ein {name} ü"),
        live(tracker, scene, moved=far_away),
    ):
        np.testing.assert_array_equal(other.ids, logits.ids)
        np.testing.assert_allclose(other.scores, logits.scores, atol=2e-3)
    assert renamed.classes.tolist() == [f"ein {name} ü" for name in logits.classes]


@pytest.mark.parametrize("rate", [2, 10, 20])
@pytest.mark.parametrize("with_velocity", [False, True])
def test_a_car_keeps_its_id_through_a_miss_and_gets_its_speed(tracker, rate, with_velocity):
    velocity, ids = 8 * np.array([[np.cos(1.5), np.sin(1.5)]]), set()
    for frame in range(12):
        boxes = CAR.repeat(2, axis=0)
        boxes[0, :2] += velocity[0] * frame / rate
        boxes[1, :2] = 25 * np.cos(frame**2), -10 - 17 * (frame % 3)  # a weak box that jumps about
        rows = slice(int(frame == 6), None)
        velocities = np.r_[velocity, [[0.1, 0]]][rows] if with_velocity else None
        found = boxes[rows], ["car", "car"][rows], [0.85, 0.11][rows]
        tracks = tracker.step_boxes(*found, np.eye(4), frame / rate, velocities)
        ids.update(tracks.ids.tolist())
    assert ids == {0}
    np.testing.assert_allclose(tracks.velocities, velocity, atol=1)
    np.testing.assert_allclose(tracks.boxes, boxes[:1], atol=0.3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": CAR[:, :6]}, r"boxes must be numbers \[1, 7\]"),
        ({"boxes": CAR * np.nan}, "NaN"),
        ({"boxes": -CAR}, "size is negative"),
        ({"scores": ["high"]}, "scores must be numbers"),
        ({"classes": "car"}, "classes must name each"),
        ({"velocities": [[1, 2, 3]]}, "velocities must be"),
        ({"timestamp": 0.0}, "time must run forwards"),
        ({"boxes": CAR.repeat(2001, 0), "classes": [1] * 2001, "scores": [9] * 2001}, "limit is 2,000"),
    ],
)
def test_a_refused_frame_changes_nothing(tracker, change, message):
    good = {
        "boxes": CAR,
        "classes": ["car"],
        "scores": [0.9],
        "world_from_lidar": np.eye(4),
        "timestamp": 0.1,
    }
    scores = []
    for refuse in (False, True):
        tracker.reset()
        tracker.threshold = 0
        assert not len(tracker.step_boxes([], [], [], np.eye(4), -0.1))
        tracker.step_boxes(**good | {"timestamp": 0.0})
        if refuse:
            with pytest.raises(ScatrError, match=message):
                tracker.step_boxes(**good | change)
        scores.append(tracker.step_boxes(**good).scores.tolist())
    assert scores[0] == scores[1] != []


def test_a_pose_far_from_the_origin_may_be_rounded_in_its_last_row(tracker):
    pose = np.diag([1, 1, 1, 1 + 9e-7])
    pose[:2, 3] = 5e5, 5e6
    tracker.reset()
    for frame in range(12):
        tracks = tracker.step_boxes([[3, 20, -1, 4.2, 1.8, 1.6, 1.57]], ["car"], [0.9], pose, frame / 10)
    assert tracks.ids.tolist() == [0]
    np.testing.assert_allclose(tracks.boxes[0, :2] - pose[:2, 3], [3, 20], atol=0.2)
    with pytest.raises(ScatrError, match="z axis is level"):
        tracker.step_boxes([], [], [], np.eye(4)[[1, 2, 0, 3]], 2.0)


def test_the_wrong_step_names_the_right_one(tracker):
    with pytest.raises(ScatrError, match="call step_boxes"):
        tracker.step(np.zeros((5, 4)), np.eye(4), 0.0)


@pytest.fixture(scope="module")
def kitti(real_data):
    folder = real_data / "kitti-tracking"
    return ["--data", folder, "--detections", folder / "detections/pointrcnn"]


def test_track_needs_no_model_or_threshold(kitti, tmp_path, tracker):
    dataset = open_dataset(kitti[1])

    def tracks(*extra, tracker=("--tracker", "scatr")):
        extra = *extra, *tracker
        assert not command(track, *kitti, "--split", "0000,0003", "--out", tmp_path / "tracks.json", *extra)
        return read_submission(tmp_path / "tracks.json")

    default, scenes = tracks(), dataset.select("0000,0003")
    assert score_hota(default, scenes).classes["car"]["HOTA"] > 0.75
    assert score_hota(tracks("--offline"), scenes).classes["car"]["HOTA"] > 0.75
    assert tracks("--min-score", "0.05").boxes.scores.min() < tracker.threshold <= default.boxes.scores.min()
    first = with_detections(scenes, read_detections(kitti[3], dataset, "0000,0003"))[0]
    np.testing.assert_allclose(
        default.select(first.tokens).boxes.xy, live(tracker, first).boxes[:, :2], atol=0.01
    )
    every, strong = tracks(tracker=("--tracker", "simpletrack")), tracks(tracker=())
    kept = every.boxes.scores >= strong.boxes.scores.min()
    np.testing.assert_array_equal(strong.boxes.boxes, every.boxes.boxes[kept])
    assert (
        score_hota(strong, scenes).classes["car"]["HOTA"] > score_hota(every, scenes).classes["car"]["HOTA"]
    )
    assert "add --detections" in command(track, *kitti[:2], "--model", "boxes", "--out", tmp_path / "no.json")


def test_a_run_on_kitti_validates_and_then_tracks(kitti, tmp_path):
    words = ["train.steps=4", "train.batch_size=2", "data.train_split=0003", "data.val_split=0000"]
    plan = train.train("kitti-boxes", words, out=tmp_path / "run", data=kitti[1], detections=kitti[3])
    judged = np.concatenate(plan.train_scenes[0].judged)
    assert 0.5 < judged.mean() < 0.98  # far cars, and those in DontCare regions, are not taught as false
    assert not command(
        track, *kitti, "--model", tmp_path / "run", "--split", "0000", "--out", tmp_path / "out"
    )
    scores = score_hota(read_submission(tmp_path / "out", open_dataset(kitti[1]), "0000"), plan.val_scenes)
    stored = json.loads((tmp_path / "run/metrics.json").read_text())
    assert stored["hota"]["classes"]["car"]["HOTA"] == pytest.approx(scores.classes["car"]["HOTA"], abs=1e-4)
    assert "give --data and --detections" in command(
        train, "kitti-boxes", *kitti[:2], "--out", tmp_path / "no"
    )
    assert "is for a recipe that tracks boxes" in command(train, "demo", *kitti, "--out", tmp_path / "no")


def test_simulated_training_is_repeatable(tmp_path):
    words = ["train.steps=3", "train.batch_size=2", "train.dropout_groups=1"]
    for name in "ab":
        train.train(
            "boxes-sim", [*words, "data.val_split=none", "data.train_split=boxes-60"], out=tmp_path / name
        )
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


def test_detections_of_only_the_training_scenes_are_enough(real_data, mini_cut, tmp_path):
    given = {"data": mini_cut, "detections": real_data / "nuscenes-detections/megvii_scene-0061.json"}
    words = ["train.steps=2", "train.batch_size=2"]
    assert not train.train("boxes", words, out=tmp_path / "run", **given).val_scenes
    with pytest.raises(ScatrError, match="no detections for scene-0103"):
        train.train("boxes", [*words, "data.val_split=mini_val"], out=tmp_path / "other", **given)
