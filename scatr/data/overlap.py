"""Which points lie in which boxes, and which boxes collide. Boxes are as in `scatr.geometry`."""

import numpy as np

from scatr.geometry import footprints

_GRID = 256  # cells of 1 m a side; the grid wraps round, so it serves any range


def points_in_boxes(points: np.ndarray, boxes: np.ndarray) -> list[np.ndarray]:
    """For each of `boxes` [M, 7], the ascending rows of `points` [N, 3 or more] inside it."""
    corners = footprints(boxes)
    low, high = corners.min(axis=1) - 0.01, corners.max(axis=1) + 0.01
    rows = np.flatnonzero(_in_covered_cells(points, low, high))
    rows = rows[np.argsort(points[rows, 0])]
    x, y, z = np.ascontiguousarray(points.take(rows, axis=0)[:, :3].T)
    slabs = np.searchsorted(x, np.stack([low[:, 0], high[:, 0]], axis=1)).tolist()
    headings = np.stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])], axis=1).tolist()
    inside = []
    for box, (cos, sin), (start, stop) in zip(boxes.tolist(), headings, slabs, strict=True):
        dx, dy = x[start:stop] - box[0], y[start:stop] - box[1]
        mask = np.abs(dx * cos + dy * sin) <= box[3] / 2
        mask &= np.abs(dy * cos - dx * sin) <= box[4] / 2
        mask &= np.abs(z[start:stop] - box[2]) <= box[5] / 2
        inside.append(np.sort(rows[start:stop][mask]))
    return inside


def _in_covered_cells(points: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """bool [N]: a quick first sieve, true at least for the points in the rectangles `low`..`high` [M, 2]."""
    covered = np.zeros((2 * _GRID, 2 * _GRID), bool)
    first = low.astype(np.int64)
    counts = np.minimum(high.astype(np.int64) - first + 1, _GRID)
    for (i, j), (across, along) in zip((first % _GRID).tolist(), counts.tolist(), strict=True):
        covered[i : i + across, j : j + along] = True
    covered = covered.reshape(2, _GRID, 2, _GRID).any(axis=(0, 2))
    with np.errstate(invalid="ignore"):  # a non-finite point lands in some cell, and fails the exact test
        i, j = (points[:, axis].astype(np.int32) & (_GRID - 1) for axis in range(2))
    return covered.take(i * _GRID + j)


def collisions(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """bool [A, B]: whether boxes `a` [A, 7] and `b` [B, 7] overlap, seen from above. NaN overlaps nothing."""
    reach = (np.hypot(a[:, 3], a[:, 4])[:, None] + np.hypot(b[:, 3], b[:, 4])) / 2
    hit = (a[:, None, 0] - b[:, 0]) ** 2 + (a[:, None, 1] - b[:, 1]) ** 2 < reach**2
    i, j = np.nonzero(hit)
    hit[i, j] = ~(_separates(a[i], b[j]) | _separates(b[j], a[i]))
    return hit


def _separates(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """bool [K]: whether a side of each box of `a` [K, 7] has its partner in `b` wholly beyond it."""
    dx, dy = (b[:, :2] - a[:, :2]).T
    cos, sin = np.cos(a[:, 6]), np.sin(a[:, 6])
    parallel, crossed = np.abs(np.cos(b[:, 6] - a[:, 6])), np.abs(np.sin(b[:, 6] - a[:, 6]))
    along = 2 * np.abs(dx * cos + dy * sin) >= a[:, 3] + b[:, 3] * parallel + b[:, 4] * crossed
    across = 2 * np.abs(dy * cos - dx * sin) >= a[:, 4] + b[:, 3] * crossed + b[:, 4] * parallel
    return along | across
