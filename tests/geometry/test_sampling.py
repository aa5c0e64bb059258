import numpy as np
import pytest
from scipy.spatial.distance import cdist

from pointserve.geometry.boxes import fit_gravity_aligned_box
from pointserve.geometry.sampling import find_nearest_neighbours, sample_farthest_points
from pointserve.geometry.tiles import split_into_tiles
from pointserve.geometry.transforms import make_yaw_rotation
from pointserve.geometry.voxel_grid import group_indices, voxelize


@pytest.fixture(params=[3, 33, 257, 5000])
def xyz(request):
    return np.random.default_rng(request.param).normal(0, 1, (request.param, 3)).astype(np.float32)


def test_sample_farthest_points_matches_brute_force(xyz):
    expected_indices = [0]
    while len(expected_indices) < min(len(xyz), 40):
        expected_indices.append(cdist(xyz, xyz[expected_indices]).min(axis=1).argmax())
    assert sample_farthest_points(xyz, len(expected_indices)).tolist() == expected_indices


@pytest.mark.parametrize("neighbour_count", [1, 3, 32, 40])
def test_find_nearest_neighbours_matches_brute_force(xyz, neighbour_count):
    squared_distances = cdist(xyz[:50], xyz, "sqeuclidean")
    indices, actual_distances = (
        values[:, : len(xyz)] for values in find_nearest_neighbours(xyz[:50], xyz, neighbour_count)
    )
    assert np.array_equal(indices, squared_distances.argsort(axis=1)[:, :neighbour_count])
    assert np.allclose(actual_distances, np.sort(squared_distances, axis=1)[:, :neighbour_count], atol=1e-5)


def test_voxelize_matches_numpy_unique(xyz):
    voxels = voxelize(xyz, 0.25)
    coordinates, inverse_indices = np.unique(np.floor(xyz / 0.25), axis=0, return_inverse=True)
    assert np.array_equal(voxels.get_coordinates(), coordinates)
    assert np.array_equal(voxels.inverse_indices, inverse_indices.ravel())
    indices, starts = group_indices(voxels.inverse_indices - 1, len(voxels) - 1)
    assert np.array_equal(indices, np.argsort(voxels.inverse_indices, kind="stable")[voxels.count_points()[0] :])
    assert np.array_equal(np.diff(starts), voxels.count_points()[1:])


def test_tile_cores_partition_points_and_include_margin(xyz):
    tiles = list(split_into_tiles(xyz, 1.5, 0.3))
    assert np.array_equal(
        np.sort(np.concatenate([tile.indices[tile.core_mask] for tile in tiles])), np.arange(len(xyz))
    )
    for indices, core_mask, _ in tiles:
        in_margin = cdist(xyz[:, :2], xyz[indices[core_mask][:20], :2]).min(axis=1) < 0.299
        assert np.isin(np.flatnonzero(in_margin), indices).all()


@pytest.mark.parametrize("count", [500, 20_000])
def test_fit_box_recovers_rotated_cuboid(count):
    block = np.random.default_rng(0).uniform(-1, 1, (count, 3)) * [2, 0.5, 1]
    centre, size, axes = fit_gravity_aligned_box(block @ make_yaw_rotation(0.7).T + [100, 200, 3])
    assert np.allclose(centre, [100, 200, 3], atol=0.03) and np.allclose(size, [4, 1, 2], atol=0.05)
    assert np.allclose(axes, make_yaw_rotation(-0.7), atol=0.02)
