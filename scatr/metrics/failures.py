"""Why a tracker misses objects: because they are new, because it lost them, or because they are far."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from scatr.metrics.boxes import Boxes
from scatr.metrics.histories import Histories
from scatr.metrics.selection import Timeline

DISTANCE_BANDS = ("0-10", "10-20", "20-30", "30-40", "40-50")  # metres from the vehicle
DELAYS = ("0", "1", "2", "3+", "never")  # frames


@dataclass(frozen=True)
class Failures:
    """Counts, so that classes add up. A label is newborn if its object had none in the previous frame."""

    newborn: int
    newborn_missed: int
    established: int
    missed_before_first_hit: int  # established labels of objects that have not been found yet
    missed_after_first_hit: int  # established labels of objects that were found and then lost
    objects_by_delay: np.ndarray  # int64, as in DELAYS
    total_delay_s: float  # over the objects that are ever found, by the frames' timestamps
    labels_by_distance: np.ndarray  # int64, as in DISTANCE_BANDS
    hits_by_distance: np.ndarray

    @staticmethod
    def of(labels: Boxes, histories: Histories, timeline: Timeline) -> "Failures":
        labels = labels[histories.rows]
        starts, delays, found = histories.starts, histories.delays, histories.hits > 0
        times_us = timeline.times_us[labels.frames]
        # A filled gap can lie beyond the class's range; it joins the last band.
        bands = np.minimum(timeline.ranges_m(labels) // 10, len(DISTANCE_BANDS) - 1).astype(np.int64)
        return Failures(
            newborn=len(starts),
            newborn_missed=int(np.sum(delays > 0)),
            established=len(labels) - len(starts),
            missed_before_first_hit=int(np.maximum(delays - 1, 0).sum()),
            missed_after_first_hit=int(np.sum(~histories.hit) - delays.sum()),
            objects_by_delay=np.bincount(np.where(found, np.minimum(delays, 3), 4), minlength=len(DELAYS)),
            total_delay_s=float(np.sum(times_us[(starts + delays)[found]] - times_us[starts[found]]) / 1e6),
            labels_by_distance=np.bincount(bands, minlength=len(DISTANCE_BANDS)),
            hits_by_distance=np.bincount(bands[histories.hit], minlength=len(DISTANCE_BANDS)),
        )

    @staticmethod
    def total(parts: Iterable["Failures"]) -> "Failures":
        sums: list[Any] = [sum(column) for column in zip(*map(astuple, parts), strict=True)]
        return Failures(*sums)

    def summary(self) -> dict[str, Any]:
        established_missed = self.missed_before_first_hit + self.missed_after_first_hit
        recalls = map(_ratio, self.hits_by_distance, self.labels_by_distance)
        return {
            "newborn": self.newborn,
            "newborn_missed": self.newborn_missed,
            "newborn_recall": 1 - _ratio(self.newborn_missed, self.newborn),
            "established": self.established,
            "established_missed": established_missed,
            "established_recall": 1 - _ratio(established_missed, self.established),
            "missed_before_first_hit": self.missed_before_first_hit,
            "missed_after_first_hit": self.missed_after_first_hit,
            "mean_delay_s": _ratio(self.total_delay_s, self.objects_by_delay[:-1].sum()),
            "objects_by_delay": dict(zip(DELAYS, self.objects_by_delay.tolist(), strict=True)),
            "labels_by_distance": dict(zip(DISTANCE_BANDS, self.labels_by_distance.tolist(), strict=True)),
            "recall_by_distance": dict(zip(DISTANCE_BANDS, recalls, strict=True)),
        }


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else np.nan
