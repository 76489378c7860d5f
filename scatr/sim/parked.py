"""Labelled things that stand still: parked vehicles, cycles and roadworks."""

import numpy as np
from numpy.random import Generator

from scatr.sim.roadside import Roadside, Spot
from scatr.sim.streets import either_sign
from scatr.sim.things import Thing, draw_size


def make_parked(rng: Generator, roadside: Roadside) -> list[Thing]:
    """Rare classes come first, to win their ground, and once near the ego, to be in most scenes' scores."""
    things = []
    for kind in ("trailer", "truck", "bus") if rng.random() < 0.5 else ("trailer", "truck"):
        choices = [_at_kerb(rng, roadside, spot, kind) for spot in roadside.spots(0, within=25, at_least=4)]
        things += roadside.off_the_lanes(choices)[:1]
    things += [_at_kerb(rng, roadside, spot, "truck") for spot in roadside.spots(0.15)]
    for kind in ("bicycle", "motorcycle"):
        for spot in roadside.spots(0, within=15, at_least=1) + roadside.spots(0.12):
            things += _cycles(rng, spot, kind)
    for spot in roadside.spots(0.5, within=35):
        things += _roadworks(rng, spot)
    busy = rng.uniform(0.75, 1.25)
    for spot in roadside.spots(0.75 * busy, at_least=1):
        things += _car_park(rng, spot)
    for spot in roadside.spots(2.2 * busy):
        ahead = 0.0
        for _ in range(rng.integers(1, 6) if spot.street.parking else 1):
            things.append(_at_kerb(rng, roadside, spot, "car", ahead))
            ahead += rng.uniform(5.5, 7.5)
    return things


def _at_kerb(rng: Generator, roadside: Roadside, spot: Spot, kind: str, ahead: float = 0.0) -> Thing:
    """In the parking lane and facing with the traffic, or else at any angle beyond the pavement."""
    size = draw_size(rng, kind)
    if spot.street.parking and rng.random() < 0.85:
        out = spot.street.kerb - spot.street.parking + size[1] / 2 + rng.uniform(0.1, 0.5)
        turn = 0.0 if spot.side == roadside.town.keep else np.pi
        return spot.put(kind, size, ahead, out, turn + rng.normal(0, 0.02))
    turn = rng.integers(4) * np.pi / 2 + rng.normal(0, 0.25)
    depth = abs(np.sin(turn)) * size[0] + abs(np.cos(turn)) * size[1]
    return spot.put(kind, size, ahead, spot.street.verge + depth / 2 + rng.uniform(0, 3), turn)


def _car_park(rng: Generator, spot: Spot) -> list[Thing]:
    """Rows of bays beyond the pavement, some of them empty."""
    things = []
    slant = np.pi / 2 + (0.0 if rng.random() < 0.7 else rng.uniform(-0.6, 0.6))
    pitch = rng.uniform(2.6, 3.0) / np.sin(slant)
    bays, full, front = rng.integers(3, 9), rng.uniform(0.45, 0.9), spot.street.verge + rng.uniform(3, 7)
    for row in range(rng.integers(1, 4)):
        for bay in np.flatnonzero(rng.random(bays) < full):
            kind = "car" if rng.random() < 0.96 else "truck"
            out = front + (0, 11.5, 17.3)[row] + rng.normal(0, 0.2)
            turn = slant + np.pi * rng.integers(2) + rng.normal(0, 0.03)
            things.append(spot.put(kind, draw_size(rng, kind), bay * pitch, out, turn))
    return things


def _cycles(rng: Generator, spot: Spot, kind: str) -> list[Thing]:
    """One to three side by side, at one edge of the pavement."""
    out = spot.street.kerb + 0.6 if rng.random() < 0.5 else spot.street.verge + 0.8
    turn = either_sign(rng) * rng.uniform(0.9, 2.2)
    count = rng.choice([1, 1, 1, 2, 3])
    return [
        spot.put(kind, draw_size(rng, kind), 1.4 * n, out, turn + rng.normal(0, 0.1 if count > 1 else 1.0))
        for n in range(count)
    ]


def _roadworks(rng: Generator, spot: Spot) -> list[Thing]:
    """A line of barriers that cones lead up to, and often a machine behind it."""
    out = spot.street.kerb - spot.street.parking + 0.3
    barrier, cone = draw_size(rng, "barrier"), draw_size(rng, "traffic_cone")
    barriers, pitch = rng.integers(4, 22), barrier[1] * 1.06 + 0.15
    things = []
    if rng.random() < 0.8:
        size = draw_size(rng, "construction_vehicle")
        ahead, turn = rng.uniform(0, barriers * pitch), rng.uniform(-np.pi, np.pi)
        things.append(spot.put("construction_vehicle", size, ahead, out + 1 + size[0] * 0.6, turn))
    for n in range(barriers):
        things.append(spot.put("barrier", barrier, n * pitch, out, np.pi / 2 + rng.normal(0, 0.04)))
    spacing = rng.uniform(1.2, 3.5)
    for n in range(rng.integers(3, 13)):
        ahead = -spacing * (n // 2 + 1.5) if n % 2 else barriers * pitch + spacing * (n // 2)
        things.append(spot.put("traffic_cone", cone, ahead, out + rng.uniform(-0.2, 0.8), rng.uniform(-3, 3)))
    return things
