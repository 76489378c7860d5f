"""Vehicles on the move, the ego first: they follow their lanes and each other, and obey the lights."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from scatr.sim.routes import Route, Start, make_route
from scatr.sim.settings import SWEEP_SECONDS
from scatr.sim.streets import Town, either_sign
from scatr.sim.things import Thing, draw_size

EGO_SIZE = (4.1, 1.8, 1.5)

# How many set out in a ten-second scene, and their speed as a share of their street's.
TRAFFIC = {
    "bus": (1.4, 0.56),
    "truck": (1.3, 0.66),
    "motorcycle": (1.5, 0.52),
    "bicycle": (1.1, 0.32),
    "car": (18.0, 1.0),
}

TOP_SPEED = 24.0  # m/s, more than any driver wants
STEP_SECONDS = 0.25
WARM_UP_SECONDS = 6.0  # driven before the scene starts, so that gaps and queues have formed
LOOK_AHEAD = np.arange(2, 56, 2)  # m
LIGHT_CYCLE, MAIN_GREEN, CROSS_GREEN = 36.0, (0.0, 18.0), (22.0, 33.0)  # s

# Treiber's intelligent driver model.
ACCELERATION, COMFORTABLE_BRAKING, HARDEST_BRAKING = 1.6, 2.2, 5.0  # m/s^2
HEADWAY_SECONDS, STANDING_GAP = 1.1, 2.0


@dataclass(frozen=True)
class _Driver:
    kind: str
    size: tuple[float, float, float]
    speed: float  # m/s, on a free road
    route: Route


def make_traffic(rng: Generator, town: Town, tick_count: int) -> list[Thing]:
    """The ego and the other vehicles. Those that cross paths ignore each other, and may collide."""
    times = np.arange(tick_count) * SWEEP_SECONDS
    seconds = times[-1]
    length = int(TOP_SPEED * (seconds + WARM_UP_SECONDS)) + LOOK_AHEAD[-1] + 10

    ego_speed = rng.uniform(4, 12)
    arrival = rng.uniform(0.1, 0.9) * seconds  # at junction 1
    lane = int(rng.integers(town.streets[0].lanes))
    ego_start = Start(0, -12 - ego_speed * (WARM_UP_SECONDS + arrival), 1, lane)
    ego_route = make_route(rng, town, ego_start, length, turn_at=1 if rng.random() < 0.55 else None)
    drivers = [_Driver("ego", EGO_SIZE, ego_speed, ego_route)]

    busy = rng.uniform(0.7, 1.3) * (0.5 + seconds / 20)
    for kind, (count, pace) in TRAFFIC.items():
        for _ in range(int(count * busy + rng.random())):
            # Aim it to be near the ego at some moment of the scene.
            when = rng.uniform(0, seconds)
            street = 0 if rng.random() < 0.62 else 2
            near = ego_speed * (when - arrival) if street == 0 else 0.0
            speed = town.streets[street].speed * pace * rng.uniform(0.8, 1.2)
            direction, lanes = either_sign(rng), town.streets[street].lanes
            along = near + rng.uniform(-55, 55) - direction * speed * (WARM_UP_SECONDS + when)
            start = Start(street, along, direction, lanes if kind == "bicycle" else int(rng.integers(lanes)))
            route = make_route(rng, town, start, length, turn_at=1 if rng.random() < 0.2 else None)
            drivers.append(_Driver(kind, draw_size(rng, kind, ridden=True), speed, route))

    light_phases = rng.uniform(0, LIGHT_CYCLE, len(town.junctions))
    light_phases[1] = rng.uniform(-4, MAIN_GREEN[1] - 2) - arrival  # the ego seldom waits long
    step_times = np.arange(-WARM_UP_SECONDS, seconds + 2 * STEP_SECONDS, STEP_SECONDS)
    yaws = np.stack([driver.route.yaws for driver in drivers])
    travelled = _drive(drivers, yaws, light_phases, step_times)
    things = []
    for n, driver in enumerate(drivers):
        at, metres = np.interp(times, step_times, travelled[:, n]), np.arange(length)
        place, yaw = np.interp(at, metres, driver.route.places), np.interp(at, metres, yaws[n])
        things.append(Thing(driver.kind, driver.size, place, yaw))
    return things


def _drive(
    drivers: list[_Driver], yaws: np.ndarray, light_phases: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """[len(times), V]: the metres that each vehicle has gone along its route."""
    places = np.stack([driver.route.places for driver in drivers])
    places = (places - places[0, 0]).astype(np.complex64)
    headings = np.exp(1j * yaws)
    wanted = np.stack([np.minimum(driver.route.safe_speeds(), driver.speed) for driver in drivers])
    half_lengths = np.array([driver.size[0] / 2 for driver in drivers])
    stop_lines = np.stack([driver.route.stop_lines for driver in drivers]) - half_lengths[:, None]
    green = np.array([MAIN_GREEN if driver.route.on_main_street else CROSS_GREEN for driver in drivers])
    everyone = np.arange(len(drivers))

    travelled = np.zeros((len(times), len(drivers)))
    speed = wanted[:, 0]
    for step, time in enumerate(times[:-1]):
        at = travelled[step]
        gap, leader = _gaps(places, headings, half_lengths, at)
        phase = (light_phases + time) % LIGHT_CYCLE
        red = (phase < green[:, :1]) | (phase > green[:, 1:])
        to_line = stop_lines - at[:, None] + STANDING_GAP
        can_stop = to_line > (speed**2 / (2 * HARDEST_BRAKING * 0.8))[:, None]
        to_light = np.where(red & can_stop, to_line, np.inf).min(axis=1)
        crowding = np.maximum(_crowding(speed, speed - speed[leader], gap), _crowding(speed, speed, to_light))
        acceleration = ACCELERATION * (1 - (speed / wanted[everyone, at.astype(int)]) ** 4 - crowding)
        speed = np.maximum(speed + STEP_SECONDS * np.maximum(acceleration, -HARDEST_BRAKING), 0)
        travelled[step + 1] = at + STEP_SECONDS * speed
    return travelled


def _crowding(speed: np.ndarray, closing: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """The square of the gap that a driver wants over the gap there is."""
    spare = speed * (HEADWAY_SECONDS + closing / (2 * np.sqrt(ACCELERATION * COMFORTABLE_BRAKING)))
    return ((STANDING_GAP + np.maximum(spare, 0)) / np.maximum(gap, 0.1)) ** 2


def _gaps(
    places: np.ndarray, headings: np.ndarray, half_lengths: np.ndarray, at: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each vehicle's distance to the nearest one on its route that goes its way, or inf; and which it is."""
    everyone, metre = np.arange(len(at)), at.astype(int)
    heading = headings[everyone, metre]
    here = (places[everyone, metre] + (at - metre) * heading).astype(np.complex64)
    ahead = metre[:, None] + LOOK_AHEAD  # [V, K]
    offsets = here - places[everyone[:, None], ahead][:, :, None]  # [V, K, V]
    follower, k, leader = np.nonzero(offsets.real**2 + offsets.imag**2 < 1.7**2)
    backwards = headings[follower, ahead[follower, k]].conj()
    distance = ahead[follower, k] - at[follower] + (offsets[follower, k, leader] * backwards).real
    follows = (follower != leader) & ((heading[leader] * backwards).real > 0.5)
    gaps = np.full((len(at), len(at)), np.inf)
    gaps[follower, leader] = np.where(
        follows, distance - half_lengths[follower] - half_lengths[leader], np.inf
    )
    return gaps.min(axis=1), gaps.argmin(axis=1)
