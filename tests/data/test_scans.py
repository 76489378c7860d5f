"""Folders of scans: their layout, poses, settings and labels."""

import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from scatr.data import open_dataset
from scatr.data.nuscenes.classes import DETECTION_CLASSES
from scatr.data.settings import PointFormat
from scatr.data.sweeps import check_files
from scatr.errors import ScatrError
from scatr.geometry import boxes_to_sensor, make_pose, quaternion_from_yaw, transform_points
from tests.data.exports import export, write_poses, write_scan

COUNT = 11
TIMES_US = 1_700_000_000_123_456 + 100_000 * np.arange(COUNT)
POSES = make_pose(np.arange(COUNT)[:, None] * [0.5, 0.25, 0] + 100, quaternion_from_yaw(np.arange(COUNT) / 9))
HEADER = "scan,id,class,x,y,z,length,width,height,yaw\n"


def van(scan):
    """It drives along x at 10 m/s."""
    return [110.5 + scan, 100.25, 99.5, 4.5, 2.0, 1.5, 0.25]


def label_rows(scans):
    return "".join(f"{scan}.npy,a,Lieferwägen,{','.join(map(str, van(scan)))}\n" for scan in scans)


def write_drive(folder, poses="tum"):
    folder.mkdir(parents=True)
    for scan in range(COUNT):
        xyz = transform_points(np.linalg.inv(POSES[scan]), np.array([van(scan)[:3]] * (scan + 1)))
        write_scan(folder / str(scan), np.column_stack([xyz, xyz[:, 0] * 0 + 9]).astype(np.float32), "npy")
    write_poses(folder, POSES, TIMES_US, poses)
    (folder / "labels.csv").write_text(HEADER + label_rows(range(COUNT)), "utf-8")
    return folder


@pytest.fixture
def drive(tmp_path):
    return write_drive(tmp_path / "Straße n° 1")


def only_scene(folder, **needs):
    (scene,) = open_dataset(folder).select(None, **needs)
    return scene


def edit(path, change):
    changed = change(path.read_text("utf-8"))
    path.write_bytes(changed if isinstance(changed, bytes) else changed.encode())


def assert_is_the_drive(scene):
    assert [token.lower() for token in scene.tokens] == [f"{scan}.npy" for scan in range(COUNT)]
    assert np.array_equal(scene.times_us, TIMES_US)
    np.testing.assert_allclose(scene.sweeps.world_from_lidar, POSES, atol=1e-12)
    assert [name.lower() for name in scene.class_names] == ["lieferwägen"]
    np.testing.assert_allclose(scene.labels.boxes, [van(scan) for scan in range(COUNT)])
    np.testing.assert_allclose(scene.labels.velocities, [[10, 0]] * COUNT, atol=1e-9)
    assert scene.labels.points.tolist() == list(range(1, COUNT + 1))
    assert scene.labels.ids.tolist() == [0] * COUNT


def separated(text, separator):
    return re.sub("[ ,]", separator, text)


CHANGES = {
    "none": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "capitals": str.upper,
    "comments": lambda text: "# by me\n\n" + text.replace("\n", '\n\n # "so, it; goes\n'),
    "title": lambda text: "Exported on Monday\n" + text,
    "commas": lambda text: separated(text, ", "),
    "tabs": lambda text: separated(text, "\t"),
    "spaces": lambda text: separated(text, "  "),
    "quoted": lambda text: re.sub(r"[^,\s]+", r'"\g<0>"', text),
    "german": lambda text: re.sub(r"(?<=\d)\.(?=\d)", ",", separated(text, ";")),
    "split accents": lambda text: text.replace("ä", "a\u0308", 3),
    "units": lambda text: text.replace("yaw\n", "yaw\n,,,m,m,m,m,m,m,rad\n"),
    "empty cells": lambda text: separated(text, ",").replace("\n", ",,\n") + ",,,,\n",
}


@pytest.mark.parametrize("poses", ["tum", "kitti"])
@pytest.mark.parametrize("change", CHANGES)
def test_text_files_as_people_save_them(tmp_path, poses, change):
    folder = write_drive(tmp_path / "drive", poses)
    for path in [*folder.glob("*.txt"), folder / "labels.csv"]:
        edit(path, CHANGES[change])
    assert_is_the_drive(only_scene(folder))


def test_capital_names_and_stray_files(drive):
    for path in list(drive.iterdir()):
        path.rename(path.with_name(path.name.upper()))
    for name in ("README.md", "._0.npy", "Thumbs.db", "calibration.npy", "map.pcd", "tracks.csv"):
        (drive / name).write_text("stray")
    (drive / "9.npy.d").mkdir()
    assert_is_the_drive(pickle.loads(pickle.dumps(only_scene(drive))))


def test_scans_in_a_folder_of_their_own(drive):
    (drive / "velodyne").mkdir()
    for path in drive.glob("*.npy"):
        path.rename(drive / "velodyne" / path.name)
    assert_is_the_drive(only_scene(drive))


