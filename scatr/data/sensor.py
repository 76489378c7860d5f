"""A user's sensor: its mounting and scale, and the `sensor.toml` that states them for a folder of scans."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from scatr.data.points import standard_points
from scatr.data.text import read_text
from scatr.errors import ScatrError, suggestion

# The mounting that models are trained in, which is that of nuScenes.
MODEL_HEIGHT_M = 1.84
MODEL_HEADING_DEG = 90.0


class Sensor(Struct, frozen=True):
    """What turns a sensor's sweeps into those of a sensor mounted as in training, here called the lidar."""

    # Metres from the ground up to the origin of the points.
    height: Annotated[float, Meta(ge=-10, le=50)] = MODEL_HEIGHT_M
    # Where "forward" is, in degrees counter-clockwise from the sensor's x axis.
    heading: Annotated[float, Meta(ge=-360, le=360)] = MODEL_HEADING_DEG
    # The intensity of the strongest return. Unset: 255, or 1 for a sweep of fractions.
    intensity_max: Annotated[float, Meta(gt=0, le=1e12)] | None = None

    def lidar_points(self, points: np.ndarray) -> np.ndarray:
        """Whatever `standard_points` takes -> float32 [N, 4] in the lidar's frame."""
        standard = standard_points(points, self.intensity_max)
        if (self.height, self.heading) != (MODEL_HEIGHT_M, MODEL_HEADING_DEG):
            matrix, (x, y, z) = self._lidar_from_sensor(), standard[:, :3].T.astype(np.float64)
            standard[:, 0] = matrix[0, 0] * x + matrix[0, 1] * y
            standard[:, 1] = matrix[1, 0] * x + matrix[1, 1] * y
            standard[:, 2] = z + matrix[2, 3]
        return standard

    def world_from_lidar(self, world_from_sensor: np.ndarray) -> np.ndarray:
        """[..., 4, 4]: the pose that puts `lidar_points` where the sensor saw them."""
        return world_from_sensor @ np.linalg.inv(self._lidar_from_sensor())

    def _lidar_from_sensor(self) -> np.ndarray:
        turn = math.radians(MODEL_HEADING_DEG - self.heading)
        cos, sin = round(math.cos(turn), 15), round(math.sin(turn), 15)  # right angles are exact
        lift = self.height - MODEL_HEIGHT_M
        return np.array([[cos, -sin, 0, 0], [sin, cos, 0, 0], [0, 0, 1, lift], [0, 0, 0, 1]])


class FolderSettings(Sensor, frozen=True):
    """The keys of `sensor.toml`."""

    # Scans a second, where no file gives their times.
    rate: Annotated[float, Meta(ge=0.1, le=1000)] | None = None
    # Tracks advance at every so-manyth scan. Those between are only merged into it.
    every: Annotated[int, Meta(ge=1, le=1000)] = 1
    # float32 values to a point in a `.bin` file.
    bin_columns: Annotated[int, Meta(ge=3, le=64)] | None = None
    # The frame of the boxes in `labels.csv`.
    label_frame: Literal["world", "sensor"] = "world"
    version: Literal[1] = 1


Settings = TypeVar("Settings", bound=Sensor)


def with_settings(base: Settings, values: Mapping[str, Any], source: str) -> Settings:
    """`base` with some values replaced, and checked."""
    known = base.__struct_fields__
    for key in (key for key in values if key not in known):
        hint = suggestion(key, known) or f" The keys: {', '.join(known)}."
        raise ScatrError(f"{source}: unknown key {key!r}.{hint}")
    try:
        return msgspec.convert({**msgspec.structs.asdict(base), **values}, type(base), strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        key = place.rstrip("`")
        raise ScatrError(f"{source}: {key} = {values[key]!r}: {problem}") from None


def read_settings(path: Path | None, base: FolderSettings) -> FolderSettings:
    if path is None:
        return base
    try:
        table = msgspec.toml.decode("\n".join(read_text(path).splitlines()))
    except msgspec.DecodeError as error:
        raise ScatrError(f"{path} is not valid TOML: {error}") from None
    return with_settings(base, {key.lower(): value for key, value in table.items()}, str(path))
