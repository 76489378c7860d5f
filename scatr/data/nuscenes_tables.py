"""The JSON tables of one nuScenes version, boiled down to the flat arrays of its index.

Arrays are named `<thing>_<field>` and sorted by scene. `scene_<things>` and `frame_boxes` hold offsets:
scene s owns the frames `scene_frames[s]:scene_frames[s + 1]`.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from scatr.classes import ATTRIBUTES, CLASS_OF_CATEGORY, DETECTION_CLASSES
from scatr.data.cache import Arrays
from scatr.errors import ScatrError
from scatr.geometry import make_pose, yaw_from_quaternion

TABLES = (
    "scene",
    "sample",
    "sensor",
    "calibrated_sensor",
    "sample_data",
    "ego_pose",
    "category",
    "attribute",
    "instance",
    "sample_annotation",
)

_IGNORED, _RACK = -1, -2  # in place of a class
_MAX_VELOCITY_SPAN_S = 1.5  # for each neighbouring annotation

_Time = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Count = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]


class _Row(msgspec.Struct, gc=False):
    token: str


class _Named(_Row):
    name: str


class _Sample(_Row):
    timestamp: _Time
    scene_token: str


class _Sensor(_Row):
    channel: str


class _Posed(_Row):
    translation: tuple[float, float, float]
    rotation: tuple[float, float, float, float]


class _Calibration(_Posed):
    sensor_token: str


class _Recording(_Row):
    sample_token: str
    ego_pose_token: str
    calibrated_sensor_token: str
    filename: str
    timestamp: _Time
    is_key_frame: bool


class _Instance(_Row):
    category_token: str


class _Annotation(_Posed):
    sample_token: str
    instance_token: str
    size: tuple[float, float, float]
    attribute_tokens: tuple[str, ...]
    num_lidar_pts: _Count
    num_radar_pts: _Count
    prev: str
    next: str


Row = TypeVar("Row", bound=_Row)


def read_scene_names(folder: Path) -> list[str]:
    names = [scene.name for scene in _read(folder, "scene", _Named)]
    if not names or len(set(names)) < len(names):
        raise ScatrError(f"{folder / 'scene.json'}: expected at least one scene, and no name twice")
    return names


def has_annotations(folder: Path) -> bool:
    """Whether the table of boxes has a row, judged by its start: it can be 600 MB long."""
    try:
        with (folder / "sample_annotation.json").open("rb") as file:
            return b"".join(file.read(4096).split()) != b"[]"
    except OSError as error:
        raise ScatrError(f"{error.filename}: {error.strerror}") from error


def build_index(folder: Path) -> Arrays:
    scenes = list(_read(folder, "scene", _Named))
    samples = list(_read(folder, "sample", _Sample))
    scene_of_frame = _find(folder, "scene", scenes, (sample.scene_token for sample in samples))
    times_us = _column(samples, "timestamp", np.int64)
    order = np.lexsort((times_us, scene_of_frame))
    samples, scene_of_frame, times_us = [samples[i] for i in order], scene_of_frame[order], times_us[order]
    for scene in np.setdiff1d(np.arange(len(scenes)), scene_of_frame):
        raise ScatrError(f"{folder / 'sample.json'}: {scenes[scene].name} has no sample")
    for frame in np.flatnonzero((np.diff(times_us) == 0) & (np.diff(scene_of_frame) == 0)):
        raise ScatrError(f"{folder / 'sample.json'}: sample {samples[frame].token} repeats a timestamp")
    return {
        "scene_frames": _offsets(scene_of_frame, len(scenes)),
        "frame_tokens": _text([sample.token for sample in samples]),
        "frame_times_us": times_us,
        **_sweep_arrays(folder, samples, scene_of_frame, len(scenes)),
        **_box_arrays(folder, samples, scene_of_frame, len(scenes)),
    }


def _sweep_arrays(folder: Path, samples: list[_Sample], scene_of_frame: np.ndarray, scenes: int) -> Arrays:
    lidars = {row.token for row in _read(folder, "sensor", _Sensor) if row.channel == "LIDAR_TOP"}
    mounts = [row for row in _read(folder, "calibrated_sensor", _Calibration) if row.sensor_token in lidars]
    wanted = {mount.token for mount in mounts}
    rows = [row for row in _read(folder, "sample_data", _Recording) if row.calibrated_sensor_token in wanted]
    frames = _find(folder, "sample", samples, (row.sample_token for row in rows))
    times_us = _column(rows, "timestamp", np.int64)
    order = np.lexsort((times_us, scene_of_frame[frames]))
    rows, frames, times_us = [rows[i] for i in order], frames[order], times_us[order]

    keyframes = np.flatnonzero(_column(rows, "is_key_frame", bool))
    frame_sweeps = np.full(len(samples), -1)
    frame_sweeps[frames[keyframes]] = keyframes
    for frame in np.flatnonzero(frame_sweeps < 0):
        token = samples[frame].token
        raise ScatrError(f"{folder / 'sample_data.json'}: sample {token} has no LIDAR_TOP keyframe")

    wanted = {row.ego_pose_token for row in rows}
    egos = [row for row in _read(folder, "ego_pose", _Posed) if row.token in wanted]
    ego = _find(folder, "ego_pose", egos, (row.ego_pose_token for row in rows))
    mount = _find(folder, "calibrated_sensor", mounts, (row.calibrated_sensor_token for row in rows))
    world_from_ego = make_pose(*_placements(folder, "ego_pose", egos))[ego]
    ego_from_lidar = make_pose(*_placements(folder, "calibrated_sensor", mounts))[mount]
    scene_sweeps = _offsets(scene_of_frame[frames], scenes)
    return {
        "scene_sweeps": scene_sweeps,
        "frame_sweeps": frame_sweeps - scene_sweeps[scene_of_frame],
        "frame_ego_positions": world_from_ego[frame_sweeps, :3, 3],
        "sweep_files": _text([row.filename for row in rows]),
        "sweep_times_us": times_us,
        "sweep_poses": world_from_ego @ ego_from_lidar,
    }


def _box_arrays(folder: Path, samples: list[_Sample], scene_of_frame: np.ndarray, scenes: int) -> Arrays:
    categories = list(_read(folder, "category", _Named))
    instances = list(_read(folder, "instance", _Instance))
    rows = list(_read(folder, "sample_annotation", _Annotation))
    frames = _find(folder, "sample", samples, (row.sample_token for row in rows))
    instance = _find(folder, "instance", instances, (row.instance_token for row in rows))
    category = _find(folder, "category", categories, (row.category_token for row in instances))
    classes = np.array([_class_of(row.name) for row in categories], np.int64)[category[instance]]
    centres, rotations = _placements(folder, "sample_annotation", rows)
    sizes = _column(rows, "size", float).reshape(-1, 3)[:, [1, 0, 2]]
    for row in np.flatnonzero((sizes <= 0).any(axis=1) & (classes >= 0)):
        raise ScatrError(f"{folder / 'sample_annotation.json'}: {rows[row].token} has a size of 0 or less")
    velocities = _velocities(folder, rows, centres, 1e-6 * _column(samples, "timestamp", np.int64)[frames])

    order = np.argsort(frames, kind="stable")  # the scorer breaks ties by the order within a frame
    kept, racks = order[classes[order] >= 0], order[classes[order] == _RACK]
    scene_boxes = _offsets(scene_of_frame[frames[kept]], scenes)
    ids = [np.unique(part, return_inverse=True)[1] for part in np.split(instance[kept], scene_boxes[1:-1])]
    return {
        "frame_boxes": _offsets(frames[kept], len(samples)),
        "box_values": np.column_stack([centres, sizes, yaw_from_quaternion(rotations)])[kept],
        "box_velocities": velocities[kept],
        "box_classes": classes[kept],
        "box_ids": np.concatenate(ids),
        "box_lidar_points": _column(rows, "num_lidar_pts", np.int64)[kept],
        "box_radar_points": _column(rows, "num_radar_pts", np.int64)[kept],
        "box_attributes": _attributes(folder, rows)[kept],
        "scene_racks": _offsets(scene_of_frame[frames[racks]], scenes),
        "rack_frames": frames[racks],
        "rack_poses": make_pose(centres[racks], rotations[racks]),
        "rack_sizes": sizes[racks],
    }


def _class_of(category: str) -> int:
    if category in CLASS_OF_CATEGORY:
        return DETECTION_CLASSES.index(CLASS_OF_CATEGORY[category])
    return _RACK if category == "static_object.bicycle_rack" else _IGNORED


def _attributes(folder: Path, rows: list[_Annotation]) -> np.ndarray:
    known = [*_read(folder, "attribute", _Named), _Named(token="", name="")]
    codes = np.array([ATTRIBUTES.index(row.name) if row.name in ATTRIBUTES else -1 for row in known])
    return codes[_find(folder, "attribute", known, ((row.attribute_tokens or ("",))[0] for row in rows))]


def _velocities(folder: Path, rows: list[_Annotation], centres: np.ndarray, times: np.ndarray) -> np.ndarray:
    """[M, 2]: from each box's previous annotation to its next; the box stands in for a missing one."""
    tokens = (token or row.token for row in rows for token in (row.prev, row.next))
    first, last = _find(folder, "sample_annotation", rows, tokens).reshape(-1, 2).T
    own = np.arange(len(rows))
    limit = _MAX_VELOCITY_SPAN_S * ((first != own).astype(int) + (last != own))
    span = times[last] - times[first]
    span[(span <= 0) | (span > limit)] = np.nan
    return (centres[last, :2] - centres[first, :2]) / span[:, None]


