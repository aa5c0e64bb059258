import numpy as np
import pytest
from scipy.spatial.distance import cdist

from pointserve.geometry.kd_tree import KdTree

DISTRIBUTIONS = {
    "single": lambda rng: np.ones((1, 3)),
    "scattered": lambda rng: rng.normal(size=(1000, 3)),
    "duplicates": lambda rng: rng.integers(3, size=(1000, 3)),
    "every scale": lambda rng: rng.random((1000, 3)) * 10 ** rng.uniform(-40, 30, (1000, 1)),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_neighbours_match_brute_force(name):
    rng = np.random.default_rng(0)
    xyz = DISTRIBUTIONS[name](rng).astype(np.float32)
    queries, count = np.concatenate([xyz[:100], rng.normal(0, 3, (50, 3))]), min(len(xyz), 11)
    indices, distances = KdTree.from_points(xyz).find_neighbours(queries, count)
    all_distances = cdist(queries, xyz).astype(np.float32)
    np.testing.assert_allclose(distances, np.sort(all_distances, axis=1)[:, :count], rtol=1e-6)
    np.testing.assert_allclose(distances, np.take_along_axis(all_distances, indices, axis=1), rtol=1e-6)
    assert (np.diff(np.sort(indices, axis=1), axis=1) > 0).all()
