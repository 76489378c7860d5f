"""A submission as the CSV of `scatr.data.box_table`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from scatr.data.box_table import in_one_spelling, read_box_table, write_box_table
from scatr.metrics.submission import Submission, kept_ids, numbered
from scatr.tracks import Tracks


def is_table(path: Path | str) -> bool:
    return Path(path).suffix.lower() == ".csv"


def read_table(path: Path) -> Submission:
    """Boxes without IDs are detections. Without scores, as in a file of labels, each scores 1."""
    (table,) = in_one_spelling([read_box_table(path)])
    rows_of_scan: dict[str, list[int]] = {scan: [] for scan in table.scans}
    table = table[table.classes != ""]
    for row, scan in enumerate(table.scans):
        rows_of_scan[scan].append(row)
    has_id, has_score = table.ids != "", ~np.isnan(table.scores)
    table.require(has_id == has_id.any(), "the id is blank, unlike in other rows")
    table.require(has_score == has_score.any(), "the score is blank, unlike in other rows")
    codes: dict[str, int] = {}
    ids = kept_ids(numbered(table.ids, codes), list(codes))
    scores = np.where(has_score, table.scores, 1.0)
    objects = Tracks(ids, table.classes.astype(str), scores, table.boxes, table.velocities)
    frames = {scan: objects[np.array(rows, np.int64)] for scan, rows in rows_of_scan.items()}
    return replace(
        Submission.from_frames(frames, "tracking" if has_id.all() else "detection"), source=str(path)
    )


def write_table(path: Path, submission: Submission) -> None:
    write_box_table(path, {token: submission.frame(token) for token in submission.tokens})
