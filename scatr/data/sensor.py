"""A user's sensor: its points, mounting and intensity scale, brought to those that models are trained on."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from scatr.errors import ScatrError, some_of, suggestion
from scatr.ops import _native

MAX_POINTS = 10_000_000  # in one sweep
MAX_INTENSITY = 255
MAX_SECONDS = 1e11  # the year 5138; a Unix time in any smaller unit is larger

_MAX_FRACTION = 2
_DECISIVE_POINTS = 100
_INTENSITY_FIELDS = ("intensity", "scalar_intensity", "i", "reflectivity", "reflectance", "remission")


def standard_points(
    points: np.ndarray, intensity_max: float | None = None, gain: float | None = None
) -> np.ndarray:
    """A new float32 [N, 4] of x, y, z and intensity, from [..., 3 or more] or records with named fields.

    Points with a non-finite coordinate are dropped, and further columns, such as the ring, are ignored.
    Missing intensity is 0. `intensity_max` becomes 255. Without it, intensity is multiplied by the
    recording's `intensity_gain`, or else by that of these points. Values that are then over 255 are left for
    `check_intensity`, since they harm only a model that reads them.
    """
    standard = _copied(points)
    standard = standard[: _native.call("clean_points", standard)]
    intensity = standard[:, 3]
    with np.errstate(over="ignore"):
        if intensity_max is not None:
            intensity[:] = np.minimum(intensity, intensity_max) * np.float64(MAX_INTENSITY / intensity_max)
        elif (gain := gain or _gain(intensity[intensity > 0])) != 1:
            capped = np.where(intensity < _MAX_FRACTION, np.minimum(intensity, 1), intensity)
            intensity[:] = capped * np.float64(gain)
    return standard


def intensity_gain(clouds: Iterable[np.ndarray]) -> float | None:
    """255 for a recording whose intensity is fractions of 1, else 1; None if its `clouds` cannot tell.

    No more of them are read than it takes to decide.
    """
    lit = np.zeros(0, np.float32)
    for cloud in clouds:
        intensity = standard_points(cloud, gain=1)[:, 3]
        lit = np.append(lit, intensity[intensity > 0])
        if len(lit) >= _DECISIVE_POINTS:
            return _gain(lit)
    return None


def _gain(lit: np.ndarray) -> float:
    """Retroreflectors may read over 1, so a few strays do not count."""
    are_small = np.count_nonzero(lit < _MAX_FRACTION) >= 0.98 * len(lit)
    return MAX_INTENSITY if are_small and (lit != np.rint(lit)).any() else 1


def check_count(count: int) -> None:
    if count > MAX_POINTS:
        raise ScatrError(f"{count:,} points, and the limit is {MAX_POINTS:,} a sweep")


@np.errstate(over="ignore")
def _copied(points: np.ndarray) -> np.ndarray:
    """A new float32 [N, 4]."""
    columns = _columns(points)
    check_count(columns[0].size)
    if points.shape[1:] == (4,) and not points.dtype.names:  # one copy is quicker than four
        return points.astype(np.float32, order="C", subok=False)
    standard = np.zeros((columns[0].size, 4), np.float32)
    for axis, column in enumerate(columns):
        standard[:, axis] = column.reshape(-1)
    return standard


def _columns(points: np.ndarray) -> list[np.ndarray]:
    """x, y, z and, if there is one, intensity."""
    if points.dtype.names:
        fields = {name.lower(): name for name in points.dtype.names}
        if not fields.keys() >= set("xyz"):
            raise ScatrError(f"expected the fields x, y and z, not {some_of(points.dtype.names, 10)}")
        names = [*"xyz", *(name for name in _INTENSITY_FIELDS if name in fields)]
        columns = [points[fields[name]] for name in names[:4]]
        if all(column.dtype.kind in "fiu" and column.shape == points.shape for column in columns):
            return columns
    elif points.shape == (0,):
        return [points] * 3
    elif points.ndim in (2, 3) and points.shape[-1] >= 3 and points.dtype.kind in "fiu":
        if points.shape[-1] > 64 and 0 < len(points) <= 64:
            raise ScatrError(f"expected a row for each point, but the shape is {list(points.shape)}")
        return list(np.moveaxis(points, -1, 0)[:4])
    raise ScatrError(f"expected points as numbers [N, 3 or more], not {points.dtype} {list(points.shape)}")


# The mounting that models are trained in, which is that of nuScenes.
MODEL_HEIGHT_M = 1.84
MODEL_HEADING_DEG = 90.0

_Degrees = Annotated[float, Meta(ge=-360, le=360)]
_Metres = Annotated[float, Meta(ge=-50, le=50)]
# A box is the vehicle itself if the sensor is this near to its sides, and no higher than this over its top.
_OWN_SIDE_M, _OWN_ROOF_M = 0.5, 1.5
_OWN_BONNET_M = 1.3  # a box fitted to the bonnet alone ends short of a sensor on the roof


class Sensor(Struct, frozen=True):
    """What turns a sensor's sweeps into those of a sensor mounted as in training, here called the lidar."""

    # Metres from the ground up to the origin of the points.
    height: Annotated[float, Meta(ge=-10, le=50)] = MODEL_HEIGHT_M
    # Where "forward" is, in degrees counter-clockwise from the sensor's x axis.
    heading: _Degrees = MODEL_HEADING_DEG
    # The intensity of the strongest return. Unset: 255, or 1 for a recording of fractions.
    intensity_max: Annotated[float, Meta(gt=0, le=1e12)] | None = None
    # How the sensor leans, in degrees about its x axis and then about the level y axis, as in ROS.
    roll: _Degrees = 0.0
    pitch: _Degrees = 0.0
    # The vehicle's own body, as its least x and y and its greatest x and y in the sensor's frame.
    body: tuple[_Metres, _Metres, _Metres, _Metres] | None = None
    # False takes the mounting and the poses as stated, however the ground and the motion look.
    check_mounting: bool = True

    def __post_init__(self) -> None:
        if self.body and not (self.body[0] < self.body[2] and self.body[1] < self.body[3]):
            raise ValueError("body is [least x, least y, greatest x, greatest y], as in [-2, -1, 3, 1]")

    @property
    def moves_points(self) -> bool:
        return (self.height, self.heading, self.roll, self.pitch) != (MODEL_HEIGHT_M, MODEL_HEADING_DEG, 0, 0)

    @property
    def lidar_from_sensor(self) -> np.ndarray:
        return _mounting(self.height, self.heading, self.roll, self.pitch)[0].copy()

    @property
    def level_from_sensor(self) -> np.ndarray:
        return _mounting(MODEL_HEIGHT_M, MODEL_HEADING_DEG, self.roll, self.pitch)[0].copy()

    def lidar_points(self, points: np.ndarray, gain: float | None = None) -> np.ndarray:
        """float32 [N, 4] in the lidar's frame, from whatever `standard_points` takes."""
        standard = standard_points(points, self.intensity_max, gain)
        if self.body:
            standard = standard[~self._in_body(standard)]
        if self.moves_points:
            _native.call("move_points", standard, self.lidar_from_sensor)
        return standard

    def world_from_lidar(self, world_from_sensor: np.ndarray) -> np.ndarray:
        """[..., 4, 4]: the pose that puts `lidar_points` where the sensor saw them."""
        return world_from_sensor @ _mounting(self.height, self.heading, self.roll, self.pitch)[1]

    def is_own_vehicle(self, boxes: np.ndarray, world_from_lidar: np.ndarray) -> np.ndarray:
        """bool [N]: which world boxes [N, 7] carry the sensor, or have their centre in `body`."""
        world_from_sensor = (
            world_from_lidar @ self.lidar_from_sensor if self.moves_points else world_from_lidar
        )
        offsets = boxes[:, :3] - world_from_sensor[:3, 3]
        turned = (offsets[:, 0] + 1j * offsets[:, 1]) * np.exp(-1j * boxes[:, 6])
        gaps = np.column_stack([abs(turned.real), abs(turned.imag), -offsets[:, 2]]) - boxes[:, 3:6] / 2
        is_bonnet = (gaps[:, 2] > 0) & (boxes[:, 3] > 3)  # as long as a car, and seen from above
        gaps[is_bonnet, 0] -= _OWN_BONNET_M - _OWN_SIDE_M
        carries = (gaps < (_OWN_SIDE_M, _OWN_SIDE_M, _OWN_ROOF_M)).all(axis=1)
        return carries | self._in_body(offsets @ world_from_sensor[:3, :3]) if self.body else carries

    def _in_body(self, places: np.ndarray) -> np.ndarray:
        assert self.body
        x, y = places[:, 0], places[:, 1]
        return (x >= self.body[0]) & (y >= self.body[1]) & (x <= self.body[2]) & (y <= self.body[3])