@pytest.mark.parametrize(
    "names",
    [
        ["7.25", "7.5", "8", "10.1"],
        ["scan.9", "Scan.10"],
        ["run1.1", "run1.2", "run1.10", "run1.11"],
        ["1.05", "1.10", "1.2"],
        ["a2_9", "a2_10", "a10_1"],
    ],
)
def test_a_fixed_sensor_needs_only_a_rate(tmp_path, names):
    for name in names:
        write_scan(tmp_path / name, np.zeros((1, 4), np.float32), "npy")
    with pytest.raises(ScatrError, match="rate = 10"):
        only_scene(tmp_path)
    (tmp_path / "sensor.toml").write_bytes("# pole\r\nRate = 20\r\n".encode("utf-8-sig"))
    scene = only_scene(tmp_path)
    assert scene.tokens == tuple(f"{name}.npy" for name in names)
    assert scene.times_us.tolist() == [50_000 * scan for scan in range(len(names))]
    assert np.array_equal(scene.world_from_lidar(1), np.eye(4))


def test_the_mounting_moves_the_points_but_not_the_world(drive):
    plain = only_scene(drive).sweeps.read(3)[0]
    (drive / "sensor.toml").write_text("height = 0.84\nheading = 0\nintensity_max = 18")
    scene = only_scene(drive)
    points = scene.sweeps.read(3)
    np.testing.assert_allclose(points[0], [-plain[1], plain[0], plain[2] - 1, 127.5])  # x ahead is y ahead
    np.testing.assert_allclose(transform_points(scene.world_from_lidar(3), points[:1, :3])[0], van(3)[:3])


def test_labels_in_the_sensor_frame(drive):
    rows = [boxes_to_sensor(POSES[n], np.array([van(n)]), np.zeros((1, 2)))[0][0] for n in range(COUNT)]
    text = "".join(f"{scan},a,van,{','.join(map(str, row))}\n" for scan, row in enumerate(rows))
    (drive / "labels.csv").write_text(HEADER + text)
    with pytest.raises(ScatrError, match="100% would in the sensor frame"):
        only_scene(drive)
    (drive / "sensor.toml").write_text('label_frame = "sensor"\nheading = 30\nheight = 3')
    labels = only_scene(drive).labels
    np.testing.assert_allclose(labels.boxes, [van(scan) for scan in range(COUNT)])
    assert labels.points.all()


def test_labels_on_only_some_scans(drive):
    (drive / "labels.csv").write_text(HEADER + label_rows([7, 2]) + "9.npy\n", "utf-8")
    assert len(only_scene(drive)) == COUNT
    scene = only_scene(drive, need_labels=True)
    assert scene.tokens == ("2.npy", "7.npy", "9.npy")
    assert scene.labels.offsets(len(scene)).tolist() == [0, 1, 2, 2]
    np.testing.assert_allclose(scene.labels.velocities, [[10, 0]] * 2)
    (drive / "sensor.toml").write_text("every = 5")
    assert only_scene(drive).tokens == ("2.npy", "7.npy")


def test_a_folder_of_scenes(tmp_path):
    for name in ("drive10", "drive9", "drive11"):
        (write_drive(tmp_path / name) / "labels.csv").unlink()
    (tmp_path / "notes").mkdir()
    for name in ("map1.pcd", "map2.pcd"):
        (tmp_path / name).write_text("stray")
    (tmp_path / "sensor.toml").write_text("every = 2")
    (tmp_path / "drive10/sensor.toml").write_text("every = 5")
    (tmp_path / "splits.json").write_text('{"val": ["drive10"]}')
    (tmp_path / "labels.csv").write_text(HEADER + "drive9\\" + label_rows([4]), "utf-8")
    (tmp_path / "drive10/labels.csv").write_text(HEADER + label_rows([5]).replace("Lieferwägen", "cart"))
    dataset = open_dataset(tmp_path)
    assert dataset.scene_names == ("drive9", "drive10", "drive11")
    assert dataset.conventions.class_names == dataset.conventions.tracked_classes == ("Lieferwägen", "cart")
    assert dataset.select("val")[0].tokens == ("drive10/0.npy", "drive10/5.npy", "drive10/10.npy")
    assert [scene.tokens for scene in dataset.select(None, need_labels=True)] == [
        ("drive9/4.npy",),
        ("drive10/5.npy",),
    ]
    assert np.isnan(dataset.scene("drive9").labels.velocities).all()


def without_last_line(text):
    return "".join(text.splitlines(keepends=True)[:-1])


