"""The styles that a kind of thing comes in: the sizes of each, and its procedural shapes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.random import Generator

from scatr.sim.shapes import Part
from scatr.sim.things import Thing
from scatr.sim.varied import clutter, figures, vehicles
from scatr.sim.world import as_rows, plain_shape

VARIANTS = 48  # of each style; every thing then stretches and jitters its own
PLAIN_SHARE = 0.1  # of things, which keep a shape of the plain simulator


class Style(NamedTuple):
    share: float  # of its kind
    least: tuple[float, float, float]  # length, width, height
    greatest: tuple[float, float, float]


STYLES = {
    "car": {
        "saloon": Style(0.22, (4.1, 1.68, 1.35), (5.2, 2.08, 1.68)),
        "hatchback": Style(0.26, (3.2, 1.5, 1.38), (4.6, 1.98, 1.7)),
        "estate": Style(0.22, (4.0, 1.66, 1.42), (5.2, 2.15, 2.0)),
        "van": Style(0.3, (4.0, 1.68, 1.72), (5.7, 2.1, 2.35)),
    },
    "truck": {
        "truck": Style(0.6, (5.0, 2.0, 2.3), (10.5, 2.95, 3.9)),
        "light truck": Style(0.26, (4.2, 1.68, 1.9), (6.2, 2.3, 2.7)),
        "van": Style(0.06, (6.0, 2.1, 2.5), (7.2, 2.4, 2.9)),
        "pickup": Style(0.08, (5.0, 1.85, 1.8), (6.6, 2.4, 2.3)),
    },
    "pedestrian": {
        "person": Style(0.95, (0.55, 0.55, 1.52), (1.0, 0.85, 1.95)),
        "child": Style(0.05, (0.4, 0.4, 1.05), (0.65, 0.6, 1.5)),
    },
}

MAKERS: dict[str, Callable[[Generator], list[Part]]] = {
    **{style: partial(vehicles.car, style=style) for style in vehicles.PROFILES},
    **{
        f"moving {kind}" if ridden else kind: partial(figures.cycle, kind=kind, ridden=ridden)
        for kind in ("bicycle", "motorcycle")
        for ridden in (False, True)
    },
    "truck": vehicles.truck,
    "light truck": partial(vehicles.truck, lowest_cab=0.85),
    "bus": vehicles.bus,
    "trailer": vehicles.trailer,
    "construction_vehicle": vehicles.machine,
    "person": figures.person,
    "child": figures.person,
    "barrier": figures.barrier,
    "junk": clutter.junk,
    "bush": clutter.shrub,
    "tree": clutter.tree,
    "sign": clutter.post,
    "fence": clutter.railing,
    "shelter": clutter.shelter,
    "building": clutter.building,
    "mound": clutter.bank,
}


def restyled(rng: Generator, thing: Thing) -> Thing:
    """The thing in a style of its kind, and at a size of that style."""
    styles = STYLES.get(thing.kind)
    if styles is None or thing.style:
        return thing
    luck, shared, *own = rng.random(5).tolist()
    for name, style in styles.items():  # noqa: B007
        if (luck := luck - style.share) < 0:
            break
    length, width, height = (
        round(least + (greatest - least) * (shared + share) / 2, 3)
        for least, greatest, share in zip(style.least, style.greatest, own, strict=True)
    )
    return replace(thing, size=(length, width, height), style=name)


def varied_shape(rng: Generator, thing: Thing) -> np.ndarray:
    """A thing's parts, as `World` takes them."""
    moving = f"moving {thing.kind}"
    name = thing.style or (moving if thing.moves and moving in MAKERS else thing.kind)
    if name not in MAKERS or (thing.kind not in ("junk", "ego") and rng.random() < PLAIN_SHARE):
        return plain_shape(rng, thing)
    return _variant(name, int(rng.random() * VARIANTS * (8 if name == "junk" else 1)))


@cache
def _variant(name: str, number: int) -> np.ndarray:
    return as_rows(MAKERS[name](np.random.default_rng([crc32(name.encode()), number])))
