"""How the benchmark prepares tracks for matching: one score per track, and no gaps.

Scores later meet thresholds that were interpolated from themselves, so their last bit changes AMOTA. The
arithmetic here therefore rounds exactly as the devkit's does.
"""

from dataclasses import replace

import numpy as np

from scatr.metrics.boxes import Boxes
from scatr.metrics.selection import Timeline


def whole_tracks(boxes: Boxes, timeline: Timeline) -> tuple[Boxes, np.ndarray]:
    """The prepared boxes, and int64 [T]: the ID that each of the T tracks came with.

    The new IDs are 0..T-1, apart across scenes. The rows are by frame: first the given boxes in their
    order, then the filled ones in the order in which their tracks began.
    """
    boxes = boxes[np.argsort(boxes.frames, kind="stable")]
    ids = _number_tracks(timeline.scenes[boxes.frames], boxes.ids)
    by_track = np.argsort(ids, kind="stable")
    lengths = np.bincount(ids)
    given_ids = boxes.ids[by_track[np.cumsum(lengths) - lengths]]
    boxes = replace(boxes, ids=ids, scores=_means(boxes.scores[by_track], lengths)[ids])
    boxes = Boxes.join([boxes, _gap_boxes(boxes, by_track, timeline.times_us)])
    return boxes[np.argsort(boxes.frames, kind="stable")], given_ids


def _number_tracks(scenes: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Number the distinct (scene, ID) pairs in order of appearance."""
    small_ids = np.unique(ids, return_inverse=True)[1]
    _, first_rows, tracks = np.unique(scenes * len(ids) + small_ids, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows))[tracks]


def _means(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The mean of each run of `values`. Runs of one length go together, as rows, to be summed pairwise."""
    starts = np.cumsum(lengths) - lengths
    means = np.empty(len(lengths))
    for length in np.unique(lengths):
        runs = np.flatnonzero(lengths == length)
        means[runs] = values[starts[runs, None] + np.arange(length)].mean(axis=1)
    return means


def _gap_boxes(boxes: Boxes, by_track: np.ndarray, times_us: np.ndarray) -> Boxes:
    """A box for each frame that a track skips, by track."""
    before, after = by_track[:-1], by_track[1:]
    skipped = np.maximum(boxes.frames[after] - boxes.frames[before] - 1, 0)
    skipped[boxes.ids[before] != boxes.ids[after]] = 0
    earlier, later = boxes[np.repeat(before, skipped)], boxes[np.repeat(after, skipped)]
    frames = earlier.frames + 1 + np.arange(len(earlier)) - np.repeat(np.cumsum(skipped) - skipped, skipped)
    # Backwards, as in the devkit: the nearer a frame is to the later box, the less that box weighs.
    end_us = times_us[later.frames]
    weight = (end_us - times_us[frames]) / np.maximum(end_us - times_us[earlier.frames], 1)
    filled = later.boxes.copy()  # the heading is the later box's; no score depends on it
    filled[:, :6] = (1 - weight[:, None]) * earlier.boxes[:, :6] + weight[:, None] * later.boxes[:, :6]
    scores = (1 - weight) * earlier.scores + weight * later.scores
    return replace(later, frames=frames, boxes=filled, scores=scores)
