"""How a scene looks to a camera: its light, and each primitive's colour and finish."""

import numpy as np
from numpy.random import Generator

from scatr.ops import _native
from scatr.sim.raycast import BOX, CYLINDER, Hits, Primitives
from scatr.sim.shapes import MATERIALS
from scatr.sim.streets import LANE_WIDTH, Town
from scatr.sim.world import World

MATT, GLOSS, MOTTLED, FACADE, GROUND = range(5)  # as in csrc/raycast/cpu_shade.cpp

_GREYS = "f0f0ee e4e4e0 b9bcc0 9a9da2 63666b 303236 1b1c20"
_HUES = "a82424 6e1c24 20407e 5a86b4 2c5a3c c9b993 d8b020 cc6a20"
_GREENS = "3d6b2c 4f7d33 33552b 66803a"
# A finish, and the colours from which each thing draws one. They go by material, never by class.
COATS = {
    "asphalt": (GROUND, "ffffff"),
    "masonry": (MATT, "c9c2b4 a8a49c 9c5f4a d9d2c0 7f8288 b8997a e2e0da"),
    "paint": (GLOSS, f"{_GREYS} {_HUES}"),
    "glass": (GLOSS, "18202a 222c34 141618"),
    "rubber": (MATT, "161616 202020"),
    "metal": (GLOSS, f"{_GREYS} {_GREYS} {_HUES}"),
    "tubes": (MATT, _GREYS),
    "reflector": (MATT, "f4f4f0 d42420 ecc428"),
    "plastic": (MATT, "e2661c d8b020 e4e4e0 b82c24 2c5a3c 20407e 63666b"),
    "cloth": (MATT, f"{_GREYS} {_HUES}"),
    "bark": (MOTTLED, "5a4634 6b5c4a 43362a"),
    "leaves": (MOTTLED, _GREENS),
    "canopy": (MOTTLED, _GREENS),
    "grass": (MOTTLED, _GREENS),
    "windscreen": (GLOSS, "18202a"),
}
SKINS = "f0c8a8 d8a880 a87850 6e4a32 2c221c"  # or hair
HEAD_FROM, LEGS_BELOW = 0.8, 0.3  # where a part of cloth starts, as a share of the height
SEE_THROUGH = ("tubes",)  # glass and leaves let a LiDAR's rays pass, but hardly show what is behind them
UNSHADOWED = ("ego", "ground", "kerb", "mound", "fence")
SHADOW_SHARE, SHADOW_HEIGHT = 0.95, 0.004  # of the footprint; m


class Appearance:
    """The world as P primitives to photograph: without the ego, and with a shadow under each thing."""

    def __init__(self, rng: Generator, world: World, town: Town) -> None:
        self._world, self._look, self._streets = world, _draw_look(rng), _street_rows(town)
        kinds = np.array([thing.kind for thing in world.things])
        self._parts = np.flatnonzero(kinds[world.owners] != "ego")
        self._shadowed = np.flatnonzero(~np.isin(kinds, UNSHADOWED))
        self._halves = np.array([thing.size[:2] for thing in world.things])[self._shadowed] * SHADOW_SHARE / 2

        shapes, _, opacities = world.primitives(0)
        see_through = np.isin(np.array(list(MATERIALS))[world.materials], SEE_THROUGH)
        shadow_shapes = np.where(self._halves.max(axis=1) > 1.2, BOX, CYLINDER)
        self._shapes = np.append(shapes[self._parts], shadow_shapes).astype(np.int32)
        self._opacities = np.ones(len(self._shapes), np.float32)
        self._opacities[: len(self._parts)] = np.where(see_through, opacities, 1)[self._parts]
        paints = np.zeros((1 + len(self._shapes), 4), np.uint8)  # the first is for a miss
        paints[1:, :3], paints[1:, 3] = int(255 * rng.uniform(0.35, 0.6)), GROUND  # a shadow is darker ground
        paints[1 : 1 + len(self._parts)] = _draw_paints(rng, world, kinds)[self._parts]
        self._paints = paints.view("<i4")[:, 0]

    def primitives(self, tick: int) -> Primitives:
        world, shadows = self._world, np.zeros((len(self._shadowed), 3, 4), np.float32)
        heading = np.exp(1j * world.yaws[tick, self._shadowed])
        columns = (
            heading * self._halves[:, 0],
            1j * heading * self._halves[:, 1],
            0 * heading,
            world.places[tick, self._shadowed],
        )
        planar = np.column_stack(columns)
        shadows[:, 0], shadows[:, 1], shadows[:, 2, 2] = planar.real, planar.imag, SHADOW_HEIGHT
        poses = np.concatenate([world.primitives(tick).world_from_unit[self._parts], shadows])
        return Primitives(self._shapes, poses, self._opacities)

    def shade(
        self,
        directions: np.ndarray,
        hits: Hits,
        max_range: float,
        world_from_sensor: np.ndarray,
        noise: np.ndarray,
    ) -> np.ndarray:
        """uint8 [H, W, 3], for a whole square of `cast_rays`' rays a pixel. `noise` is float32 [H, W, 3]."""
        image = np.empty(noise.shape, np.uint8)
        scene = (self._paints, self._streets, self._look, world_from_sensor)
        _native.call("shade_image", directions, *hits, max_range, *scene, noise, image)
        return image


