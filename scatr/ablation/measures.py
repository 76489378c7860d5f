"""The columns of an ablation table."""

from typing import NamedTuple


class Measure(NamedTuple):
    heading: str
    digits: int


# By their keys in metrics.json, which are also the keys of a row's `paper` figures.
MEASURES = {
    "mean_ap": Measure("mAP", 3),
    "amota": Measure("AMOTA", 3),
    "fp": Measure("FP", 0),
    "fn": Measure("FN", 0),
    "ids": Measure("IDS", 0),
    "newborn_confidence": Measure("Newborn conf.", 3),
    "track_confidence": Measure("Track conf.", 3),
    "track_query_recall": Measure("Track-query recall", 3),
}
