"""Geometry against brute force, on degenerate point distributions."""

from itertools import product

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from pointserve.geometry.boxes import fit_gravity_aligned_box
from pointserve.geometry.ground import LOWEST_POINT_BIAS_M, fit_ground_plane
from pointserve.geometry.sampling import (
    compute_idw_weights,
    find_nearest_neighbours,
    sample_farthest_points,
    sample_indices_by_hash,
)
from pointserve.geometry.tiles import split_into_tiles
from pointserve.geometry.transforms import make_yaw_rotation
from pointserve.geometry.voxel_grid import pillarize, voxelize
from pointserve.sparse.sorted_kernel_maps import build_unet_kernel_maps

DISTRIBUTIONS = {
    "scattered": lambda rng, n: rng.normal(0, 2, (n, 3)),
    "lattice": lambda rng, n: rng.integers(-4, 4, (n, 3)) / 2,
    "collinear": lambda rng, n: np.outer(rng.integers(-99, 99, n) / 16, [1, -2, 0]),
    "duplicates": lambda rng, n: rng.normal(0, 9, (3, 3))[rng.integers(3, size=n)],
    "far_from_origin": lambda rng, n: rng.normal(-3000, 1, (n, 3)),
}


@pytest.fixture(params=list(product(DISTRIBUTIONS, [1, 7, 400])), ids=str)
def xyz(request):
    distribution, count = request.param
    return DISTRIBUTIONS[distribution](np.random.default_rng(count), count).astype(np.float32)


def test_voxelize_and_pillarize_match_floor_division(xyz):
    for voxels, scale in ((voxelize(xyz, 0.5), [2, 2, 2]), (pillarize(xyz, 0.5), [2, 2, 0])):
        coordinates, inverse_indices = np.unique(np.floor(xyz * scale) + 0.0, axis=0, return_inverse=True)
        assert np.array_equal(voxels.get_coordinates(), coordinates)
        assert np.array_equal(voxels.inverse_indices, inverse_indices.ravel())
        assert np.array_equal(voxels.inverse_indices[voxels.get_last_point_indices()], np.arange(len(voxels)))
        assert np.allclose(
            voxels.compute_means(xyz),
            [xyz[voxels.inverse_indices == i].mean(axis=0, dtype=float) for i in range(len(voxels))],
        )


def test_unet_kernel_maps_match_brute_force(xyz):
    kernel_maps = build_unet_kernel_maps(voxelize(xyz, 0.5), 3)
    coordinates = np.unique(np.floor(2 * xyz).astype(int), axis=0)

    def lookup_indices(voxels, queries):
        index_by_voxel = {tuple(voxel): i for i, voxel in enumerate(voxels.tolist())}
        return [index_by_voxel.get(tuple(voxel), -1) for voxel in queries.tolist()]

    for level in range(2):
        coarse = np.unique(coordinates // 2, axis=0)
        assert kernel_maps[f"neighbours_{level}"].tolist() == [
            lookup_indices(coordinates, coordinates + step) for step in product((-1, 0, 1), repeat=3)
        ]
        for offset_index, corner in enumerate(product((0, 1), repeat=3)):
            assert kernel_maps[f"down_{level}_{level + 1}"][offset_index].tolist() == lookup_indices(
                coordinates, 2 * coarse + corner
            )
            assert kernel_maps[f"up_{level + 1}_{level}"][offset_index].tolist() == lookup_indices(
                2 * coarse + corner, coordinates
            )
        coordinates = coarse


def test_sample_farthest_points_maximizes_min_distance(xyz):
    indices, distances = sample_farthest_points(xyz, min(len(xyz), 20)), cdist(xyz, xyz)
    for step in range(1, len(indices)):
        min_distances = distances[:, indices[:step]].min(axis=1)
        assert min_distances[indices[step]] == pytest.approx(min_distances.max(), rel=1e-5)


@pytest.mark.parametrize("count", [1, 3, 33])
def test_find_nearest_neighbours_returns_smallest_distances(xyz, count):
    count, squared_distances = min(count, len(xyz)), cdist(xyz[:40] + 0.25, xyz, "sqeuclidean")
    indices = find_nearest_neighbours(xyz[:40] + 0.25, xyz, count)[0]
    assert np.allclose(
        np.take_along_axis(squared_distances, indices, 1), np.sort(squared_distances)[:, :count], rtol=1e-5
    )
    assert all(len(set(row)) == count for row in indices.tolist())


def test_idw_interpolation_is_exact_at_source_points(xyz):
    indices, weights = compute_idw_weights(xyz, xyz)
    assert np.allclose(np.einsum("ij,ijk->ik", weights, xyz[indices]), xyz, atol=1e-3)


def test_fit_box_contains_points_with_minimum_area(xyz):
    centre, size, axes = fit_gravity_aligned_box(xyz)
    assert np.allclose(np.abs((xyz - centre) @ axes.T).max(axis=0), size / 2, atol=1e-3)
    areas = [np.ptp((xyz - centre) @ make_yaw_rotation(angle), axis=0)[:2].prod() for angle in np.radians(range(90))]
    assert size[:2].prod() <= 1.01 * min(areas) + 1e-3


def test_tile_cores_partition_points_and_include_margin(xyz):
    tiles = list(split_into_tiles(xyz, 3.0, 1.0))
    assert sorted(np.concatenate([tile.indices[tile.core_mask] for tile in tiles])) == list(range(len(xyz)))
    for tile in tiles:
        core_xy = xyz[tile.indices[tile.core_mask], :2]
        assert np.ptp(core_xy, axis=0).max() <= 3
        assert np.isin(np.flatnonzero(cdist(xyz[:, :2], core_xy, "chebyshev").min(axis=1) < 0.999), tile.indices).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hash_sample_is_order_invariant(xyz, dtype):
    xyz, shuffled = xyz.astype(dtype), np.random.default_rng(0).permutation(xyz).astype(dtype)
    assert len(set(sample_indices_by_hash(xyz, 50))) == min(len(xyz), 50)
    assert np.array_equal(xyz[sample_indices_by_hash(xyz, 50)], shuffled[sample_indices_by_hash(shuffled, 50)])


def test_hash_sample_of_lattice_is_unbiased():
    lattice = np.mgrid[:60, :60, :30].reshape(3, -1).T.astype(np.float32)
    assert np.allclose(lattice[sample_indices_by_hash(lattice, 5000)].mean(axis=0), lattice.mean(axis=0), atol=1)


@pytest.mark.parametrize("seed", range(5))
def test_fit_ground_plane_ignores_clutter(seed):
    rng = np.random.default_rng(seed)
    xy, slopes = rng.uniform(-15, 15, (600, 2)), rng.uniform(-0.4, 0.4, 2)
    heights = xy @ slopes - 2 + rng.normal(0, 0.01, 600) + rng.uniform(0.2, 3, 600) * (rng.random(600) < 0.4)
    ground, length = fit_ground_plane(np.column_stack([xy, heights])), np.hypot(1, np.hypot(*slopes))
    assert np.allclose(ground.normal, np.append(-slopes, 1) / length, atol=0.002)
    assert ground.height + LOWEST_POINT_BIAS_M == pytest.approx(2 / length, abs=0.01)
    assert np.allclose(ground.compute_levelling_rotation() @ ground.normal, [0, 0, 1])
