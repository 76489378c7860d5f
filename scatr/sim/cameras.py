"""Six pinhole cameras, mounted and triggered as those in nuScenes."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from scatr.geometry import make_pose, quaternion_from_yaw
from scatr.sim.appearance import Appearance
from scatr.sim.raycast import cast_rays
from scatr.sim.settings import SWEEP_SECONDS

MAX_RANGE = 300.0  # m, at which the haze hides everything
PIXEL_NOISE = 2.0  # of 255
SMOOTHED_UP_TO = 800  # images no wider than this take four rays a pixel
PRINCIPAL_POINT = (0.51, 0.545)  # as shares of the width and height


class Mount(NamedTuple):
    channel: str
    translation: tuple[float, float, float]  # in the ego frame
    bearing: float  # degrees to the left of straight ahead
    focal_length: float  # in image widths
    lead_us: int  # how long before the sweep's timestamp it fires: when the LiDAR's beam passes it

    @property
    def rotation(self) -> np.ndarray:
        """Of `ego_from_camera`, whose x is to the right, y down and z ahead."""
        w, _, _, z = quaternion_from_yaw(np.radians(self.bearing))
        return np.array([w + z, -w - z, w - z, z - w]) / 2

    def intrinsics(self, width: int) -> np.ndarray:
        x, y = np.multiply(PRINCIPAL_POINT, (width, image_height(width))) - 0.5
        return np.array([[self.focal_length * width, 0, x], [0, self.focal_length * width, y], [0, 0, 1]])


MOUNTS = (
    Mount("CAM_FRONT", (1.70, 0.0, 1.51), 0, 0.79, 35_500),
    Mount("CAM_FRONT_RIGHT", (1.55, -0.49, 1.50), -56, 0.79, 27_600),
    Mount("CAM_FRONT_LEFT", (1.52, 0.49, 1.51), 55, 0.79, 43_100),
    Mount("CAM_BACK", (0.03, 0.0, 1.58), 180, 0.506, 10_400),
    Mount("CAM_BACK_LEFT", (1.04, 0.48, 1.59), 109, 0.79, 500),
    Mount("CAM_BACK_RIGHT", (1.01, -0.48, 1.56), -111, 0.79, 20_100),
)
_LEADS = np.array([mount.lead_us for mount in MOUNTS]) / 1e6 / SWEEP_SECONDS  # in ticks


def image_height(width: int) -> int:
    return round(width * 9 / 16)


class Rig:
    """The cameras on one drive, given the ego's translations [T, 3] and quaternions [T, 4] at every tick."""

    def __init__(
        self,
        rng: Generator,
        appearance: Appearance,
        translations: np.ndarray,
        rotations: np.ndarray,
        width: int,
    ) -> None:
        self._rng, self._appearance, self._width = rng, appearance, width
        self._translations, self._rotations = translations, rotations
        self._shape = (image_height(width), width, 3)
        # As in the LiDAR, an image reads its noise from a pool at a random offset.
        self._noise = PIXEL_NOISE * rng.standard_normal(2 * int(np.prod(self._shape)), np.float32)

    def ego_placements(self, tick: int) -> np.ndarray:
        """[C, 7]: the ego's translation and quaternion at each exposure that belongs to a sweep."""
        pair, shares = self._between(tick)
        first, second = self._rotations[pair]
        placements = np.hstack([self._translations[pair], [first, second * np.sign(first @ second)]])
        placements = placements[0] + shares[:, None] * (placements[1] - placements[0])
        placements[:, 3:] /= np.linalg.norm(placements[:, 3:], axis=1, keepdims=True)
        return placements

    def photograph(self, tick: int) -> Iterator[np.ndarray]:
        """Each camera's image, uint8 [H, W, 3], with everything where it is at that camera's exposure."""
        pair, shares = self._between(tick)
        before, after = map(self._appearance.primitives, pair)
        change, size = after.world_from_unit - before.world_from_unit, len(self._noise) // 2
        for mount, share, ego in zip(MOUNTS, shares.tolist(), self.ego_placements(tick), strict=True):
            primitives = before._replace(world_from_unit=before.world_from_unit + share * change)
            looking_ahead = make_pose(
                np.array(mount.translation), quaternion_from_yaw(np.radians(mount.bearing))
            )
            pose = make_pose(ego[:3], ego[3:]) @ looking_ahead
            directions, dither = _rays(self._width, mount.focal_length)
            hits = cast_rays(primitives, pose, directions, dither, MAX_RANGE)
            noise = self._noise[self._rng.integers(size) :][:size].reshape(self._shape)
            yield self._appearance.shade(directions, hits, MAX_RANGE, pose, noise)

    def _between(self, tick: int) -> tuple[list[int], np.ndarray]:
        """Two ticks, and how far from one to the other each exposure is. Tick 0's lie before both."""
        first = max(tick - 1, 0)
        return [first, min(first + 1, len(self._translations) - 1)], tick - first - _LEADS


@lru_cache(maxsize=2)
def _rays(width: int, focal_length: float) -> tuple[np.ndarray, np.ndarray]:
    """`cast_rays`' directions, and a dither that lets a share of each pixel's rays through a fence."""
    side, height = 2 if width <= SMOOTHED_UP_TO else 1, image_height(width)
    left, up = (
        (centre * pixels - (np.arange(pixels * side) + 0.5) / side) / (focal_length * width)
        for centre, pixels in zip(PRINCIPAL_POINT, (width, height), strict=True)
    )
    rays = np.array(np.broadcast_arrays(1.0, left, up[:, None]))
    rows, columns = np.indices(rays.shape[1:]) % 2
    dither = np.array([[0.125, 0.625], [0.875, 0.375]], np.float32)[rows, columns]
    return np.ascontiguousarray(rays / np.linalg.norm(rays, axis=0), np.float32), dither
