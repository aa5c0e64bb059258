import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.geometry.poses import invert_pose
from pointserve.geometry.transforms import TO_Z_UP, make_rigid_transform, make_yaw_rotation, transform_points
from pointserve_placerec.evaluation.scoring import compute_match_mahalanobis
from pointserve_placerec.maps.in_memory import InMemoryMap
from pointserve_placerec.registration.covariance import (
    CHI_SQUARED_95,
    apply_pose_offset,
    compute_pose_offset,
    make_lever_arm_jacobian,
)
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.synthetic import generate_cloud

SENSOR_POSE = make_rigid_transform(make_yaw_rotation(2.2), np.array([4.0, -2, 0.1]))


def get_stds(match):
    return np.diag(match["covariance"]) ** 0.5


def locate_in_own_submap(model, loaded_model, walls, submap_pose):
    """Return the first match of a scene with flat ground, queried with other points of its surfaces."""
    ground = np.random.default_rng(0).uniform((-30, -30, -1.7), (30, 30, -1.7), (20_000, 3))
    xyz, map = np.concatenate([walls, ground]), InMemoryMap(model, loaded_model)
    map.add_submap("scene", submap_pose, Cloud(xyz[::2]))
    return map.locate(Cloud(xyz[1::2]), LocateOptions(source="lidar")).matches[0]


def test_covariance_is_larger_for_visual_and_unregistered_matches(synthetic_map):
    xyz = transform_points(generate_cloud(seed=3).xyz, invert_pose(SENSOR_POSE))
    lidar, visual = (synthetic_map.locate(Cloud(xyz), LocateOptions(source=name)) for name in ("lidar", "visual"))
    for result in (lidar, visual):
        assert compute_match_mahalanobis(result, synthetic_map.submaps["3"][0] @ SENSOR_POSE) < CHI_SQUARED_95
        for covariance in (np.array(match["covariance"]) for match in result.matches):
            assert np.array_equal(covariance, covariance.T) and np.linalg.eigvalsh(covariance).min() > 0
    assert get_stds(lidar.matches[0])[:3].max() < 0.1
    assert np.all(get_stds(visual.matches[0]) > 1.5 * get_stds(lidar.matches[0]))
    assert get_stds(lidar.matches[-1])[:3].min() > 10


@pytest.mark.parametrize("yaw", [0, np.pi / 8])
def test_corridor_is_uncertain_along_its_axis_in_the_map(voloc_model, loaded_model, yaw):
    rng = np.random.default_rng(0)
    walls = np.concatenate([rng.uniform((-60, y, -1.7), (60, y, 1), (16_000, 3)) for y in (-6, 7)])
    submap_pose = make_rigid_transform(TO_Z_UP["-y"].T @ make_yaw_rotation(1.0))
    match = locate_in_own_submap(voloc_model, loaded_model, walls @ make_yaw_rotation(yaw).T, submap_pose)
    variances, axes = np.linalg.eigh(np.array(match["covariance"])[:3, :3])
    assert variances[2] > 1 and variances[1] < 0.2**2
    assert abs(axes[:, 2] @ submap_pose[:3, :3] @ make_yaw_rotation(yaw)[:, 0]) > 0.99


def test_round_wall_is_uncertain_in_yaw(voloc_model, loaded_model):
    angles, heights = np.random.default_rng(0).uniform((0, -1.7), (2 * np.pi, 1), (20_000, 2)).T
    walls = np.column_stack([15 * np.cos(angles), 15 * np.sin(angles), heights])
    roll, pitch, yaw = get_stds(locate_in_own_submap(voloc_model, loaded_model, walls, np.eye(4)))[3:]
    assert yaw > np.radians(10) and max(roll, pitch) < np.radians(1)


def test_lever_arm_jacobian_matches_a_finite_difference():
    offset, mount = 1e-6 * np.arange(1, 7), make_rigid_transform(make_yaw_rotation(1), np.array([5.0, -3, 2]))
    jacobian = make_lever_arm_jacobian(SENSOR_POSE[:3, :3] @ mount[:3, 3])
    expected = compute_pose_offset(apply_pose_offset(SENSOR_POSE, offset) @ mount, SENSOR_POSE @ mount)
    assert np.allclose(jacobian @ offset, expected, rtol=0, atol=1e-9)
