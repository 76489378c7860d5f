"""The road layout: a main street and the streets that cross it. Places on the ground are complex, x + iy."""

import cmath
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

LANE_WIDTH = 3.3
CYCLE_LANE_WIDTH = 1.1


@dataclass(frozen=True)
class Street:
    """An arc. From its middle outwards lie median, lanes, cycle lane, parking, kerb and pavement."""

    origin: complex
    heading: float
    curvature: float  # 1/m, never 0
    lanes: int  # each way
    median: float  # widths in m, on each side
    parking: float
    pavement: float
    speed: float  # m/s, of free traffic

    @property
    def kerb(self) -> float:
        return self.median + self.lanes * LANE_WIDTH + CYCLE_LANE_WIDTH + self.parking

    @property
    def verge(self) -> float:
        return self.kerb + self.pavement

    def lane_offset(self, lane: int) -> float:
        """From the street's middle to a lane's. Lane `self.lanes` is the cycle lane."""
        width = LANE_WIDTH if lane < self.lanes else CYCLE_LANE_WIDTH
        return self.median + lane * LANE_WIDTH + width / 2

    def place(self, along: Any, left: Any) -> tuple[Any, Any]:
        """Street coordinates in m, as numbers or arrays -> the place, and the street's heading there."""
        yaw = self.heading + self.curvature * along
        return self._centre - 1j * np.exp(1j * yaw) * (1 / self.curvature - left), yaw

    def left_of(self, places: np.ndarray) -> np.ndarray:
        """How far to the left of the street's middle each place lies."""
        return 1 / self.curvature - np.sign(self.curvature) * np.abs(places - self._centre)

    @property
    def _centre(self) -> complex:
        return self.origin + 1j * cmath.exp(1j * self.heading) / self.curvature


@dataclass(frozen=True)
class Town:
    """Street 0 is the main one. Street j + 1 starts from junction j, and runs both ways."""

    streets: tuple[Street, ...]
    junctions: np.ndarray  # [J]: metres along the main street, ascending, with `junctions[1] == 0`
    keep: int  # the side that traffic keeps to: 1 for left, -1 for right

    def crossings(self, street: int) -> list[tuple[int, float, int]]:
        """The junctions on a street: (junction, metres along the street, the other street)."""
        if street == 0:
            return [(j, float(along), j + 1) for j, along in enumerate(self.junctions)]
        return [(street - 1, 0.0, 0)]


def make_town(rng: Generator, seconds: float) -> Town:
    """A town long enough to drive through for `seconds`."""
    origin = complex(*rng.uniform(300, 1800, 2))
    main = _street(rng, origin, rng.uniform(-np.pi, np.pi), tightest_radius=180 + 5 * seconds)
    junctions = np.cumsum(rng.uniform(90, 160, 3 + int(seconds / 12)))
    junctions -= junctions[1]
    crossing = [
        _street(rng, place, yaw + np.pi / 2 + rng.uniform(-0.3, 0.3), tightest_radius=500)
        for place, yaw in zip(*main.place(junctions, 0.0), strict=True)
    ]
    return Town((main, *crossing), junctions, keep=either_sign(rng))


def either_sign(rng: Generator) -> int:
    return 1 if rng.random() < 0.5 else -1


def _street(rng: Generator, origin: complex, heading: float, tightest_radius: float) -> Street:
    lanes = 1 if rng.random() < 0.55 else 2
    return Street(
        origin,
        heading,
        curvature=either_sign(rng) * max(1e-4, rng.uniform(-0.5, 1) / tightest_radius),
        lanes=lanes,
        median=rng.uniform(0.6, 1.5) if lanes == 2 and rng.random() < 0.4 else 0.0,
        parking=2.6 if rng.random() < 0.6 else 0.0,
        pavement=rng.uniform(3, 5),
        speed=rng.uniform(10, 16) if lanes == 1 else rng.uniform(13, 19),
    )
