import numpy as np
import pytest

from pointserve_placerec.visual_odometry.densify import clean_and_densify


def test_densify_removes_outliers_and_adds_each_midpoint_once():
    wall = np.mgrid[:10, :1, :10].reshape(3, -1).T * (0.5, 0, 0.875)
    points = clean_and_densify(np.vstack([wall, [[2, 9, 2], [np.nan, 0, 0]]]))
    assert not points[:, 1].any() and len(np.unique(points, axis=0)) == len(points)
    assert {tuple(point) for point in np.vstack([wall, wall[wall[:, 0] < 4.5] + (0.25, 0, 0)])} <= set(
        map(tuple, points)
    )


def test_densify_skips_long_edges():
    posts = np.mgrid[:10, :10, :1].reshape(3, -1).T * 2.0
    assert not (clean_and_densify(posts) % 2).any()


@pytest.mark.parametrize(
    ("points", "expected_count"), [(np.zeros((0, 3)), 0), (np.eye(3), 3), (np.zeros((100_000, 3)), 1)]
)
def test_densify_only_deduplicates_small_clouds(points, expected_count):
    assert clean_and_densify(points).shape == (expected_count, 3)
