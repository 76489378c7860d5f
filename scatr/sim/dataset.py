"""Writing simulated scenes as a nuScenes folder."""

import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from scatr.errors import ScatrError
from scatr.runtime.files import cache_dir
from scatr.sim.appearance import Appearance
from scatr.sim.cameras import MOUNTS, Rig, image_height
from scatr.sim.drive import CAMERA_STREAM, Drive, sweep_ticks
from scatr.sim.lidar import RAYS
from scatr.sim.settings import SWEEPS_PER_FRAME, TRAIN_SPLIT, VAL_SPLIT, SimSettings
from scatr.sim.tables import Recording, Tables, add_images, scene_tables, shared_tables
from scatr.sim.varied.scanner import MAX_RAYS

log = logging.getLogger(__name__)

SIMULATOR_VERSION = 4  # raise it with any change to what a seed gives
TABLES_FOLDER = "v1.0-sim"
FIRST_TIME_US = 1_600_000_000_000_000
SCENE_SPACING_US = 100_000_000
MAX_THREADS = 4  # more would only queue for the interpreter
JPEG_QUALITY = 90
WRITTEN = ("samples", "sweeps", TABLES_FOLDER)
UNFINISHED = ".unfinished-simulation"  # locked while the folder is written, and left there by a kill


def write_dataset(folder: Path | str, **settings: Any) -> Path:
    """Simulate into a new or empty folder. The keywords are the fields of `SimSettings`.

    What a killed simulation left in the folder is replaced.
    """
    folder, chosen = Path(folder), SimSettings(**settings)
    mark = folder / UNFINISHED
    if folder.exists() and not mark.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ScatrError(f"{folder} exists and is not an empty folder; simulate into a new one")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(mark).acquire(blocking=False)
    except Timeout:
        raise ScatrError(f"another simulation is still writing {folder}") from None
    with lock:
        try:
            _clear(folder)
            _check_space(folder, chosen)
            _write(folder, chosen)
        except BaseException:
            _clear(folder)
            raise
        finally:
            mark.unlink()
    return folder


def cached_dataset(settings: SimSettings) -> Path:
    """The dataset's folder in the cache, simulated first if it is not there. Other processes wait for it."""
    fields = _stated(settings)
    named = (f"{key}{value}" for key, value in fields.items() if value or key != "image_width")
    name = "-".join([f"v{SIMULATOR_VERSION}", *named])
    folder = cache_dir() / "sim" / name
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{name}.lock")):
            if not folder.is_dir():
                log.info("Simulating %d scenes into %s", settings.scenes + settings.val_scenes, folder)
                partial = folder.with_name(f".{name}.partial")
                shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
                write_dataset(partial, **fields).rename(folder)
    return folder


def _stated(settings: SimSettings) -> dict[str, Any]:
    """The settings, less the variety of a split that has none."""
    fields = msgspec.structs.asdict(settings)
    return {key: value for key, value in fields.items() if value or not key.endswith("variety")}


def _clear(folder: Path) -> None:
    for name in WRITTEN:
        shutil.rmtree(folder / name, ignore_errors=True)


def _check_space(folder: Path, settings: SimSettings) -> None:
    pixels = settings.frames * len(MOUNTS) * settings.image_width * image_height(settings.image_width)
    rays = MAX_RAYS // 2 if settings.variety or settings.val_variety else RAYS  # above a varied sweep's mean
    scene_bytes = len(sweep_ticks(settings.frames, settings.sweeps)) * rays * 5 * 4 + pixels // 2
    needed = (settings.scenes + settings.val_scenes) * scene_bytes
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise ScatrError(f"{folder}: the scenes need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free")


def _write(folder: Path, settings: SimSettings) -> None:
    cameras = [f"samples/{mount.channel}" for mount in MOUNTS if settings.image_width]
    for name in ("samples/LIDAR_TOP", "sweeps/LIDAR_TOP", *cameras, TABLES_FOLDER):
        (folder / name).mkdir(parents=True)
    counts = {TRAIN_SPLIT: settings.scenes, VAL_SPLIT: settings.val_scenes}
    jobs = [(split, number) for split, count in counts.items() for number in range(count)]
    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
        scenes = list(pool.map(lambda job: _write_scene(folder, settings, *job), jobs))

    splits = {split: [_scene_name(split, n) for n in range(count)] for split, count in counts.items()}
    contents = {
        "simulator": msgspec.json.encode({"version": SIMULATOR_VERSION, "settings": _stated(settings)}),
        "splits": msgspec.json.encode(splits),
    }
    parts = [_encoded(shared_tables(settings.image_width)), *scenes]
    # scene.json comes last, so that a folder cut short is no dataset.
    for name in sorted({*parts[0], *parts[1]}, key=lambda name: name == "scene"):
        contents[name] = b"[%b]" % b",".join(part[name] for part in parts if part.get(name))
    for name, content in contents.items():
        (folder / TABLES_FOLDER / f"{name}.json").write_bytes(content)


def _encoded(tables: Tables) -> dict[str, bytes]:
    """Each table's rows as JSON, without the brackets."""
    return {name: msgspec.json.encode(rows)[1:-1] for name, rows in tables.items()}


def _scene_name(split: str, number: int) -> str:
    return f"{split.replace('_', '-')}-{number:04d}"


def _write_scene(folder: Path, settings: SimSettings, split: str, number: int) -> dict[str, bytes]:
    """Write a scene's files, and return its rows of each table."""
    drive, name = Drive(settings, split, number), _scene_name(split, number)
    recording = Recording(
        name,
        f"{name} {drive.seed} {settings.frames}{' varied' * drive.varied}",
        FIRST_TIME_US + (2 * number + (split == VAL_SPLIT)) * SCENE_SPACING_US,
        drive.ticks,
        drive.translations[drive.ticks],
        drive.rotations[drive.ticks],
        drive.stride,
        drive.mount if drive.varied else None,
    )
    for tick, points in zip(drive.ticks.tolist(), drive.sweeps(), strict=True):
        (folder / recording.file(tick)).write_bytes(points.data)
    tables = scene_tables(recording, drive.labeller.tracks())
    if settings.image_width:
        rng = drive.stream(CAMERA_STREAM)
        appearance = Appearance(rng, drive.world, drive.town)
        rig = Rig(rng, appearance, drive.translations, drive.rotations, settings.image_width)
        add_images(tables, recording, _write_images(folder, recording, rig), settings.image_width)
    return _encoded(tables)


def _write_images(folder: Path, recording: Recording, rig: Rig) -> np.ndarray:
    """Photograph every keyframe -> `Rig.ego_placements` [F, C, 7]."""
    ticks = range(0, int(recording.ticks[-1]) + 1, SWEEPS_PER_FRAME)
    for tick in ticks:
        for mount, image in zip(MOUNTS, rig.photograph(tick), strict=True):
            Image.fromarray(image).save(folder / recording.image_file(tick, mount), quality=JPEG_QUALITY)
    return np.array([rig.ego_placements(tick) for tick in ticks])
