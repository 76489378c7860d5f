"""A user's points, in the columns and scale that models are trained on."""

import numpy as np

from scatr.errors import ScatrError, some_of

MAX_POINTS = 10_000_000  # in one sweep
MAX_INTENSITY = 255

_INTENSITY_FIELDS = ("intensity", "scalar_intensity", "i", "reflectivity", "reflectance", "remission")


def standard_points(points: np.ndarray, intensity_max: float | None = None) -> np.ndarray:
    """[..., 3 or more], or records with named fields -> a new float32 [N, 4]: x, y, z, intensity.

    Points with a non-finite coordinate are dropped, and further columns, such as the ring, are ignored.
    Missing intensity is 0. `intensity_max` becomes 255; without it, fractions of 1 are scaled up, and
    values over 255 are left for `check_intensity`, since they harm only a model that reads them.
    """
    columns = _columns(points)
    check_count(columns[0].size)
    standard = np.zeros((columns[0].size, 4), np.float32)
    with np.errstate(over="ignore"):
        for axis, column in enumerate(columns):
            standard[:, axis] = column.reshape(-1)
    finite = np.isfinite(standard)
    if not finite.all():
        standard[~finite[:, 3], 3] = 0
        standard = standard[finite[:, :3].all(axis=1)]
    intensity = np.maximum(standard[:, 3], 0)
    if intensity_max is None and intensity.max(initial=0) <= 1 and (intensity != np.rint(intensity)).any():
        intensity_max = 1
    if intensity_max is not None:
        intensity = np.minimum(intensity, intensity_max) * np.float64(MAX_INTENSITY / intensity_max)
    standard[:, 3] = intensity
    return standard


def check_count(count: int) -> None:
    if count > MAX_POINTS:
        raise ScatrError(f"{count:,} points, and the limit is {MAX_POINTS:,} a sweep")


def check_intensity(points: np.ndarray) -> None:
    """Refuse standard points [N, 4] whose intensity is on a scale that no model has seen."""
    if (top := points[:, 3].max(initial=0)) > MAX_INTENSITY:
        raise ScatrError(
            f"intensity reaches {top:g}, but the model reads 0..{MAX_INTENSITY}: state the sensor's full "
            "scale as intensity_max, such as 65535, in sensor.toml or to Tracker.load"
        )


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
