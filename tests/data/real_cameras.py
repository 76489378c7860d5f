"""A nuScenes folder with one real frame: the first of scene-0061, with its sweep, boxes and six images."""

import json
import shutil

import numpy as np
from scipy.spatial.transform import Rotation

from scatr.geometry import make_pose


def read_calibration(real_data):
    return json.loads((real_data / "nuscenes-camera-frame" / "calibration.json").read_text())


def _placement(pose):
    rotation = np.roll(Rotation.from_matrix(pose[:3, :3]).as_quat(), 1)
    return {"translation": pose[:3, 3].tolist(), "rotation": rotation.tolist()}


def _row(rows, field, value):
    return next(row for row in rows if row[field] == value)


def write_real_cameras(root, real_data, points=True):
    """Each image gets an ego pose of its own, as in nuScenes, worked back from the recorded matrices."""
    cut, calibration = real_data / "nuscenes-mini-cut", read_calibration(real_data)
    tables = {path.stem: json.loads(path.read_text()) for path in (cut / "v1.0-mini").glob("*.json")}
    sample, unlinked = calibration["sample_token"], {"prev": "", "next": ""}
    for table, field in (
        ("sample", "token"),
        ("sample_data", "sample_token"),
        ("sample_annotation", "sample_token"),
    ):
        tables[table] = [row | unlinked for row in tables[table] if row[field] == sample]
    scene = _row(tables["scene"], "token", tables["sample"][0]["scene_token"])
    tables["scene"] = [scene | {"nbr_samples": 1, "last_sample_token": sample}]

    (sweep,) = tables["sample_data"]
    ego, mount = (
        _row(tables[name], "token", sweep[f"{name}_token"]) for name in ("ego_pose", "calibrated_sensor")
    )
    world_from_lidar = np.matmul(
        *(make_pose(np.array(row["translation"]), np.array(row["rotation"])) for row in (ego, mount))
    )
    files = {sweep["filename"]: cut / sweep["filename"]} if points else {}
    for name, camera in sorted(calibration["cameras"].items()):
        ego_from_camera, time = np.array(camera["ego_from_camera"]), round(camera["timestamp_s"] * 1e6)
        world_from_ego = world_from_lidar @ np.linalg.inv(ego_from_camera @ camera["camera_from_lidar"])
        tables["ego_pose"].append({"token": name, "timestamp": time, **_placement(world_from_ego)})
        lens = {
            "sensor_token": _row(tables["sensor"], "channel", name)["token"],
            "camera_intrinsic": camera["intrinsics"],
        }
        tables["calibrated_sensor"].append({"token": name, **lens, **_placement(ego_from_camera)})
        file = f"samples/{name}/{camera['image']}"
        tokens = dict.fromkeys(("token", "ego_pose_token", "calibrated_sensor_token"), name)
        image = {"timestamp": time, "filename": file, "fileformat": "jpg", "width": 1600, "height": 900}
        tables["sample_data"].append(sweep | tokens | image)
        files[file] = real_data / "nuscenes-camera-frame" / camera["image"]

    (root / "v1.0-mini").mkdir(parents=True)
    for name, rows in tables.items():
        (root / "v1.0-mini" / f"{name}.json").write_text(json.dumps(rows))
    for file, source in files.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, root / file)
    return root