def _read(folder: Path, table: str, row_type: type[Row]) -> Iterator[Row]:
    """Rows are decoded one by one, so that those of the cameras and radars never pile up."""
    path = folder / f"{table}.json"
    try:
        rows = msgspec.json.decode(path.read_bytes(), type=list[msgspec.Raw])
        yield from map(msgspec.json.Decoder(row_type, strict=False).decode, rows)
    except OSError as error:
        raise ScatrError(f"{path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ScatrError(f"{path}: damaged table: {error}") from error


def _find(folder: Path, table: str, rows: Sequence[_Row], tokens: Iterable[str]) -> np.ndarray:
    """The position among `rows` of each token."""
    position = {row.token: i for i, row in enumerate(rows)}
    try:
        return np.fromiter(map(position.__getitem__, tokens), np.int64)
    except KeyError as error:
        raise ScatrError(f"{folder / table}.json has no row {error}, which the tables refer to") from error


def _placements(folder: Path, table: str, rows: Sequence[_Posed]) -> tuple[np.ndarray, np.ndarray]:
    """Translations [N, 3] and quaternions [N, 4]."""
    rotations = _column(rows, "rotation", float).reshape(-1, 4)
    for row in np.flatnonzero(~rotations.any(axis=1)):
        raise ScatrError(f"{folder / table}.json: the rotation of {rows[row].token} is all zeros")
    return _column(rows, "translation", float).reshape(-1, 3), rotations


def _column(rows: Sequence[_Row], field: str, dtype: Any) -> np.ndarray:
    return np.array([getattr(row, field) for row in rows], dtype)


def _offsets(sorted_owners: np.ndarray, owners: int) -> np.ndarray:
    return np.searchsorted(sorted_owners, np.arange(owners + 1))


def _text(strings: list[str]) -> np.ndarray:
    """uint8 [N, width]: UTF-8, padded with zeros."""
    return np.array([string.encode() for string in strings], "S")[:, None].view(np.uint8)
