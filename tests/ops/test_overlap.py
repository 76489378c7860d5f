import numpy as np
import pytest
from scipy.spatial import ConvexHull

from scatr.geometry import footprints
from scatr.ops.overlap import generalized_iou, suppress


def random_boxes(seed, count):
    """Half lie on a grid, so that edges and corners coincide."""
    rng = np.random.default_rng(seed)
    boxes = rng.uniform([-3, -3, -1, 1, 1, 1, -7], [3, 3, 1, 6, 3, 3, 7], (count, 7))
    boxes[::2] = boxes[::2].round() * [1, 1, 1, 1, 1, 1, np.pi / 2]
    return boxes


def giou_by_shapely(a, b):
    polygon = pytest.importorskip("shapely").Polygon
    corners = footprints(np.stack([a, b])).round(12)
    bottoms, tops = np.array([[box[2] - box[5] / 2, box[2] + box[5] / 2] for box in (a, b)]).T
    shared = polygon(corners[0]).intersection(polygon(corners[1])).area * max(min(tops) - max(bottoms), 0)
    united = a[3:6].prod() + b[3:6].prod() - shared
    enclosing = ConvexHull(corners.reshape(8, 2)).volume * (max(tops) - min(bottoms))
    return shared / united - (enclosing - united) / enclosing


def test_giou_equals_shapely(cpu_level):
    boxes = random_boxes(0, 24)
    expected = [[giou_by_shapely(a, b) for b in boxes] for a in boxes[:16]]
    np.testing.assert_allclose(generalized_iou(boxes[:16], boxes), expected, atol=1e-9)


def test_giou_is_the_same_far_from_the_origin():
    boxes = random_boxes(1, 30)
    far = boxes + np.array([5e5, 4e6, 0, 0, 0, 0, 0])
    np.testing.assert_allclose(generalized_iou(far, far), generalized_iou(boxes, boxes), atol=1e-8)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e308, 0, -1])
def test_a_malformed_box_leaves_the_other_pairs_alone(value):
    boxes = random_boxes(2, 14)
    expected = generalized_iou(boxes[7:], boxes[7:])
    np.fill_diagonal(boxes[:7], value)
    np.testing.assert_array_equal(generalized_iou(boxes, boxes)[7:, 7:], expected)


def test_only_survivors_of_the_same_group_suppress():
    boxes = np.array([[x, 0, 0, 4, 2, 2, 0] for x in (0, 2, 4, 0)])
    assert suppress(boxes, np.array([0, 0, 0, 1]), 0.1).tolist() == [True, False, True, True]


def test_suppression_does_not_cap_the_shared_height():
    """The true IoU is 0.09."""
    boxes = np.array([[0, 0, 0, 4, 2, 2, 0], [0, 0, 0, 4, 2, 0.18, 0]])
    assert suppress(boxes, np.zeros(2, int), 0.1).tolist() == [True, False]
