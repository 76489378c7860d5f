"""Whether points, poses and times can be a LiDAR's, in the units, axes and mounting that were stated.

Every reader and the live tracker pass through here. Only firm evidence counts against an input: a scan with
few points, or with no ground to be found, is taken as it is.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from scatr.data.pose_fit import are_in_world_frame, fits_inverse_better
from scatr.data.scene import Scene, Sweeps
from scatr.data.sensor import MAX_INTENSITY, MODEL_HEIGHT_M, Sensor, intensity_gain, lean_of
from scatr.errors import ScatrError, about

MAX_USUAL_GAP_S = 10
MAX_TILT_DEG = 45  # of a pose
MAX_SPEED = 150  # m/s
MAX_SLOPE_DEG = 20  # of the ground against the sensor; the steepest streets have 19
MAX_HEIGHT_ERROR_M = 0.5  # which costs the demo model about a tenth of its AMOTA

_MIN_POINTS, _SAMPLE_POINTS = 200, 1024
_MAX_SCENES, _VOTES = 50, 7  # scenes that are read for each mounting; scans that judge a doubtful scene
_PLANES, _ON_PLANE_M = 256, 0.15
_WHERE = "in sensor.toml or to Tracker.load"
_OTHERWISE = "If it is right as it is, state check_mounting = false"


def check_scenes(scenes: Sequence[Scene], reads_intensity: bool) -> None:
    """Refuse a scene with impossible poses, or most of whose scans have a fault. Few scans are read."""
    for scene in sample_scenes(scenes):
        sweeps, scans = scene.sweeps, sample_scans(scene, 3)
        with about(f"{sweeps.root}, scene {scene.name}"):
            if sweeps.sensor.check_mounting:
                _check_fit(scene, scans)
            check_motion(sweeps.times_us / 1e6, sweeps.world_from_lidar, sweeps.sensor)
        if scans and not any(scan_fault(scan, sweeps.sensor, reads_intensity) for scan in scans.values()):
            continue
        scans = sample_scans(scene, _VOTES)
        verdicts = {sweep: scan_fault(scan, sweeps.sensor, reads_intensity) for sweep, scan in scans.items()}
        faults = [
            f"{sweeps.root / sweeps.files[sweep]}: {fault}" for sweep, fault in verdicts.items() if fault
        ]
        if len(faults) > len(verdicts) / 2:
            raise ScatrError(faults[0])


def _check_fit(scene: Scene, scans: dict[int, np.ndarray]) -> None:
    sweeps = scene.sweeps
    if are_in_world_frame(sweeps, scans):
        raise ScatrError("its points travel with its poses: give them in the sensor's frame, not the world's")
    inverted = 0
    for sweep, scan in scans.items():
        gaps = np.abs(sweeps.times_us[scene.frame_sweeps] - sweeps.times_us[sweep])
        other = _readable(
            sweeps, [scene.frame_sweeps[np.abs(gaps - 600_000).argmin()]]
        )  # still the same place
        inverted += len(pair := {sweep: scan, **other}) == 2 and fits_inverse_better(sweeps, pair)
    if inverted > 1:
        raise ScatrError(
            "its scans fit together only if its poses are inverted: a pose takes points from the sensor's "
            f"frame to the world's. {_OTHERWISE} in sensor.toml"
        )


def sample_scenes(scenes: Sequence[Scene]) -> list[Scene]:
    """Some of the scenes of each mounting, so that a large dataset costs no more than a small one."""
    groups: dict[str, list[Scene]] = {}
    for scene in scenes:
        groups.setdefault(repr(scene.sweeps.sensor), []).append(scene)
    return [scene for group in groups.values() for scene in spread(group, _MAX_SCENES)]


def sample_scans(scene: Scene, count: int) -> dict[int, np.ndarray]:
    """The points of up to `count` frames, by sweep."""
    return _readable(scene.sweeps, spread(scene.frame_sweeps.tolist(), count))


def _readable(sweeps: Sweeps, wanted: Sequence[int]) -> dict[int, np.ndarray]:
    """The points of those sweeps that are neither absent nor nearly empty."""
    scans = {}
    for sweep in map(int, wanted):
        with suppress(OSError):
            if sweeps.stamp(sweep)[0] and len(points := sweeps.read(sweep)) >= _MIN_POINTS:
                scans[sweep] = points
    return scans


def spread[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Up to `count` of the items, evenly from the first to the last."""
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(count, len(items)))]


