from itertools import product

import numpy as np
import pytest

from pointserve_partseg.partslip.superpoints import cut_pursuit
from pointserve_partseg.partslip.superpoints.graph import solve_minimum_cut
from tests.partseg.helpers import make_surface


def sample_cube(count):
    """Return random points on a cube, and each one's face index."""
    rng = np.random.default_rng(0)
    xyz, faces = rng.uniform(-1, 1, (count, 3)), rng.integers(6, size=count)
    xyz[np.arange(count), faces // 2] = faces % 2 * 2 - 1
    return xyz, faces


@pytest.mark.parametrize("seed", range(20))
def test_minimum_cut_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    gains, (first, second), weights = rng.normal(size=9), rng.integers(9, size=(2, 16)), rng.random(16)

    def compute_objective(side):
        return gains @ side - weights @ (side[first] != side[second])

    best = max(compute_objective(np.array(side)) for side in product([False, True], repeat=9))
    assert compute_objective(solve_minimum_cut(gains, first, second, weights)) == pytest.approx(best)


@pytest.mark.parametrize("count", [5000, 40_000])
def test_superpoints_end_at_creases_and_colour_changes(count):
    xyz, faces = sample_cube(count)
    is_red = (faces == 5) & (np.hypot(xyz[:, 0], xyz[:, 1]) < 0.5)
    surface = make_surface(xyz, np.where(is_red[:, None], [200, 30, 30], [120, 120, 120]).astype(np.uint8))
    superpoint_ids, graph = cut_pursuit.compute_superpoints(surface)
    confusion = np.zeros((len(graph.sizes), 7))
    np.add.at(confusion, (superpoint_ids[surface.inverse_indices], np.where(is_red, 6, faces)), 1)
    assert 7 <= len(confusion) < 150 and confusion.max(axis=1).sum() > 0.95 * count
    assert confusion[confusion.argmax(axis=1) == 6, 6].sum() > 0.95 * is_red.sum()


def test_disconnected_clusters_respect_superpoint_limit(monkeypatch):
    monkeypatch.setattr(cut_pursuit, "MAX_SUPERPOINT_COUNT", 50)
    rng = np.random.default_rng(0)
    clusters = rng.random((300, 1, 3)) + rng.normal(0, 0.004, (300, 14, 3))
    superpoint_ids, graph = cut_pursuit.compute_superpoints(make_surface(clusters.reshape(-1, 3)))
    assert superpoint_ids.max() + 1 == len(graph.sizes) <= 50 and graph.sizes.all()
