"""Procedural vehicles. Parts are placed in fractions of the box, as in `scatr.sim.shapes`."""

from typing import NamedTuple

from numpy.random import Generator

from scatr.sim.raycast import BOX, CYLINDER, ELLIPSOID
from scatr.sim.shapes import WHEEL, Part, axles, centred, slab

Range = tuple[float, float]


class Profile(NamedTuple):
    """The side view of a kind of car: the range that each of its measures is drawn from."""

    belt: Range  # z of the windows' lower edge
    cowl: Range  # x of the windscreen's foot
    rake: Range  # how far behind that the roof starts
    roof_end: Range  # x
    rear_rake: Range  # how far behind that the rear window ends
    roof_width: Range
    panelled: float = 0.0  # the chance that it has no windows behind the driver
    square: float = 0.15  # the chance of a flat tail with sharp corners


PROFILES = {
    "saloon": Profile((0.6, 0.68), (0.36, 0.52), (0.3, 0.42), (-0.5, -0.35), (0.24, 0.36), (0.6, 0.72)),
    "hatchback": Profile((0.57, 0.66), (0.45, 0.65), (0.34, 0.48), (-0.76, -0.55), (0.18, 0.3), (0.62, 0.76)),
    "estate": Profile((0.58, 0.68), (0.36, 0.54), (0.24, 0.38), (-0.86, -0.72), (0.08, 0.2), (0.66, 0.8)),
    "van": Profile(
        (0.48, 0.6), (0.58, 0.82), (0.18, 0.36), (-0.94, -0.88), (0.02, 0.07), (0.78, 0.96), 0.4, 0.7
    ),
    "pickup": Profile((0.58, 0.68), (0.42, 0.85), (0.12, 0.28), (-0.35, 0.1), (0.02, 0.06), (0.68, 0.82)),
}


def car(rng: Generator, style: str) -> list[Part]:
    """A body with rounded ends, a sloping bonnet, and a cabin of pillars and glass with seats inside."""
    profile = PROFILES[style]
    belt, cowl, rake, roof_end, rear_rake, roof_width = (rng.uniform(*limits) for limits in profile[:6])
    end, width, top = rng.uniform((0.94, 0.88, 0.94), (1.0, 0.99, 1.0))  # labels are tight or loose
    floor, droop, nose, tail = rng.uniform((0.1, 0.06, 0.1, 0.06), (0.19, 0.2, 0.28, 0.2))
    if rng.random() < profile.square:
        tail /= 6
    roof_start, eaves, bonnet = cowl - rake, top - 0.06, belt - droop
    boot = max(roof_end - rear_rake, 0.02 - end)
    roof_width *= width
    side = (width + roof_width) / 2
    panelled = rng.random() < profile.panelled
    parts = [
        centred(BOX, "paint", (tail - end, end - nose), width, (floor, bonnet)),
        centred(BOX, "paint", (tail - end, cowl), width * 0.98, (bonnet, belt)),
        centred(CYLINDER, "paint", (end - 2 * nose, end), width, (floor, bonnet)),
        centred(CYLINDER, "paint", (-end, 2 * tail - end), width, (floor + 0.04, belt - rng.uniform(0, 0.1))),
        slab("paint", (end - nose / 2, bonnet - 0.04), (cowl - 0.05, belt - 0.02), (-side, side), 0.03),
        slab("glass", (cowl, belt), (roof_start, eaves), (-roof_width, roof_width), 0.01),
        slab("glass", (boot, belt), (roof_end, eaves), (-roof_width, roof_width), 0.01),
        centred(BOX, "glass", (roof_end, roof_start), side, (belt, eaves)),
        centred(BOX, "paint", (roof_end, roof_start), roof_width, (eaves - 0.02, top - 0.02)),
        centred(ELLIPSOID, "paint", (roof_end - 0.08, roof_start + 0.12), roof_width, (eaves - 0.05, top)),
        centred(BOX, "reflector", (-end, 0.03 - end), 0.25, (bonnet - 0.12, bonnet - 0.05)),
        centred(BOX, "plastic", (cowl - 0.17, cowl - 0.13), width + 0.14, (belt, belt + 0.06)),  # mirrors
        *axles((-rng.uniform(0.54, 0.66), rng.uniform(0.58, 0.68)), 0.145, 0.64 * belt, width),
    ]
    for edge in ((side - 0.14, side - 0.03), (0.03 - side, 0.14 - side)):
        parts.append(slab("paint", (cowl - 0.02, belt), (roof_start, eaves), edge, 0.02))
        parts.append(slab("paint", (boot + 0.05, belt), (roof_end + 0.05, eaves), edge, 0.05))
    headrest = rng.uniform(0.75, 0.9)
    for x in (x for x in (roof_start - 0.2, roof_start - 0.6) if x > roof_end):
        parts += [
            Part(BOX, "cloth", (x - 0.03, x + 0.03), y, (belt, headrest))
            for y in ((-0.6, -0.25), (0.25, 0.6))
        ]
    if panelled:
        parts.append(centred(BOX, "paint", (boot, roof_start - rng.uniform(0.2, 0.6)), side, (belt, eaves)))
    return parts


