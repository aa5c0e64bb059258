import itertools

import numpy as np
import pytest

from pointserve.geometry.voxels import build_tables
from pointserve.runtime.compute_pool import ComputePool
from pointserve_segmentation.twodpass.config import NETWORK_CONFIGS, NetworkConfig
from pointserve_segmentation.twodpass.network import TwoDPassNetwork
from tests.support.networks import NESTED_CONFIG, NON_NESTED_CONFIG, generate_points


def voxelize_by_brute_force(grid_spec, level, points, batch_indices):
    low, extent, _ = grid_spec.box
    axes = [
        sum((np.float32(n) * (points[:, a] - low[a]) / extent[a]).astype(int) for n in grid_spec.grids[level][a])
        for a in range(3)
    ]
    return np.unique(np.column_stack([batch_indices, *axes]), axis=0, return_inverse=True)


def generate_boundary_points(config, count, rng):
    """Return points on, and one ulp either side of, the cell boundaries of every scale and the faces of the box."""
    low, high = np.float32(config.low), np.float32(config.high)
    cells = np.array([np.ravel(config.make_grid(scale)) for scale in rng.choice((1, *config.scales), count)])
    xyz = np.float32(
        low + (high - low) * np.where(rng.random((count, 3)) < 0.2, 1, rng.integers(0, 4, (count, 3)) / cells)
    )
    xyz = np.nextafter(xyz, xyz + np.float32(rng.integers(-1, 2, (count, 3))))
    return np.column_stack([xyz.clip(np.nextafter(low, high), np.nextafter(high, low)), np.zeros(count)]).astype(
        np.float32
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "config",
    [
        NON_NESTED_CONFIG,
        NESTED_CONFIG,
        NETWORK_CONFIGS["kitti-small"],
        NetworkConfig(**vars(NETWORK_CONFIGS["nuscenes-small"]) | {"width": 4}),
    ],
)
def test_every_table_matches_brute_force(config, seed):
    rng, grid_spec = np.random.default_rng(seed), TwoDPassNetwork(config, 2).layout
    points = np.vstack([generate_points(500, seed, spread=0.8), generate_boundary_points(config, 300, rng)])
    batch_indices = rng.integers(0, 2, len(points)).astype(np.int32)
    tables = build_tables(grid_spec, points, batch_indices, ComputePool(2))
    cells, voxel_indices = zip(
        *(voxelize_by_brute_force(grid_spec, level, points, batch_indices) for level in range(len(grid_spec.grids))),
        strict=True,
    )

    for level, expected in enumerate(voxel_indices):
        assert np.array_equal(tables[f"voxel_{level}"], expected)
    for level in grid_spec.convolved:
        index_by_cell = {tuple(cell): i for i, cell in enumerate(cells[level].tolist())}
        for kernel_index, offset in enumerate(itertools.product((-1, 0, 1), repeat=3)):
            neighbour_cells = (cells[level] + np.array([0, *offset])).tolist()
            assert tables[f"neighbours_{level}"][kernel_index].tolist() == [
                index_by_cell.get(tuple(cell), -1) for cell in neighbour_cells
            ]
    for a, b in grid_spec.parents:
        assert np.array_equal(tables[f"parent_{a}_{b}"][voxel_indices[a]], voxel_indices[b])
    for a, b in grid_spec.pools:
        expected_counts, actual_counts = np.zeros((2, len(cells[a]), len(cells[b])), int)
        np.add.at(expected_counts, (voxel_indices[a], voxel_indices[b]), 1)
        slots, rows = np.nonzero(tables[f"children_{a}_{b}"] >= 0)
        actual_counts[tables[f"children_{a}_{b}"][slots, rows], rows] = tables[f"counts_{a}_{b}"][slots, rows]
        assert np.array_equal(actual_counts, expected_counts)

    means = np.array([points[voxel_indices[0] == index, :3].mean(axis=0, dtype=float) for index in voxel_indices[0]])
    corners = cells[0][voxel_indices[0], 1:] * grid_spec.box[2] + grid_spec.box[0]
    assert np.allclose(
        tables["features"], np.hstack([points, points[:, :3] - means, points[:, :3] - corners]), atol=2e-5
    )
