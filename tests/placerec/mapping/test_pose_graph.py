import numpy as np

from pointserve.geometry.poses import invert_pose
from pointserve.odometry.motion import convert_twist_to_transform
from pointserve.synthetic.drive import SyntheticDrive
from pointserve_placerec.mapping.pose_graph import Edge, optimize_poses

EXPECTED = SyntheticDrive(1000, is_closed=True).compute_poses(np.arange(104.0))


def simulate_odometry():
    """Return poses and edges with a bias in pitch, yaw and scale."""
    bias, poses, edges = convert_twist_to_transform(np.array([0, 3e-4, 8e-4, 0.03, 0, 0])), [EXPECTED[0]], []
    for index in range(len(EXPECTED) - 1):
        edges.append(Edge(index, index + 1, invert_pose(EXPECTED[index]) @ EXPECTED[index + 1] @ bias, 0.004, 0.15))
        poses.append(poses[-1] @ edges[-1].pose)
    return np.array(poses), edges


def measure_max_error(poses):
    return np.linalg.norm((poses - EXPECTED)[:, :3, 3], axis=1).max()


def test_closures_remove_drift_and_a_false_one_is_rejected():
    poses, odometry = simulate_odometry()
    closures = [Edge(i, 100 + i, invert_pose(EXPECTED[i]) @ EXPECTED[100 + i], 0.002, 0.03) for i in range(3)]
    optimized, accepted = optimize_poses(poses, odometry, [Edge(20, 45, np.eye(4), 0.002, 0.03), *closures])
    assert [edge.target for edge in accepted] == [0, 1, 2]
    assert measure_max_error(optimized) < measure_max_error(poses) / 5
    np.testing.assert_array_equal(optimized[0], poses[0])


def test_a_lone_false_closure_changes_nothing():
    poses, odometry = simulate_odometry()
    wrong_pose = invert_pose(EXPECTED[10]) @ EXPECTED[22]
    optimized, accepted = optimize_poses(poses, odometry, [Edge(10, 20, wrong_pose, 0.002, 0.03)])
    assert not accepted and np.array_equal(optimized, poses)