class Stream:
    """Brings a live sensor's sweeps to the model's mounting. One that is refused leaves no trace."""

    def __init__(self, sensor: Sensor, reads_intensity: bool) -> None:
        self._sensor, self._reads_intensity = sensor, reads_intensity
        self.gain = None if reads_intensity and sensor.intensity_max is None else 1.0
        self._recent: deque[tuple[float, np.ndarray]] = deque(maxlen=10)
        self._sweeps = self._judged = 0

    def take(self, points: np.ndarray, world_from_lidar: np.ndarray, time: float) -> np.ndarray:
        """The sweep as `Sensor.lidar_points` gives it. The first few are judged in full."""
        cloud = self._sensor.lidar_points(points, self.gain)
        gain = self.gain or (intensity_gain([points]) if cloud[:, 3].any() else None)
        if self._reads_intensity:
            check_intensity(cloud)
        is_judged = not self.is_judged and len(cloud) >= _MIN_POINTS
        if is_judged and (fault := scan_fault(cloud, self._sensor, self._reads_intensity)):
            raise ScatrError(fault)
        self.follow(world_from_lidar, time)
        self.gain, self._judged = gain, self._judged + is_judged
        return cloud

    @property
    def is_judged(self) -> bool:
        """Whether enough sweeps have been judged in full."""
        return self._judged >= _VOTES

    def follow(self, world_from_lidar: np.ndarray, time: float) -> None:
        """The part of `take` that needs no points."""
        if self._sweeps < 10 or self._sweeps % 10 == 0:
            times, poses = map(np.array, zip(*self._recent, (time, world_from_lidar), strict=True))
            if self._sweeps == 3:  # later on, long gaps are pauses
                check_pace(times)
            check_motion(times, poses, self._sensor)
        self._sweeps += 1
        self._recent.append((time, world_from_lidar))


def check_pace(seconds: np.ndarray) -> None:
    if len(seconds) > 1 and (gap := np.median(np.diff(seconds))) > MAX_USUAL_GAP_S:
        raise ScatrError(
            f"the scans are {gap:g} s apart; times must be in seconds, not milli-, micro- or nanoseconds"
        )


def check_motion(seconds: np.ndarray, world_from_lidar: np.ndarray, sensor: Sensor) -> None:
    """Refuse poses [S, 4, 4] at times [S] that no vehicle has. One jump, as of a GPS fix, is no fault."""
    if not sensor.check_mounting or not len(seconds):
        return
    advice = f"z must point up in the sensor and the world: are these a camera's poses? {_OTHERWISE} {_WHERE}"
    if np.mean(world_from_lidar[:, 2, 2] < np.cos(np.radians(MAX_TILT_DEG))) > 0.1:
        raise ScatrError(f"by its poses, the sensor leans by over {MAX_TILT_DEG} degrees. {advice}")
    if len(seconds) < 4:
        return
    steps = np.diff(world_from_lidar[:, :3, 3], axis=0)
    level, rise, gaps = np.hypot(steps[:, 0], steps[:, 1]), steps[:, 2], np.diff(seconds).clip(1e-6)
    if (speed := np.median(np.hypot(level, rise) / gaps)) > MAX_SPEED:
        raise ScatrError(
            f"by its poses and times, the sensor moves at {speed:,.0f} m/s: they must be metres and seconds"
        )
    climb = abs(rise.sum())
    if climb > max(3, 0.5 * gaps.sum()) and np.mean(abs(rise) > level) > 0.5:
        raise ScatrError(f"by its poses, the sensor moves {climb:.0f} m straight up or down. {advice}")


