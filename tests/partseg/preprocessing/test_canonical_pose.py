import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.geometry.transforms import make_yaw_rotation, transform_points
from pointserve_partseg.preprocessing import canonical_pose
from pointserve_partseg.preprocessing.normalization import normalize_shape
from pointserve_partseg.synthetic import generate_cloud
from tests.partseg.helpers import make_box_grid

CHAIR = generate_cloud().xyz


@pytest.mark.parametrize("xyz", [CHAIR @ make_yaw_rotation(0.6), make_box_grid(60, 41, 30)], ids=["chair", "grid"])
def test_pose_from_extreme_points_matches_all_points_in_any_order(xyz, monkeypatch):
    xyz = normalize_shape(Cloud(xyz + [[0, 0.001, 0]] * (xyz[:, 1:2] < 5))).xyz
    poses = [
        canonical_pose.compute_canonical_pose(points) for points in (xyz, np.random.default_rng(0).permutation(xyz))
    ]
    monkeypatch.setattr(canonical_pose, "DENSE_POINT_COUNT", len(xyz))
    assert np.allclose(*poses, atol=1e-6)
    assert np.allclose(poses[0], canonical_pose.compute_canonical_pose(xyz), atol=1e-4)


def test_yaw_alignment_undoes_box_rotation():
    box = normalize_shape(Cloud(make_box_grid(60, 40, 50))).xyz
    assert np.array_equal(canonical_pose.compute_yaw_alignment(box, "z"), np.eye(3))
    assert np.allclose(
        canonical_pose.compute_yaw_alignment(transform_points(box, make_yaw_rotation(0.5)), "z"),
        make_yaw_rotation(-0.5),
        atol=0.01,
    )