def _colours(codes: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(codes), np.uint8).reshape(-1, 3).astype(float)


def _draw_paints(rng: Generator, world: World, kinds: np.ndarray) -> np.ndarray:
    """[P, 4]: red, green, blue and finish."""
    paints = np.zeros((len(world.owners), 4))

    def coat(parts: np.ndarray, codes: str) -> None:
        colours = rng.choice(_colours(codes), len(kinds)) * rng.normal(1, 0.04, (len(kinds), 3))
        paints[parts, :3] = (colours * rng.uniform(0.85, 1.1, (len(kinds), 1)))[world.owners[parts]]

    for number, name in enumerate(MATERIALS):
        parts = world.materials == number
        paints[parts, 3], codes = COATS[name]
        coat(parts, codes)
        if name == "cloth":
            coat(parts & (world.bottoms < LEGS_BELOW), codes)
            coat(parts & (world.bottoms > HEAD_FROM), SKINS)
        elif name == "masonry":
            paints[parts & (kinds[world.owners] == "building"), 3] = FACADE
    return paints.clip(0, 255)


def _draw_look(rng: Generator) -> np.ndarray:
    """float32 [9, 3], the shader's `Look`: from clear to overcast, with the sun on any side."""
    bearing, height, clear = rng.uniform([-np.pi, 0.35, 0], [np.pi, 1.2, 1])
    sun = np.array([np.cos(bearing) * np.cos(height), np.sin(bearing) * np.cos(height), np.sin(height)])
    overcast_sky = np.array([[0.15, 0.15, 0.15], [0.8, 0.81, 0.83], [0.68, 0.71, 0.76], [0.83, 0.84, 0.85]])
    clear_sky = np.array([[0.55, 0.51, 0.43], [0.58, 0.61, 0.68], [0.33, 0.53, 0.86], [0.76, 0.84, 0.92]])
    light = (overcast_sky + clear * (clear_sky - overcast_sky)) * rng.uniform(0.85, 1.1)
    ground = np.array([[0.36, 0.36, 0.37], [0.85, 0.85, 0.82], [0.58, 0.56, 0.53], [0.35, 0.44, 0.24]])
    ground *= rng.uniform(0.8, 1.15, (4, 1)) * rng.normal(1, 0.015, (4, 3))
    return np.vstack([sun, light, ground]).astype(np.float32)


def _street_rows(town: Town) -> np.ndarray:
    """float32 [S, 10], the shader's `Street`."""
    return np.array(
        [
            [
                *(street.origin.real, street.origin.imag, np.cos(street.heading), np.sin(street.heading)),
                *(street.curvature, LANE_WIDTH, street.median, street.median + street.lanes * LANE_WIDTH),
                *(street.kerb, street.verge),
            ]
            for street in town.streets
        ],
        np.float32,
    )
