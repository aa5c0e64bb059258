import numpy as np

from pointserve.cloud import Cloud
from pointserve.geometry.transforms import transform_points
from pointserve.geometry.voxel_grid import voxelize
from pointserve_partseg.preprocessing import canonical_pose
from pointserve_partseg.preprocessing.normalization import normalize_shape
from pointserve_partseg.preprocessing.sampling import downsample_shape
from pointserve_partseg.synthetic import generate_cloud

CHAIR = generate_cloud().xyz


def test_dense_grid_downsampling_matches_voxelize():
    xyz = normalize_shape(Cloud(CHAIR)).xyz
    # The offset keeps the chair's faces off the voxel boundaries.
    matrix = canonical_pose.compute_canonical_pose(xyz, "y") + np.array([0, 0, 0, 0.013])
    downsampled, voxels = downsample_shape(xyz, matrix, 0.1), voxelize(posed := transform_points(xyz, matrix), 0.1)
    assert np.array_equal(downsampled.inverse_indices, voxels.inverse_indices)
    assert np.allclose(downsampled.xyz, voxels.compute_means(posed), atol=1e-6)
