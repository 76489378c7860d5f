"""Writing a scene out as a folder of scans, with no help from the readers under test."""

import csv

import numpy as np
from pypcd4 import Encoding, PointCloud
from scipy.spatial.transform import Rotation

FIELDS = ("x", "y", "z", "intensity")
FORMATS = ("ascii.pcd", "binary.pcd", "compressed.pcd", "ascii.ply", "binary.ply", "npy", "bin", "pcd.bin")


def write_scan(stem, points, form):
    """`points` is float32 [N, 4] -> the file's path."""
    encoding, _, ending = form.rpartition(".")
    path = stem.with_name(f"{stem.name}.{form if ending == 'bin' else ending}")
    count = len(points)
    body = points.tobytes()
    if encoding == "ascii":
        body = (("{:.9g} {:.9g} {:.9g} {:.9g}\n" * count).format(*points.ravel().tolist())).encode()
    if form == "compressed.pcd":
        PointCloud.from_points(points, FIELDS, [np.float32] * 4).save(path, Encoding.BINARY_COMPRESSED)
    elif ending == "pcd":
        header = (
            "# .PCD v0.7\nVERSION 0.7\nFIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
            f"WIDTH {count}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {count}\nDATA {encoding}\n"
        )
        path.write_bytes(header.encode() + body)
    elif ending == "ply":
        header = (
            f"ply\nformat {encoding.replace('binary', 'binary_little_endian')} 1.0\nelement vertex {count}\n"
        )
        header += "".join(f"property float {name}\n" for name in FIELDS) + "end_header\n"
        path.write_bytes(header.encode() + body)
    elif form == "npy":
        np.save(path, points)
    elif form == "pcd.bin":
        np.column_stack([points, np.arange(count) % 32]).astype("<f4").tofile(path)
    else:
        points.tofile(path)
    return path


def write_poses(folder, poses, times_us, form="tum"):
    seconds = [f"{time // 10**6}.{time % 10**6:06d}" for time in times_us.tolist()]
    if form == "tum":
        numbers = np.column_stack([poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat()])
        rows = [[time, *row] for time, row in zip(seconds, numbers.tolist(), strict=True)]
    else:
        rows = poses[:, :3].reshape(-1, 12).tolist()
        (folder / "times.txt").write_text("\n".join(seconds) + "\n")
    (folder / "poses.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))


def export(scene, folder, form="npy", poses="tum", shift=(0, 0, 0), class_names=None):
    """The scene's sweeps as 1.npy, 2.npy, ... `class_names` maps the classes to label to their new names."""
    folder.mkdir(parents=True)
    sweeps = scene.sweeps
    names = [
        write_scan(folder / str(sweep + 1), np.ascontiguousarray(sweeps.read(sweep)), form).name
        for sweep in range(len(sweeps.files))
    ]
    moved = sweeps.world_from_lidar.copy()
    moved[:, :3, 3] += shift
    write_poses(folder, moved, sweeps.times_us, poses)
    if class_names:
        labels = scene.labels
        with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["scan", "id", "class", "x", "y", "z", "length", "width", "height", "yaw"])
            for frame, id_, code, box in zip(
                labels.frames, labels.ids, labels.classes, labels.boxes, strict=True
            ):
                if name := class_names.get(scene.class_names[code]):
                    box = box + np.append(shift, [0] * 4)
                    writer.writerow([names[scene.frame_sweeps[frame]], id_, name, *box.tolist()])
    return folder
