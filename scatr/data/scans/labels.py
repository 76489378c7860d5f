"""From the rows of a `labels.csv` to a scene's labels."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from scatr.data.box_table import BoxTable
from scatr.data.conventions import Conventions
from scatr.data.scan_files import scan_format
from scatr.data.scans.settings import FolderSettings
from scatr.data.scene import Sweeps
from scatr.data.sensor_frame import count_points, fits_better, moved, share_with_points
from scatr.errors import ScatrError
from scatr.geometry import boxes_to_world
from scatr.runtime.cache import Arrays, cache_file, cached_arrays, digest
from scatr.tracks import Boxes, positions

log = logging.getLogger(__name__)

COUNTS_VERSION = 1
_MAX_VELOCITY_STEP_S = 1.5  # as in nuScenes


def name_key(name: str) -> str:
    """What is left of a path once letter case, the kind of slash and the encoding of accents are gone."""
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/")


def find_scans(names: Iterable[str], scene_name: str, files: Sequence[str]) -> np.ndarray:
    """int64 [N]: the position in `files` of the scan that each name means, or -1.

    A name may leave out the file's ending and, as a spreadsheet then does, the zeros that lead a number.
    """
    by_name: dict[str, int] = {}
    for position, file in enumerate(files):
        name = os.path.basename(file)
        stem = scan_stem(name)
        number = [str(int(stem))] if stem.isdecimal() else []
        for key in {name_key(form) for form in (file, name, stem, *number)}:
            by_name[key] = -1 if key in by_name else position
    prefix = name_key(scene_name) + "/"
    find = cache(lambda name: by_name.get(name_key(name).removeprefix(prefix), -1))
    return np.fromiter(map(find, names), np.int64)


def scan_stem(name: str) -> str:
    return name[: len(name) - len(scan_format(name) or "")]


def make_labels(
    table: BoxTable,
    scans: np.ndarray,  # int [N]: each row's sweep
    frame_sweeps: np.ndarray,  # int [F]
    sweeps: Sweeps,
    conventions: Conventions,
    settings: FolderSettings,
) -> Boxes:
    rows = np.flatnonzero(table.classes != "")
    rows = rows[np.argsort(scans[rows], kind="stable")]
    table, scans = table[rows], scans[rows]
    table.require((table.boxes[:, 3:6] > 0).all(axis=1), "length, width and height must be above 0")
    ids = _object_numbers(table, scans)
    in_sensor_frame = (table.frame or settings.label_frame) == "sensor"
    readings = [
        (table.boxes, table.velocities),
        moved(boxes_to_world, sweeps, scans, table.boxes, table.velocities),
    ]
    if sweeps.poses_estimated and len(table.boxes) and not (in_sensor_frame or table.frame):
        as_world, as_sensor = (share_with_points(sweeps, scans, boxes) for boxes, _ in readings)
        if not fits_better(as_world, as_sensor):
            raise ScatrError(
                f"{table.path}: the sensor moves, and its poses were estimated, so the boxes' frame is in "
                'doubt. If each is in the frame of its scan, set label_frame = "sensor" in sensor.toml; if '
                'in the estimated world, keep the poses as a file. poses = "fixed" ignores the motion'
            )
    boxes, velocities = readings[in_sensor_frame]
    unknown = np.isnan(velocities).any(axis=1)
    velocities[unknown] = derived_velocities(boxes[:, :2], sweeps.times_us[scans], ids)[unknown]

    kept = np.isin(scans, frame_sweeps)
    counts = _point_counts(sweeps, scans[kept], boxes[kept], settings)
    if np.count_nonzero(counts) < len(counts) / 2:
        given, other = (
            share_with_points(sweeps, scans, readings[n][0]) for n in (in_sensor_frame, not in_sensor_frame)
        )
        if fits_better(other, given):
            frame = "world" if in_sensor_frame else "sensor"
            raise ScatrError(
                f"{table.path}: {given:.0%} of the boxes hold a point, but {other:.0%} would in the "
                f'{frame} frame. If that is theirs, set label_frame = "{frame}" in sensor.toml'
            )
        log.warning(
            "%s: only %d of %d boxes hold a point, and are scored",
            table.path,
            np.count_nonzero(counts),
            len(counts),
        )
    classes = positions(map(cache(conventions.own_name), table.classes), conventions.class_names)
    frames, ones = np.searchsorted(frame_sweeps, scans), np.ones(len(ids), np.int64)
    labels = Boxes(frames, ids, classes, ones * 1.0, boxes, velocities, attributes=-ones, points=-ones)
    return replace(labels[kept], points=counts)


def _object_numbers(table: BoxTable, scans: np.ndarray) -> np.ndarray:
    """int64 [N], from 0. Each class has its own IDs, as in many labelling tools."""
    table.require(table.ids != "", "a label needs an id, which its object keeps from scan to scan")
    numbers: dict[tuple[str, str], int] = {}
    objects = zip(table.classes, table.ids, strict=True)
    ids = np.array([numbers.setdefault(key, len(numbers)) for key in objects], np.int64)
    first = np.zeros(len(ids), bool)
    first[np.unique(scans * len(numbers) + ids, return_index=True)[1]] = True
    table.require(first, "{scan} already has a box of this class with the id {id}")
    return ids


def derived_velocities(xy: np.ndarray, times_us: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """[N, 2], from each box's previous one to its next; NaN for a box alone. Rows are in order of time."""
    order = np.argsort(ids, kind="stable")
    continues = np.diff(ids[order]) == 0
    before, after = np.arange(len(ids)), np.arange(len(ids))
    before[order[1:][continues]], after[order[:-1][continues]] = order[:-1][continues], order[1:][continues]
    steps = (before != np.arange(len(ids))).astype(int) + (after != np.arange(len(ids)))
    span = (times_us[after] - times_us[before]) / 1e6
    span[(steps == 0) | (span > _MAX_VELOCITY_STEP_S * steps)] = np.nan
    return (xy[after] - xy[before]) / span[:, None]


def _point_counts(
    sweeps: Sweeps, scans: np.ndarray, boxes: np.ndarray, settings: FolderSettings
) -> np.ndarray:
    """int64 [N]: the points of its own scan in each box. It reads every scan, so it is cached."""

    def count() -> Arrays:
        log.info("Counting the points in the labels of %s, once", sweeps.root)
        return {"counts": count_points(sweeps, scans, boxes)}

    if not len(boxes) or not sweeps.is_present:
        return np.full(len(boxes), -1)
    files = list(map(sweeps.stamp, range(len(sweeps.files))))
    stamp = digest(COUNTS_VERSION, settings, files, sweeps.world_from_lidar, scans, boxes)
    # A copy, since each mapped file would hold a descriptor.
    return cached_arrays(cache_file("counts", str(sweeps.root.resolve())), stamp, count)["counts"].copy()
