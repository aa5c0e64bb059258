import numpy as np
import pytest
from scipy.spatial import ConvexHull

from pointserve.geometry.convex_hull import compute_convex_hull


@pytest.mark.parametrize("shape", ["blob", "grid", "circle"])
def test_hull_matches_qhull_in_any_order(shape):
    rng, angles = np.random.default_rng(0), np.arange(300) * np.pi / 150
    xy = {
        "blob": rng.normal(size=(2000, 2)),
        "grid": rng.integers(8, size=(500, 2)),  # with duplicate and collinear points
        "circle": np.column_stack([np.cos(angles), np.sin(angles)]),
    }[shape].astype(np.float32)
    expected = xy[ConvexHull(xy).vertices]
    expected = np.roll(expected, -np.lexsort(expected.T[::-1])[0], axis=0)
    assert np.array_equal(compute_convex_hull(xy), expected)
    assert np.array_equal(compute_convex_hull(rng.permutation(xy)), expected)


def test_collinear_points_give_their_endpoints():
    assert compute_convex_hull(np.array([[1, 1], [3, 3], [0, 0], [2, 2]])).tolist() == [[0, 0], [3, 3]]
    assert compute_convex_hull(np.ones((3, 2))).tolist() == [[1, 1]]
