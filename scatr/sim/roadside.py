"""Choosing spots beside the streets that the ego passes."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from scatr.geometry import footprints
from scatr.sim.streets import Street, Town, either_sign
from scatr.sim.things import Thing, boxes_at


@dataclass(frozen=True)
class Spot:
    """A frame at one side of a street: `ahead` runs along the street and `out` away from its middle."""

    street: Street
    along: float
    side: int  # 1 for left, -1 for right

    def put(
        self, kind: str, size: tuple[float, float, float], ahead: float, out: float, turn: float = 0.0
    ) -> Thing:
        """A thing that stands still, turned outwards from the street's heading by `turn`."""
        place, yaw = self.street.place(self.along + ahead, self.side * out)
        return Thing(kind, size, complex(place), yaw + self.side * turn)


class Roadside:
    """Every other metre of every street, with its least distance from the ego."""

    def __init__(self, rng: Generator, town: Town, ego: Thing) -> None:
        self.rng, self.town = rng, town
        driven, farthest = np.abs(np.diff(ego.place)).sum(), np.abs(ego.place - town.streets[0].origin).max()
        reach = max(driven + 130, farthest + 70)  # a red light may hold the ego far short of the origin
        self._along = np.arange(-reach, reach, 2.0)
        places = np.stack([street.place(self._along, 0.0)[0] for street in town.streets])
        self._distance = np.abs(places[..., None] - ego.place[::20]).min(axis=-1)  # [streets, along]

    def spots(self, per_100_m: float, within: float = 65, at_least: int = 0) -> list[Spot]:
        """Random spots, at the given mean density, on the streets that pass `within` metres of the ego."""
        street, step = np.nonzero(self._distance < within)
        count = max(at_least, int(per_100_m * len(step) / 50 + self.rng.random()))
        return [
            Spot(
                self.town.streets[street[n]], self._along[step[n]] + self.rng.random(), either_sign(self.rng)
            )
            for n in self.rng.integers(len(step), size=count)
        ]

    def stretches(self, within: float) -> list[tuple[Spot, float]]:
        """For each side of each street near the ego: where the near part starts, and its length."""
        near = [self._along[distance < within] for distance in self._distance]
        return [
            (Spot(street, along[0], side), along[-1] - along[0])
            for street, along in zip(self.town.streets, near, strict=True)
            if len(along)
            for side in (1, -1)
        ]

    def off_the_lanes(self, things: list[Thing]) -> list[Thing]:
        """Drop the standing things that would block a lane, mostly that of a crossing street."""
        corners = footprints(boxes_at(things, np.array([0]))[0]) @ np.array([1, 1j])
        clear = np.ones(len(things), bool)
        for street in self.town.streets:
            left = street.left_of(corners)
            edge = street.kerb - street.parking - 0.5
            clear &= (left.min(axis=1) > edge) | (left.max(axis=1) < -edge)
        return [thing for thing, keep in zip(things, clear, strict=True) if keep]
