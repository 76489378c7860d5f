"""Colours. Red, yellow and white mark errors, so no ID takes them."""

import colorsys
import zlib

from scatr.tracks import Tracks

Colour = tuple[int, int, int]

BACKGROUND: Colour = (13, 17, 23)
PANEL: Colour = (22, 27, 36)
RING: Colour = (38, 46, 58)
LOW_POINT: Colour = (56, 72, 98)
HIGH_POINT: Colour = (150, 166, 192)
TEXT: Colour = (230, 237, 243)
FAINT_TEXT: Colour = (139, 148, 163)
LABEL: Colour = (150, 156, 168)
MISS: Colour = (255, 72, 72)
FALSE_TRACK: Colour = (255, 208, 40)
SWITCH: Colour = (255, 255, 255)


def _id_colour(n: int, count: int) -> Colour:
    """Hues from lime round to pink, dealt so that consecutive IDs lie far apart."""
    hue = 0.23 + 0.68 * (n * 7 % count) / (count - 1)
    red, green, blue = colorsys.hls_to_rgb(hue, 0.72 if 0.58 < hue < 0.8 or n % 2 else 0.55, 0.9)
    return round(255 * red), round(255 * green), round(255 * blue)


ID_COLOURS = [_id_colour(n, 18) for n in range(18)]


def colours_of(tracks: Tracks) -> list[Colour]:
    """By ID; detections, which have none, by class."""
    keys = zip(tracks.ids.tolist(), tracks.classes.tolist(), strict=True)
    return [ID_COLOURS[(n if n >= 0 else zlib.crc32(name.encode())) % len(ID_COLOURS)] for n, name in keys]


def blend(under: Colour, over: Colour, opacity: float) -> Colour:
    red, green, blue = (round(a + (b - a) * opacity) for a, b in zip(under, over, strict=True))
    return red, green, blue