def lean_of(up: np.ndarray) -> tuple[float, float]:
    """The roll and pitch of a sensor in whose frame the unit vector `up` [3] points up."""
    return math.degrees(math.atan2(up[1], up[2])), math.degrees(math.atan2(-up[0], math.hypot(*up[1:])))


@lru_cache
def _mounting(height: float, heading: float, roll: float, pitch: float) -> tuple[np.ndarray, np.ndarray]:
    """`lidar_from_sensor` and its inverse, which a live stream needs for every frame."""
    matrix = _turn(0, 1, MODEL_HEADING_DEG - heading) @ (_turn(2, 0, pitch) @ _turn(1, 2, roll))
    matrix[2, 3] = height - MODEL_HEIGHT_M
    return matrix, np.linalg.inv(matrix)


def _turn(source: int, target: int, degrees: float) -> np.ndarray:
    """The pose [4, 4] that turns one axis towards another. Right angles are exact."""
    cos, sin = (round(function(math.radians(degrees)), 15) for function in (math.cos, math.sin))
    matrix = np.eye(4)
    matrix[source, source] = matrix[target, target] = cos
    matrix[target, source], matrix[source, target] = sin, -sin
    return matrix


def with_settings[Settings: Sensor](base: Settings, values: Mapping[str, Any], source: str) -> Settings:
    """`base` with some values replaced, and checked."""
    known = base.__struct_fields__
    if key := next((key for key in values if key not in known), None):
        hint = suggestion(key, known) or f" The keys: {', '.join(known)}."
        raise ScatrError(f"{source}: unknown key {key!r}.{hint}")
    try:
        return msgspec.convert({**msgspec.structs.asdict(base), **values}, type(base), strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        key = place.rstrip("`").partition("[")[0]
        raise ScatrError(f"{source}: {f'{key} = {values[key]!r}: ' if key else ''}{problem}") from None