def truck(rng: Generator, lowest_cab: float = 0.62) -> list[Part]:
    """A cab, with or without a bonnet, and a box, a flat bed or a tank behind it."""
    back, cab_top, deck, width = rng.uniform((0.3, lowest_cab, 0.26, 0.8), (0.62, 0.98, 0.38, 0.95))
    front = 0.97 if rng.random() < 0.7 else 0.78
    sill, load = 0.56 * cab_top, (-0.97, back - rng.uniform(0.02, 0.1))
    load_top = rng.uniform(0.9, 0.99) if cab_top < 0.88 else rng.uniform(0.42, 0.99)
    body = centred(BOX, rng.choice(["metal", "metal", "paint", "tubes"]), load, 0.93, (deck, load_top))
    return [
        centred(BOX, "paint", (back, 0.97), width, (0.12, sill)),
        centred(BOX, "glass", (back, front - 0.04), width * 0.94, (sill, cab_top - 0.06)),
        centred(BOX, "paint", (back, front - 0.08), width * 0.92, (cab_top - 0.1, cab_top)),
        centred(BOX, "paint", (back, back + 0.08), width * 0.96, (sill, cab_top)),
        centred(BOX, "metal", load, 0.95, (deck - 0.04, deck + rng.uniform(0.02, 0.2))),
        body if rng.random() < 0.9 else _tank(load, 0.22),
        centred(BOX, "rubber", (-0.92, back), rng.uniform(0.4, 0.9), (0.14, deck)),
        centred(BOX, "reflector", (-0.98, -0.94), 0.8, (0.17, 0.21)),
        *axles((-rng.uniform(0.4, 0.62), rng.uniform(0.6, 0.72)), 0.12, deck * 0.9),
    ]


def bus(rng: Generator) -> list[Part]:
    sill, eaves, top, width = rng.uniform((0.32, 0.7, 0.88, 0.86), (0.52, 0.82, 0.99, 0.98))
    pillars = [centred(BOX, "paint", (x, x + 0.025), width, (sill, eaves)) for x in (-0.55, -0.2, 0.15, 0.5)]
    return [
        centred(BOX, "paint", (-0.99, 0.95), width, (0.09, sill)),
        centred(CYLINDER, "paint", (0.9, 0.99), width, (0.09, sill * 0.85)),
        centred(BOX, "glass", (-0.9, 0.97), width * 0.98, (sill, eaves)),
        centred(BOX, "paint", (-0.99, -rng.uniform(0.8, 0.95)), width, (sill, eaves)),
        centred(BOX, "paint", (-0.99, 0.95), width * 0.97, (eaves, top)),
        centred(BOX, "metal", (-0.7, rng.uniform(-0.3, 0.5)), 0.65, (top, 1)),
        *pillars,
        *axles((-rng.uniform(0.4, 0.55), rng.uniform(0.52, 0.66)), 0.09, 0.29),
    ]


def trailer(rng: Generator) -> list[Part]:
    deck, start = rng.uniform((0.25, -0.98), (0.36, -0.85))
    body = centred(BOX, "metal", (start, 0.98), 0.95, (deck, 0.98))
    return [
        centred(BOX, "metal", (-0.98, 0.98), 0.95, (deck - 0.06, deck)),
        body if rng.random() < 0.85 else _tank((start, 0.98), 0.17),
        centred(BOX, "tubes", (rng.uniform(-0.3, 0.5), 0.54), 0.85, (0.1, deck)),
        *axles((-0.75, -0.56), 0.075, deck - 0.05),
    ]


def _tank(x: Range, radius_x: float) -> Part:
    """A cylinder that leans until it lies along the vehicle."""
    return slab("metal", (x[0], 0.63), (x[1], 0.64), (-0.93, 0.93), radius_x)._replace(shape=CYLINDER)


def machine(rng: Generator) -> list[Part]:
    """A digger or a crane: tracks, a cab, and an arm at any angle."""
    body, elbow, height = rng.uniform((0.0, 0.4, 0.6), (0.6, 0.75, 1.0))
    return [
        centred(BOX, "rubber", (-0.9, body + 0.2), 0.92, (0, 0.25)),
        centred(BOX, "plastic", (-0.95, body), rng.uniform(0.7, 0.95), (0.27, rng.uniform(0.5, 0.7))),
        Part(BOX, "glass", (body - 0.55, body), (rng.uniform(-0.8, 0), 0.8), (0.5, 0.92)),
        Part(BOX, "plastic", (body - 0.55, body), (-0.1, 0.8), (0.92, 0.97)),
        slab("plastic", (body - 0.1, 0.4), (elbow, height), (-0.14, 0.14), 0.08),
        slab("plastic", (0.88, 0.15), (elbow, height), (-0.12, 0.12), 0.06),
        centred(WHEEL, "metal", (0.62, 0.97), rng.uniform(0.3, 0.9), (0, 0.3)),
    ]
