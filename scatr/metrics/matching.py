"""Matching results to labels of one class, by the distance between centres seen from above."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scatr.metrics.boxes import Boxes
from scatr.ops import _native

TRACK_GATE_M = 2.0


@dataclass(frozen=True)
class TrackMatches:
    """What became of M labels at each of T score thresholds."""

    results: np.ndarray  # int32 [T, M]: the matched row of the results, or -1
    switched: np.ndarray  # bool [T, M]: the object was last matched to another ID
    total_distances_m: np.ndarray  # float64 [T]


def match_tracks(labels: Boxes, results: Boxes, thresholds: np.ndarray) -> TrackMatches:
    """CLEAR MOT matching of the output of `whole_tracks`, using the results that score a threshold or more.

    An object keeps its latest ID while that is within the gate. The rest form the most pairs possible and,
    among those, the nearest.
    """
    frames = _frame_count(labels, results)
    shape = len(thresholds), len(labels)
    matches = TrackMatches(np.empty(shape, np.int32), np.empty(shape, bool), np.empty(len(thresholds)))
    inputs = labels.offsets(frames), labels.xy, labels.ids, results.offsets(frames), results.xy, results.ids
    outputs = matches.results, matches.switched, matches.total_distances_m
    arrays = map(np.ascontiguousarray, (*inputs, results.scores, thresholds.astype(np.float64)))
    _native.call("match_tracks", *arrays, TRACK_GATE_M, *outputs)
    return matches


def match_detections(labels: Boxes, ranked: Boxes, gates_m: Sequence[float]) -> np.ndarray:
    """int32 [gates, N]: the nearest label of its frame that is still free at each result's turn, or -1."""
    matched = np.empty((len(gates_m), len(ranked)), np.int32)
    inputs = labels.offsets(_frame_count(labels, ranked)), labels.xy, ranked.frames, ranked.xy, gates_m
    _native.call("match_detections", *map(np.ascontiguousarray, inputs), matched)
    return matched


def _frame_count(labels: Boxes, results: Boxes) -> int:
    return int(max(labels.frames.max(initial=0), results.frames.max(initial=0))) + 1
