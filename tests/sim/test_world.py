import numpy as np
import pytest
from shapely import STRtree, polygons

from scatr.geometry import footprints, make_pose
from scatr.sim.labels import Labeller
from scatr.sim.lidar import MOUNT_ROTATION, MOUNT_TRANSLATION, Lidar
from scatr.sim.roadside import Roadside
from scatr.sim.settings import SWEEP_SECONDS
from scatr.sim.streets import make_town
from scatr.sim.things import Thing, boxes_at
from scatr.sim.world import GROUND_SIZE, World, make_things

TICKS = 191


@pytest.fixture(scope="module")
def towns():
    streams = map(np.random.default_rng, range(8))
    return [make_things(rng, make_town(rng, TICKS * SWEEP_SECONDS), TICKS) for rng in streams]


def test_nothing_collides(towns):
    for things in towns[:4]:
        solid = [thing for thing in things if thing.kind not in ("ground", "kerb")]
        for boxes in boxes_at(
            solid, np.arange(0, TICKS, 7)
        ):  # mostly ticks that the simulator does not check
            outlines = polygons(footprints(boxes))
            a, b = STRtree(outlines).query(outlines, predicate="intersects")
            assert (a == b).all()


def test_motion_is_smooth_and_head_first(towns):
    for thing in (thing for things in towns for thing in things if thing.moves):
        velocity = np.diff(thing.place[::5]) / (5 * SWEEP_SECONDS)
        assert np.abs(velocity).max() < 24
        assert np.abs(np.diff(velocity)).max() / (5 * SWEEP_SECONDS) < 7
        assert np.abs(np.diff(thing.yaw)).max() / SWEEP_SECONDS < 1.5
        slip = np.angle(velocity * np.exp(-1j * thing.yaw[2::5][: len(velocity)]))
        assert np.abs(slip[np.abs(velocity) > 0.5]).max(initial=0) < 0.2


def test_traffic_turns_stops_and_walks_in_groups(towns):
    assert any(np.ptp(things[0].yaw) > 1 for things in towns)
    cars = [thing for things in towns for thing in things if thing.kind == "car" and thing.moves]
    speeds = [np.abs(np.diff(car.place)) / SWEEP_SECONDS for car in cars]
    assert any(np.ptp(car.yaw) > 1 for car in cars)
    assert any(speed[0] > 3 and speed[-1] < 0.3 for speed in speeds)
    assert any(speed[0] < 0.3 and speed[-1] > 3 for speed in speeds)
    walks = np.array([thing.place for thing in towns[0] if thing.kind == "pedestrian" and thing.moves])
    assert (np.abs(walks[:, None] - walks).max(axis=2) < 1.5).sum() > len(walks)


def test_an_ego_held_far_from_the_junction_has_a_roadside():
    rng = np.random.default_rng(0)
    town = make_town(rng, 10)
    place, yaw = town.streets[0].place(np.full(TICKS, -180.0), 0.0)
    spots = Roadside(rng, town, Thing("ego", (4.1, 1.8, 1.5), place, yaw)).spots(100, within=15)
    assert np.ptp([spot.along for spot in spots if spot.street is town.streets[0]]) > 20


def test_a_passing_load_hides_a_pedestrian_who_keeps_the_label():
    rng, ticks = np.random.default_rng(0), np.arange(3)
    things = [
        Thing("ego", (4.1, 1.8, 1.5), np.full(3, 1.3 + 0j), np.zeros(3)),
        Thing("pedestrian", (0.7, 0.7, 1.8), 14j, 0.0),
        Thing("container", (11, 2.9, 3.4), np.array([-20, 0, 20]) + 6j, np.zeros(3)),
        Thing("ground", GROUND_SIZE, 0j, 0.0),
    ]
    world, lidar, pose = World(rng, things, 3), Lidar(rng), make_pose(MOUNT_TRANSLATION, MOUNT_ROTATION)
    labeller = Labeller(world, ticks)
    for tick in ticks:
        labeller.observe(tick, lidar.sweep(rng, world, tick, pose), pose)
    (track,) = labeller.tracks()
    before, behind, after = track.points
    assert behind == 0
    assert min(before, after) > 10
