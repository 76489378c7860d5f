"""People, alone and in groups: they stand, walk the pavements, stop, start, turn and cross the road."""

import numpy as np
from numpy.random import Generator

from scatr.sim.roadside import Roadside, Spot
from scatr.sim.settings import SWEEP_SECONDS
from scatr.sim.things import Thing, draw_size

GROUP_SIZES = (1, 1, 1, 1, 1, 2, 2, 2, 3, 4)


def make_walkers(rng: Generator, roadside: Roadside, tick_count: int) -> list[Thing]:
    times = np.arange(tick_count) * SWEEP_SECONDS
    spots = roadside.spots(5.3 * rng.uniform(0.65, 1.35), within=50, at_least=3)
    return [person for spot in spots for person in _walking_group(rng, spot, times)]


def make_bystanders(rng: Generator, roadside: Roadside) -> list[Thing]:
    """Groups that stand in a ring and face its middle."""
    people = []
    for spot in roadside.spots(1.4, within=50):
        count = rng.choice(GROUP_SIZES)
        out = spot.street.kerb + rng.uniform(1, spot.street.pavement + 3)
        for angle in rng.uniform(0, 2 * np.pi) + np.arange(count) * 2 * np.pi / count:
            ahead, aside = -0.8 * np.cos(angle), -0.8 * np.sin(angle)
            people.append(spot.put("pedestrian", draw_size(rng, "pedestrian"), ahead, out + aside, angle))
    return people


def _walking_group(rng: Generator, spot: Spot, times: np.ndarray) -> list[Thing]:
    """The walk is laid out in the spot's frame, as ahead + i out, so that it follows a curved pavement."""
    street = spot.street
    out = street.kerb + rng.uniform(1.2, street.pavement - 0.6)
    heading = np.pi * rng.integers(2) + np.zeros_like(times)
    plan = rng.random()
    if plan < 0.14:  # crosses the road
        out, heading = street.kerb * rng.uniform(0, 1.3), np.full_like(times, rng.normal(-np.pi / 2, 0.15))
    elif plan < 0.26:  # turns off the pavement, across the road or away from it
        heading += rng.choice([-np.pi / 2, np.pi / 2]) * _ramp(rng, times, seconds=2.5)
    elif plan < 0.38:  # roams the open ground
        out, heading = (
            street.verge + rng.uniform(1, 12),
            rng.uniform(-np.pi, np.pi) + rng.normal(0, 0.06) * times,
        )
    heading += rng.uniform(0, 0.1) * np.sin(rng.uniform(0.5, 1.2) * times + rng.uniform(0, 2 * np.pi))

    speed = np.full_like(times, np.clip(rng.normal(1.3, 0.22), 0.7, 2.0))
    if rng.random() < 0.2:
        setting_off = _ramp(rng, times, seconds=1.5)
        speed *= setting_off if rng.random() < 0.5 else 1 - setting_off
    forwards = np.exp(1j * heading)
    walk = 1j * out + np.cumsum(speed * forwards) * SWEEP_SECONDS
    walk -= walk.real.mean()

    people = []
    count, spacing = rng.choice(GROUP_SIZES), rng.uniform(0.85, 1.1)
    for n in range(count):  # two abreast
        own = walk + forwards[0] * (rng.normal(0, 0.12) - 1.3 * (n // 2) + 1j * spacing * (n % 2 - 0.5))
        place, yaw = street.place(spot.along + own.real, spot.side * own.imag)
        people.append(Thing("pedestrian", draw_size(rng, "pedestrian"), place, yaw + spot.side * heading))
    return people


def _ramp(rng: Generator, times: np.ndarray, seconds: float) -> np.ndarray:
    """A smooth rise from 0 to 1 that takes `seconds`, at a random moment."""
    progress = np.clip((times - rng.uniform(0, times[-1])) / seconds + 0.5, 0, 1)
    return progress * progress * (3 - 2 * progress)
