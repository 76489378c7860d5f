"""Each track's class and ID, written beside its box."""

from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from scatr.tracks import Tracks
from scatr.viz import style
from scatr.viz.pen import font
from scatr.viz.story import tags


@lru_cache(maxsize=4096)
def _lettering(text: str) -> Image.Image:
    """A mask, kept because a tag recurs in frame after frame."""
    mask = Image.new("L", (int(font(10).getlength(text)) + 1, 12))
    ImageDraw.Draw(mask).text((0, 0), text, 255, font(10))
    return mask


def write_tags(view: Image.Image, tracks: Tracks, corners: np.ndarray) -> None:
    """Each tag goes right or left of its box, and is left out if it would cover a box or an older tag."""
    taken = np.zeros((view.height, view.width), bool)
    sides = ((corners.real, view.width), (corners.imag, view.height))
    low, high = ([bound(part, axis=1).clip(0, size) for part, size in sides] for bound in (np.min, np.max))
    bounds = np.column_stack([*low, *high]).astype(int).tolist()
    for left, top, right, bottom in bounds:
        taken[top : bottom + 1, left : right + 1] = True
    texts, colours = tags(tracks), style.colours_of(tracks)
    for n in np.argsort(tracks.ids, kind="stable"):
        left, top, right, bottom = bounds[n]
        mask = _lettering(texts[n].replace("pedestrian", "ped"))
        y = (top + bottom - mask.height) // 2
        for x in (right + 6, left - 6 - mask.width) if right > 0 and left < view.width else ():
            area = taken[max(y, 0) : y + mask.height, max(x, 0) : x + mask.width]
            if area.size == mask.width * mask.height and not area.any():
                area[:] = True
                view.paste(style.BACKGROUND, (x, y), mask.filter(ImageFilter.MaxFilter(3)))
                view.paste(colours[n], (x, y), mask)
                break
