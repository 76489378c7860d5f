"""A recording and its labels, whatever format they were read from. Plain numpy; no file is loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from scatr.errors import ScatrError


@dataclass(frozen=True)
class Sweeps:
    """Every turn of the sensor in a scene, S of them, oldest first."""

    root: Path
    files: Sequence[str]  # [S], relative to `root`
    times_us: np.ndarray  # int64 [S]
    world_from_lidar: np.ndarray  # float64 [S, 4, 4]
    read_file: Callable[[Path], np.ndarray]  # -> float32 [N, 4]: x, y, z, intensity in 0..255
    point_bytes: int | None = None  # where a file is nothing but points of one size

    def read(self, sweep: int) -> np.ndarray:
        return self.read_file(self.root / self.files[sweep])


@dataclass(frozen=True)
class Cameras:
    """An image from each of C cameras for each of a scene's F frames."""

    root: Path
    names: tuple[str, ...]  # [C]
    files: Sequence[str]  # [F * C], frame by frame, relative to `root`
    sizes: np.ndarray  # int [F, C, 2]: the height and width that `intrinsics` are for; 0 where unknown
    intrinsics: np.ndarray  # float64 [F, C, 3, 3]; the first pixel's centre is (0, 0)
    world_from_camera: np.ndarray  # float64 [F, C, 4, 4], at each exposure; x is right, y down and z ahead

    def path(self, frame: int, camera: int) -> Path:
        return self.root / self.files[frame * len(self.names) + camera]

    def at(self, frames: np.ndarray) -> "Cameras":
        files = np.reshape(list(self.files), (-1, len(self.names)))[frames].ravel().tolist()
        arrays = (self.sizes[frames], self.intrinsics[frames], self.world_from_camera[frames])
        return Cameras(self.root, self.names, files, *arrays)


@dataclass(frozen=True)
class Labels:
    """A scene's M labelled boxes in the world frame, by frame and, within one, in the source's order."""

    offsets: np.ndarray  # int64 [F + 1]: frame f holds rows offsets[f]:offsets[f + 1]
    boxes: np.ndarray  # float64 [M, 7], as in `scatr.geometry`
    velocities: np.ndarray  # float64 [M, 2], NaN where unknown
    classes: np.ndarray  # int [M], into `Scene.class_names`
    ids: np.ndarray  # int [M], from 0, one per object of the scene
    lidar_points: np.ndarray  # int [M]
    radar_points: np.ndarray  # int [M]
    attributes: np.ndarray  # int [M], into `scatr.classes.ATTRIBUTES`, or -1

    def rows(self, frame: int) -> slice:
        return slice(int(self.offsets[frame]), int(self.offsets[frame + 1]))

    @property
    def frames(self) -> np.ndarray:
        """int64 [M]: each box's frame."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))


@dataclass(frozen=True)
class BicycleRacks:
    """The K regions of a scene inside which the scorer ignores bicycles and motorcycles."""

    frames: np.ndarray  # int [K]
    world_from_rack: np.ndarray  # float64 [K, 4, 4]
    sizes: np.ndarray  # float64 [K, 3]: length, width, height


@dataclass(frozen=True)
class Scene:
    """One continuous recording. Its F frames are the sweeps at which objects are labelled and reported."""

    name: str
    tokens: Sequence[str]  # [F]: the keys of a submission
    times_us: np.ndarray  # int64 [F]
    ego_positions: np.ndarray  # float64 [F, 3]: where the scorer measures range from
    frame_sweeps: np.ndarray  # int [F], into `sweeps`
    sweeps: Sweeps
    class_names: tuple[str, ...]
    labels: Labels | None  # None for an unlabelled recording
    racks: BicycleRacks | None = None
    is_labelled: np.ndarray | None = None  # bool [F], for a source that may label only some frames
    cameras: Cameras | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    def world_from_lidar(self, frame: int) -> np.ndarray:
        return self.sweeps.world_from_lidar[self.frame_sweeps[frame]]

    def require_labels(self) -> Labels:
        if self.labels is None:
            raise ScatrError(f"{self.name} has no labels")
        return self.labels

    def require_cameras(self) -> Cameras:
        if self.cameras is None:
            raise ScatrError(f"{self.name} has no cameras")
        return self.cameras

    def labelled_part(self) -> "Scene":
        """The frames to score and to train on. In the others, no box does not mean no object."""
        if self.labels is None or self.is_labelled is None or self.is_labelled.all():
            return self
        frames = np.flatnonzero(self.is_labelled)
        return replace(
            self,
            tokens=tuple(self.tokens[frame] for frame in frames),
            times_us=self.times_us[frames],
            ego_positions=self.ego_positions[frames],
            frame_sweeps=self.frame_sweeps[frames],
            labels=replace(self.labels, offsets=self.labels.offsets[np.append(frames, -1)]),
            is_labelled=None,
            cameras=self.cameras and self.cameras.at(frames),
        )

    def classes_among(self, class_names: Sequence[str]) -> np.ndarray:
        """int64 [M]: the position in `class_names` of each box's class, or -1."""
        positions = [class_names.index(name) if name in class_names else -1 for name in self.class_names]
        return np.array(positions, np.int64)[self.require_labels().classes]
