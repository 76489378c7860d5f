"""Hits and misses along each labelled track."""

from dataclasses import dataclass

import numpy as np

_FRAME_S = 0.5  # the devkit assumes 2 Hz, whatever the timestamps say


@dataclass(frozen=True)
class Histories:
    """The M labels of T tracks, by track and then by time."""

    rows: np.ndarray  # int64 [M]: each one's row among the labels
    hit: np.ndarray  # bool [M]
    starts: np.ndarray  # int64 [T]: where each track begins
    lengths: np.ndarray  # int64 [T]
    hits: np.ndarray  # int64 [T]: how many of its labels were hit
    delays: np.ndarray  # int64 [T]: its frames before the first hit; all of them if there is none

    @staticmethod
    def of(ids: np.ndarray, hit: np.ndarray) -> "Histories":
        """From the track [M] and the outcome [M] of labels that are in time order."""
        rows = np.argsort(ids, kind="stable")
        _, starts, lengths = np.unique(ids[rows], return_index=True, return_counts=True)
        hit = hit[rows]
        first_hits = np.minimum.reduceat(np.where(hit, np.arange(len(hit)), len(hit)), starts)
        hits = np.add.reduceat(hit.astype(np.int64), starts)
        return Histories(rows, hit, starts, lengths, hits, np.minimum(first_hits - starts, lengths))

    def metrics(self) -> dict[str, float]:
        """MT, ML, FRAG, TID and LGD. At least one label must have been hit."""
        found = self.hits > 0
        follows_hit = np.roll(self.hit, 1)
        follows_hit[self.starts] = False
        # A miss's run began after the latest hit, or with its track.
        position = np.arange(len(self.hit))
        before_run = np.where(self.hit, position, np.repeat(self.starts - 1, self.lengths))
        longest_runs = np.maximum.reduceat(position - np.maximum.accumulate(before_run), self.starts)
        return {
            "mt": float(np.sum(self.hits / self.lengths >= 0.8)),
            "ml": float(np.sum(self.hits / self.lengths < 0.2)),
            "frag": float(np.sum(self.hit & ~follows_hit) - found.sum()),
            "tid": float(_FRAME_S * self.delays[found].mean()),
            "lgd": float(_FRAME_S * longest_runs[found].mean()),
        }
