"""The shipped LiDAR model, which runs when no model is named."""

import json

import numpy as np

from scatr import Tracker, evaluate, track
from scatr.metrics import score_tracking
from scatr.model.file import LIDAR_MODEL, read_model_file
from scatr.results.submission import Submission, frames_by_token
from scatr.sim import SimSettings, simulated_scene
from scatr.tracking.scenes import track_scene
from scatr.training.config import config_values, load_config
from tests.tracking.tiny import command


def test_it_is_small_and_is_what_its_recipe_trains(tmp_path):
    assert LIDAR_MODEL.stat().st_size < 8e6
    card, _, extra = read_model_file("general")
    (tmp_path / "config.toml").write_text(card.config)
    recorded = load_config(tmp_path / "config.toml")
    second_round = ["sim.seed=2", "train.seed=1", "train.start_from=general"]  # as on the model's page
    assert config_values(recorded) == config_values(load_config("general", second_round))
    assert (recorded.data.root, extra) == ("", {})


def test_it_tracks_the_cars_of_new_sensors():
    scenes = [simulated_scene(SimSettings(variety=1, sweeps=1, frames=8, seed=77), n) for n in range(8)]
    tracker = Tracker.load(device="cpu")
    frames = frames_by_token(scenes, [list(track_scene(tracker, scene)) for scene in scenes])
    tracks = Submission.from_frames(frames, "tracking")
    assert score_tracking(tracks, scenes).summary()["label_metrics"]["amota"]["car"] > 0.6


def test_an_empty_street_has_no_tracks():
    ground = np.random.default_rng(0).uniform([-40, -40, -1.86], [40, 40, -1.82], (30_000, 3))
    tracker = Tracker.load(device="cpu")
    assert [len(tracker.step(ground, np.eye(4), frame / 10)) for frame in range(3)] == [0, 0, 0]


def test_the_command_needs_no_model_to_track_real_cars(mini_cut, tmp_path):
    data = "--data", mini_cut, "--split", "scene-0061"
    assert command(track, *data, "--out", tmp_path / "tracks.json") is None
    assert command(evaluate, tmp_path / "tracks.json", *data, "--out", tmp_path / "scores.json") is None
    assert json.loads((tmp_path / "scores.json").read_text())["label_metrics"]["amota"]["car"] > 0.5
    assert command(track, *data, "--model", "general", "--out", tmp_path / "named.json") is None
    assert (tmp_path / "named.json").read_bytes() == (tmp_path / "tracks.json").read_bytes()
