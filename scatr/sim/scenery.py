"""What is never labelled: buildings, plants, kerbs, and street furniture that resembles people and cars."""

import numpy as np
from numpy.random import Generator

from scatr.sim.roadside import Roadside
from scatr.sim.things import Thing

# Per 100 m of street; metres beyond the kerb; whether it is parallel to the street; least and greatest size.
FURNITURE = {
    "lamp": (5.0, (0.3, 0.6), True, (0.2, 0.2, 5.0), (0.35, 0.35, 9.0)),
    "sign": (3.0, (0.3, 0.8), True, (0.15, 0.4, 1.7), (0.2, 0.8, 3.2)),
    "bollard": (4.0, (0.3, 0.6), False, (0.15, 0.15, 0.6), (0.35, 0.35, 1.2)),
    "bin": (2.0, (0.5, 6.0), False, (0.45, 0.45, 0.8), (0.8, 0.8, 1.3)),
    "cabinet": (1.5, (0.6, 7.0), True, (0.6, 0.4, 1.1), (1.8, 0.8, 1.9)),
    "bench": (1.0, (2.5, 7.0), True, (1.5, 0.5, 0.8), (2.2, 0.7, 1.0)),
    "sapling": (2.5, (0.6, 10.0), False, (0.5, 0.5, 1.4), (1.0, 1.0, 2.6)),
    "skip": (0.5, (4.0, 12.0), True, (3.0, 1.6, 1.1), (5.0, 2.1, 1.8)),
    "container": (0.3, (5.0, 18.0), True, (5.0, 2.3, 2.4), (12.0, 2.6, 3.0)),
    "shelter": (0.4, (3.5, 5.5), True, (3.5, 1.4, 2.3), (8.0, 2.0, 2.8)),
    "tree": (15.0, (0.5, 20.0), False, (0.35, 0.35, 6.0), (0.8, 0.8, 13.0)),
    "bush": (6.0, (3.5, 18.0), False, (0.8, 0.8, 0.6), (4.5, 2.2, 1.9)),
    "hedge": (1.0, (4.0, 9.0), True, (4.0, 0.7, 0.7), (16.0, 1.4, 1.6)),
    "fence": (1.2, (3.5, 9.0), True, (5.0, 0.08, 1.0), (20.0, 0.12, 2.2)),
    "wall": (0.6, (4.0, 12.0), True, (3.0, 0.2, 0.5), (15.0, 0.4, 2.4)),
    "mound": (2.0, (8.0, 25.0), True, (8.0, 5.0, 0.3), (22.0, 11.0, 1.3)),
}
KERB_STONE = (6.0, 0.3, 0.14)


def make_scenery(rng: Generator, roadside: Roadside) -> list[Thing]:
    """Furniture, then buildings, which so give way to all else. Each town has its own mix."""
    things = []
    for kind, (per_100_m, beyond_kerb, parallel, least, greatest) in FURNITURE.items():
        spots = roadside.spots(per_100_m * rng.uniform(0.3, 1.7))
        sizes = rng.uniform(least, greatest, (len(spots), 3)).tolist()
        for spot, size in zip(spots, sizes, strict=True):
            out = spot.street.kerb + rng.uniform(*beyond_kerb)
            things.append(spot.put(kind, tuple(size), 0.0, out, 0.0 if parallel else rng.uniform(-3, 3)))
    for spot, length in roadside.stretches(within=90):
        ahead, setback, built_up = 0.0, rng.uniform(1, 16), rng.uniform(0.55, 1)
        while ahead < length:
            front, depth, height = rng.uniform((10, 8, 4), (32, 20, 25)).tolist()
            out = spot.street.verge + setback + rng.uniform(0, 5) + depth / 2
            if rng.random() < built_up:  # the second stands in if the first is in something's way
                for further in (0.0, depth + rng.uniform(8, 20)):
                    things.append(spot.put("building", (front, depth, height), ahead, out + further))
            ahead += front + rng.uniform(2, 12)
    return things


def make_kerbs(roadside: Roadside) -> list[Thing]:
    """People step over these, so they take no part in collisions."""
    return [
        spot.put("kerb", KERB_STONE, ahead, spot.street.kerb + KERB_STONE[1] / 2)
        for spot, length in roadside.stretches(within=35)
        for ahead in np.arange(0, length, KERB_STONE[0])
    ]
