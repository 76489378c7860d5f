"""The shipped models on recordings as users bring them, through the commands and through `Tracker`."""

import numpy as np
import pytest

from bench.inputs import point_cloud
from bench.test_commands import time_process
from scatr import Tracker
from tests.data.bag_files import write_bag
from tests.data.yards import drive_poses

pytestmark = [pytest.mark.long, pytest.mark.parametrize("race", ["cpu2"], indirect=True)]

RATE_HZ = 10
LIFE = 100  # frames that an object stays in view
BOXES = {"short": (50, 10), "long": (6000, 40), "crowded": (200, 330)}  # frames, and objects in each
SCANS = {"small": (10, 35_000), "large": (50, 260_000)}  # scans, and points in each
SIZES = {"car": (4.4, 1.8, 1.6), "pedestrian": (0.7, 0.7, 1.75)}


def write_poses(folder, frames):
    folder.mkdir()
    np.savetxt(folder / "poses.txt", [(frame / RATE_HZ, 0, 0, 0, 0, 0, 0, 1) for frame in range(frames)])


def traffic(frames, objects):
    """Each frame's IDs, classes and boxes. Objects move steadily, and each that leaves is replaced."""
    rng, places = np.random.default_rng(0), np.arange(objects)
    count = objects * (frames // LIFE + 2)
    classes, starts = rng.choice(list(SIZES), count), rng.uniform(-45, 45, (count, 2))
    steps = rng.normal(0, 0.1, (count, 2)) * np.where(classes == "car", 3, 1)[:, None]
    sizes, yaws = np.array([SIZES[name] for name in classes]), np.arctan2(steps[:, 1], steps[:, 0])
    for frame in range(frames):
        turns, ages = np.divmod(frame + places * LIFE // objects, LIFE)
        ids = turns * objects + places
        xy = starts[ids] + steps[ids] * (ages[:, None] - LIFE / 2)
        yield ids, classes[ids], np.column_stack([xy, sizes[ids, 2] / 2 - 1.8, sizes[ids], yaws[ids]])


def detected(rng, classes, boxes):
    """Classes, boxes and scores: nine objects in ten, and half as many weak false boxes."""
    seen, copied = rng.random(len(boxes)) < 0.9, rng.integers(len(boxes), size=len(boxes) // 2)
    false = np.column_stack([rng.uniform(-50, 50, (len(copied), 2)), boxes[copied, 2:]])
    found = np.concatenate([boxes[seen], false])
    scores = np.append(rng.uniform(0.4, 1, seen.sum()), rng.uniform(0.05, 0.4, len(false)))
    return np.append(classes[seen], classes[copied]), found + rng.normal(0, 0.04, found.shape), scores


def write_table(path, own_column, frames):
    """`frames` hold classes, boxes and the values of one more column."""
    with path.open("w") as file:
        print(f"scan,class,x,y,z,length,width,height,yaw,{own_column}", file=file)
        for scan, (classes, boxes, values) in enumerate(frames):
            for name, box, value in zip(classes, boxes.round(3).tolist(), values.round(3), strict=True):
                print(scan, name, *box, value, sep=",", file=file)


@pytest.mark.parametrize("size", BOXES)
def test_boxes(race, size, tmp_path):
    frames, objects = race.pick(BOXES[size], quick=BOXES["short"])
    data, boxes_file, rng = tmp_path / "drive", tmp_path / "boxes.csv", np.random.default_rng(1)
    labels = [(classes, boxes, ids) for ids, classes, boxes in traffic(frames, objects)]
    detections = [detected(rng, classes, boxes) for classes, boxes, _ in labels]
    write_poses(data, frames)
    write_table(data / "labels.csv", "id", labels)
    write_table(boxes_file, "score", detections)
    count = sum(len(scores) for *_, scores in detections)
    case = f"{size}: {frames:,} frames, {count:,} boxes"

    def scatr(name, *arguments):
        command = ["-m", "scatr", *arguments, "--data", data]
        time_process(race, tmp_path, f"scatr {name}", case, command, count, "boxes")

    track = ("track", "--detections", boxes_file, "--out")
    scatr("track --detections", *track, tmp_path / "default.csv")
    scatr("track --tracker scatr", *track, tmp_path / "online.csv", "--tracker", "scatr")
    scatr("track --tracker scatr --offline", *track, tmp_path / "whole.csv", "--tracker=scatr", "--offline")
    scatr("evaluate", "evaluate", tmp_path / "online.csv")
    training = ("train", "boxes", "--detections", boxes_file, "train.steps=20", "--out", tmp_path / "run")
    scatr("train boxes, 20 steps", *training)

    tracker = Tracker.load("boxes")

    def stream():
        for frame, (classes, boxes, scores) in enumerate(detections):
            tracker.step_boxes(boxes, classes, scores, np.eye(4), frame / RATE_HZ)

    race.run("Tracker.step_boxes", case, stream, items=count, unit="boxes", rounds=0)


@pytest.mark.parametrize("size", SCANS)
def test_scans(race, size, tmp_path):
    count, points = race.pick(SCANS[size], quick=(2, 35_000))
    data, case = tmp_path / "drive", f"{size}: {count} scans of {points:,} points"
    scans = [point_cloud(points, seed)[:, :4].copy() for seed in range(count)]
    write_poses(data, count)
    for number, scan in enumerate(scans):
        np.save(data / f"{number}.npy", scan)
    clouds = [scan.view([(name, "f4") for name in (*"xyz", "intensity")]).ravel() for scan in scans]
    seconds = np.arange(count) / RATE_HZ
    bag = write_bag(tmp_path / "mcap", clouds, (1.7e9 + seconds) * 1e6, drive_poses(seconds, 10))
    for name, source in (("scatr track", data), ("scatr track, from a bag", bag)):
        command = ["-m", "scatr", "track", "--data", source, "--out", tmp_path / f"{source.name}.csv"]
        time_process(race, tmp_path, name, case, command, count, "scans")

    tracker = Tracker.load(device="cpu")

    def stream():
        for number, scan in enumerate(scans):
            tracker.step(scan, np.eye(4), number / RATE_HZ)

    race.run("Tracker.step", case, stream, items=count, unit="scans", rounds=0)
