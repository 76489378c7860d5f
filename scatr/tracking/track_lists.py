"""Putting lists of tracks together."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace

import numpy as np

from scatr.data.scene import Scene
from scatr.tracks import Tracks


def no_tracks() -> Tracks:
    return Tracks(np.zeros(0, np.int64), np.zeros(0, str), np.zeros(0), np.zeros((0, 7)), np.zeros((0, 2)))


def join_tracks(parts: Sequence[Tracks]) -> Tracks:
    """The objects of one or more lists, in order."""
    return Tracks(*(np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(Tracks)))


def frames_by_token(scenes: Sequence[Scene], tracks: Iterable[Sequence[Tracks]]) -> dict[str, Tracks]:
    """Each scene's frames of tracks under their tokens, with IDs shifted so that scenes share none."""
    by_token, first_id = {}, 0
    for scene, frames in zip(scenes, tracks, strict=True):
        for token, frame in zip(scene.tokens, frames, strict=True):
            by_token[token] = replace(frame, ids=frame.ids + first_id)
        first_id += 1 + max((int(frame.ids.max(initial=-1)) for frame in frames), default=-1)
    return by_token