def check_layout(rows: np.ndarray) -> None:
    """Refuse float32 rows [N, C] from a file with no header whose bytes are something else."""
    sample = rows[:: len(rows) // 251 | 1]
    with np.errstate(invalid="ignore"):
        sizes = np.abs(sample[:, :3])
        absurd = np.count_nonzero((sizes > 1e12) | ((sizes > 0) & (sizes < 1e-18)))
        negative = np.count_nonzero(sample[:, 3:4] < 0)
        # A fourth column that holds coordinates in turn has both signs, which no intensity has.
        mixed = min(negative, np.count_nonzero(sample[:, 3:4] > 0))
    if absurd > max(3, 0.02 * sizes.size):
        raise ScatrError("its numbers are not little-endian float32: are they float64, or is there a header?")
    if mixed > max(10, 0.1 * len(sample)):
        raise ScatrError(
            f"read as {rows.shape[1]} float32 values a point, its intensity is often negative: "
            "state the true number as bin_columns in sensor.toml"
        )


def check_intensity(points: np.ndarray) -> None:
    """Refuse standard points [N, 4] whose intensity is on a scale that no model has seen."""
    if (top := points[:, 3].max(initial=0)) > MAX_INTENSITY:
        raise ScatrError(_too_bright(top))


def has_intensity(points: np.ndarray) -> bool:
    """Of points [N, 4 or more]. A sensor that measures none may fill in a constant, as Lyft's does."""
    return any((part != points[:1, 3]).any() for part in (points[::64, 3], points[:, 3]))


def scan_fault(points: np.ndarray, sensor: Sensor, reads_intensity: bool) -> str | None:
    """The likely cause, if points [N, 4] as `sensor` gave them are not a scan that a model can read."""
    # At random, since a stride could pick a single beam.
    sample = points[np.random.default_rng(0).choice(len(points), min(len(points), 2 * _SAMPLE_POINTS), False)]
    sample = sample[np.isfinite(sample).all(axis=1)].astype(np.float64)
    sample = sample[np.hypot(sample[:, 0], sample[:, 1]) > 2.5]  # not the vehicle, nor a lost return
    if len(sample) < _MIN_POINTS:
        return None
    fault = _place_fault(sample[:, :3], sensor)
    return fault or (_intensity_fault(sample[:, 3], sensor) if reads_intensity else None)


def _intensity_fault(intensity: np.ndarray, sensor: Sensor) -> str | None:
    middle, top = np.percentile(intensity, [50, 99])
    advice = f"state the value of the strongest returns as intensity_max, {_WHERE}"
    if top > MAX_INTENSITY:
        return _too_bright(intensity.max())
    if sensor.intensity_max and middle == MAX_INTENSITY:
        return f"most points' intensity is at or over intensity_max = {sensor.intensity_max:g}: {advice}"
    if top < 4 and np.ptp(intensity[intensity <= top]):
        return f"nearly all intensities are under {top + 0.01:.2f} on the model's scale of 0..255: {advice}"
    return None


def _too_bright(top: float) -> str:
    return (
        f"intensity reaches {top:g}, but the model reads 0..{MAX_INTENSITY}: state the sensor's full "
        f"scale as intensity_max, such as 65535, {_WHERE}"
    )


def _place_fault(xyz: np.ndarray, sensor: Sensor) -> str | None:
    low, centre, high = np.percentile(xyz, [25, 50, 75], axis=0)
    if (width := (high - low)[:2].min()) > 200:
        return f"half its points spread over {width:,.0f} m: they must be metres, not centi- or millimetres"
    if not sensor.check_mounting:
        return None
    ranges = np.hypot(xyz[:, 0], xyz[:, 1])
    if (distance := np.hypot(*centre[:2])) > 80 and np.mean(ranges < 40) < 0.02:
        if _find_ground(xyz[:_SAMPLE_POINTS] - centre) is None:
            return None
        return f"its points lie {distance:,.0f} m away: they must be in the sensor's frame, not the world's"
    if len(near := xyz[ranges < 60][:_SAMPLE_POINTS]) < _MIN_POINTS:
        return None
    # The usual case, and the quick one. On a bridge or an embankment, only the nearest points are the road.
    if _share_at_ground_level(near) > 0.15 or _share_at_ground_level(_nearest_tenth(near)) > 0.4:
        return None
    ground = _find_ground(near)
    return ground and _mounting_fault(ground, sensor)


def _share_at_ground_level(xyz: np.ndarray) -> float:
    return float(np.mean(abs(xyz[:, 2] + MODEL_HEIGHT_M) < _ON_PLANE_M))


def _nearest_tenth(xyz: np.ndarray) -> np.ndarray:
    return xyz[np.argsort(np.hypot(xyz[:, 0], xyz[:, 1]))[: len(xyz) // 10]]


class _Ground(NamedTuple):
    up: np.ndarray  # [3], of length 1
    level: float  # `up` times a point on it
    nearest_z: float  # of its points next to the sensor


def _mounting_fault(ground: _Ground, sensor: Sensor) -> str | None:
    lidar_from_sensor = sensor.lidar_from_sensor
    height = round(ground.up @ lidar_from_sensor[:3, 3] - ground.level, 1) + 0.0
    if (slope := np.degrees(np.arccos(ground.up[2].clip(-1, 1)))) > MAX_SLOPE_DEG:
        roll, pitch = map(round, lean_of(ground.up @ lidar_from_sensor[:3, :3]))
        roll *= abs(pitch) < 85  # beyond, a roll is only a change of heading
        return (
            f"the ground leans by {slope:.0f} degrees, but z must point up. If the sensor is mounted so, "
            f"state roll = {roll}, pitch = {pitch} and height = {height} {_WHERE}. {_OTHERWISE}"
        )
    # A slope may begin some way off, so the ground must be off both where it is seen and under the sensor.
    errors = np.array([ground.level / ground.up[2], ground.nearest_z]) + MODEL_HEIGHT_M
    if errors.min() > MAX_HEIGHT_ERROR_M or errors.max() < -MAX_HEIGHT_ERROR_M:
        return (
            f"the origin of the points is {height} m above the ground, not {sensor.height:.3g} m: "
            f"state height = {height} {_WHERE}. {_OTHERWISE}"
        )
    return None


def _find_ground(xyz: np.ndarray) -> _Ground | None:
    """By RANSAC, a wide, thin sheet with many of the points [N, 3] on it and few beneath it."""
    first, second, third = xyz[np.random.default_rng(0).integers(len(xyz), size=(3, _PLANES))]
    normals = np.cross(second - first, third - first)
    areas = np.linalg.norm(normals, axis=1)
    normals, first = normals[areas > 1] / areas[areas > 1, None], first[areas > 1]
    normals, first = np.vstack([normals, -normals]), np.vstack([first, first])
    levels = (normals * first).sum(axis=1)
    heights = normals @ xyz.T - levels[:, None]  # [planes, N]
    on_plane = abs(heights) < _ON_PLANE_M
    scores = on_plane.mean(axis=1) - 2 * (heights < -3 * _ON_PLANE_M).mean(axis=1)
    # A wall or a ceiling is such a plane too. So upright ones go first, and walls count only if z
    # runs over a range that heights do not.
    z_is_no_height = np.mean((xyz[:, 2] < -5) | (xyz[:, 2] > 8)) > 0.2
    for allowed in (normals[:, 2] > 0.5, (normals[:, 2] < -0.5) | z_is_no_height):
        if (allowed & (scores > 0.2)).any():
            best = np.where(allowed, scores, 0).argmax()
            members = xyz[on_plane[best]]
            just_above = np.count_nonzero(abs(heights[best] - 2 * _ON_PLANE_M) < _ON_PLANE_M)
            width = np.sqrt(np.linalg.eigvalsh(np.cov(members.T))[1])
            if just_above > len(members) / 2 or width < 1:  # the lowest parts of objects, or a car's bonnet
                return None
            return _Ground(normals[best], levels[best], np.median(_nearest_tenth(members)[:, 2]))
    return None