FAULTS = [
    ("tum", "poses.txt", without_last_line, " has 10 poses for 11 scans"),
    ("kitti", "times.txt", without_last_line, " has 10 times for 11 scans"),
    ("kitti", "poses.txt", lambda text: text.replace("1.0", "2.0", 1), ", line 1: the matrix is not rigid"),
    ("kitti", "poses.txt", lambda text: "-" + text, ", line 1: the matrix is not rigid"),
    ("tum", "poses.txt", lambda text: text.replace(" 1.0\n", " 0.0\n"), ", line 1: the pose is not rigid"),
    ("tum", "poses.txt", lambda text: text.replace(" 100.5 ", " nan "), ", line 2: a number is NaN"),
    ("tum", "poses.txt", lambda text: text.replace(" 100.5 ", " "), ", line 2: expected 8"),
    ("tum", "poses.txt", lambda text: "# t x y z qw qx qy qz\n" + text, ", line 1: qw comes first"),
    ("tum", "poses.txt", lambda text: "", " has no line with 8 numbers"),
    ("kitti", "times.txt", lambda text: text.replace(".", ""), ", line 1: times must be in seconds"),
    ("kitti", "times.txt", lambda text: "\n".join(map(str, range(0, 1100, 100))), ": the scans are 100 s"),
    ("kitti", "times.txt", lambda text: "1.7E+09\n" * COUNT, ", line 2: time must run forwards"),
    ("tum", "labels.csv", lambda text: text.replace("yaw", "turn"), " has no column yaw"),
    ("tum", "labels.csv", lambda text: text.replace("3.npy", "33.npy"), ", line 5: '33.npy' is not the name"),
    ("tum", "labels.csv", lambda text: text + label_rows([3]), ", line 13: '3.npy' already has a box"),
    ("tum", "labels.csv", lambda text: text.replace("111.5", "111,5"), ", line 3: 11 cells"),
    ("tum", "labels.csv", lambda text: text.replace("111.5", '"1,111"'), ", line 3: x is '1,111'"),
    ("tum", "labels.csv", lambda text: text.replace("111.5", ""), ", line 3: x must be a number"),
    ("tum", "labels.csv", lambda text: text.replace(",0.25", ",90"), ", line 2: the yaw must be in radians"),
    ("tum", "labels.csv", lambda text: text.replace(",4.5", ",0"), ", line 2: length, width and height"),
    ("tum", "labels.csv", lambda text: text.replace(",a,", ",,"), ", line 2: a label needs an id"),
    ("tum", "labels.csv", lambda text: text + label_rows([0] * 500), ", line 512: '0.npy' has more than the"),
    ("tum", "labels.csv", lambda text: text.encode("cp1252"), " is not Unicode text; save it as UTF-8"),
    ("tum", "sensor.toml", lambda text: "hieght = 2", ": unknown key 'hieght'. Did you mean 'height'?"),
    ("tum", "sensor.toml", lambda text: "height = 184", ": height = 184: Expected `float` <= 50"),
    ("tum", "sensor.toml", lambda text: "height = 1,5", " is not valid TOML"),
]


@pytest.mark.parametrize(("poses", "name", "change", "message"), FAULTS)
def test_a_fault_is_named_with_its_file(tmp_path, poses, name, change, message):
    path = write_drive(tmp_path / "drive", poses) / name
    path.touch()
    edit(path, change)
    with pytest.raises(ScatrError, match=re.escape(f"{path}{message}")):
        only_scene(path.parent)


def test_a_scan_in_another_format_is_not_skipped(drive):
    write_scan(drive / "3", np.load(drive / "3.npy"), "binary.ply")
    assert_is_the_drive(only_scene(drive))
    (drive / "3.npy").unlink()
    with pytest.raises(ScatrError, match=r"3\.ply is named like a scan"):
        only_scene(drive)


def test_a_copied_scan_is_pointed_out(drive):
    shutil.copy(drive / "3.npy", drive / "3 (copy).npy")
    with pytest.raises(ScatrError, match=re.escape("Named unlike the rest: 3 (copy).npy")):
        only_scene(drive)


def test_16_bit_intensity_is_named_if_the_model_reads_it(drive):
    np.save(drive / "4.npy", np.load(drive / "4.npy") * [1, 1, 1, 1000])
    check_files([only_scene(drive)], PointFormat(intensity=False))
    with pytest.raises(ScatrError, match=r"4\.npy: intensity reaches 9000.*intensity_max"):
        check_files([only_scene(drive)], PointFormat())
    (drive / "sensor.toml").write_text("intensity_max = 65535")
    check_files([only_scene(drive)], PointFormat())


def test_the_real_scene_has_the_labels_of_nuscenes(mini_cut, tmp_path):
    real = open_dataset(mini_cut).scene("scene-0061")
    folder = export(real, tmp_path / "real", class_names={name: name for name in DETECTION_CLASSES})
    ours, theirs = only_scene(folder).labels, real.labels
    assert np.array_equal(ours.boxes, theirs.boxes)
    np.testing.assert_allclose(ours.velocities, theirs.velocities, atol=1e-4)
    # The CSV's boxes are upright, while those of nuScenes may lean.
    assert np.mean((ours.points > 0) == (theirs.points > 0)) > 0.98
    assert "barrier" not in open_dataset(folder).conventions.tracked_classes


def test_reading_and_scoring_need_no_torch(drive):
    code = "import sys; from scatr.cli import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "evaluate", drive / "labels.csv", "--data", drive]
    assert re.search(
        r"AMOTA\W+1\.000", subprocess.run(command, check=True, capture_output=True, text=True).stdout
    )
