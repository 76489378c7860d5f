"""The line that a vehicle follows: along a lane, and perhaps round one corner."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from scatr.sim.streets import Street, Town, either_sign

STOP_LINE = 4.5  # m before the kerb of the street ahead
CORNERING = 2.5  # m/s^2, sideways
BRAKING = 1.5  # m/s^2, before a corner


@dataclass(frozen=True)
class Start:
    street: int
    along: float
    direction: int  # 1 with the street's heading, -1 against it
    lane: int


@dataclass(frozen=True)
class Route:
    places: np.ndarray  # complex [P], 1 m apart
    stop_lines: np.ndarray  # [J]: metres along the route to each junction, inf for those not on it
    on_main_street: bool  # which of a junction's two lights it obeys

    @property
    def yaws(self) -> np.ndarray:
        """[P], unwrapped."""
        return np.unwrap(np.angle(np.gradient(self.places)))

    def safe_speeds(self) -> np.ndarray:
        """[P]: the most, in m/s, at which the corners ahead can still be taken gently."""
        metres = np.arange(len(self.places))
        squared = CORNERING / np.abs(np.gradient(self.yaws)).clip(1e-4) + 2 * BRAKING * metres
        return np.sqrt(np.minimum.accumulate(squared[::-1])[::-1] - 2 * BRAKING * metres)


def make_route(rng: Generator, town: Town, start: Start, length: int, turn_at: int | None) -> Route:
    """A route of `length` metres, which turns at junction `turn_at` if that lies ahead."""
    street = town.streets[start.street]
    steps = np.arange(length * 1.1)  # the inside of a bend is shorter than the street's middle
    places = _lane(town, street, start, steps, drift=rng.normal(0, 0.12))
    stop_lines = np.full(len(town.junctions), np.inf)
    entries = [
        (int((along - start.along) * start.direction - town.streets[other].kerb - STOP_LINE), junction, other)
        for junction, along, other in town.crossings(start.street)
    ]
    for entry, junction, other in sorted(entries):
        if not 1 < entry < length:
            continue
        stop_lines[junction] = np.abs(np.diff(places[:entry])).sum()
        if junction == turn_at:
            exit_ = _exit(rng, town, start, junction, other)
            places = _joined(places[:entry], _lane(town, town.streets[other], exit_, steps))
            break
    travelled = np.concatenate([[0], np.abs(np.diff(places)).cumsum()])
    return Route(np.interp(np.arange(length), travelled, places), stop_lines, start.street == 0)


def _lane(town: Town, street: Street, start: Start, steps: np.ndarray, drift: float = 0.0) -> np.ndarray:
    left = town.keep * start.direction * street.lane_offset(start.lane) + drift
    return street.place(start.along + start.direction * steps, left)[0]


def _exit(rng: Generator, town: Town, start: Start, junction: int, other: int) -> Start:
    """Where a turn ends. From an outer lane it is to the near side, and from an inner one to the far side."""
    street, onto = town.streets[start.street], town.streets[other]
    near_side = start.lane > 0 or (street.lanes == 1 and either_sign(rng) > 0)
    to_the_left = town.keep if near_side else -town.keep
    direction = start.direction * to_the_left * (1 if start.street == 0 else -1)
    along = town.junctions[junction] if other == 0 else 0.0
    lane = onto.lanes if start.lane == street.lanes else (onto.lanes - 1 if near_side else 0)
    return Start(other, along + direction * (street.kerb + STOP_LINE), direction, lane)


def _joined(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Two lines with a cubic Bezier curve between them, tangent to both."""
    first, last = before[-1], after[0]
    handle = 0.39 * abs(last - first)  # the closest to a quarter circle
    second, third = first + handle * (first - before[-2]), last - handle * (after[1] - last)
    t = np.linspace(0, 1, 40)[1:-1]
    curve = (1 - t) ** 3 * first + 3 * (1 - t) * t * ((1 - t) * second + t * third) + t**3 * last
    return np.concatenate([before, curve, after])
