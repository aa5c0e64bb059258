import numpy as np
import pytest
from scipy.spatial import KDTree

from pointserve_segmentation.preprocessing.neighbour_search import find_neighbours


@pytest.mark.parametrize("extent", [(10, 10, 1), (0, 10, 10)], ids=["slab", "constant_x"])
@pytest.mark.parametrize("point_count", [1, 2, 16, 33, 2000])
@pytest.mark.parametrize(("neighbour_count", "max_distance", "query_stride"), [(1, np.inf, 3), (6, 0.4, 1)])
def test_neighbours_match_a_kd_tree(extent, point_count, neighbour_count, max_distance, query_stride):
    xyz = np.float32(np.random.default_rng(0).random((point_count, 3)) * extent)
    xyz = xyz[xyz[:, 0].argsort()]
    indices, distances = find_neighbours(xyz, neighbour_count, max_distance, query_stride)
    expected_distances, expected_indices = KDTree(xyz).query(
        xyz[::query_stride], range(2, neighbour_count + 2), distance_upper_bound=max_distance
    )
    assert np.array_equal(indices, np.where(expected_indices < point_count, expected_indices, -1))
    assert np.allclose(distances, np.minimum(expected_distances, max_distance))
