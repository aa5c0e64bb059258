"""Writes scans and their LiDAR poses in the forms that users' tools produce."""

import numpy as np
from scipy.spatial.transform import Rotation

from pointserve.geometry.poses import compute_pose_error
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation
from pointserve_placerec.mapping.conventions import CAMERA_AXES

EXTRINSIC = make_rigid_transform(CAMERA_AXES[:3, :3] @ make_yaw_rotation(0.01), np.array([-0.01, -0.05, -0.29]))
EXTRINSIC_TEXT = " ".join(map(str, EXTRINSIC[:3].ravel()))


def compute_stamps_ns(count):
    return 1_700_000_000_005_000_000 + 103_000_000 * np.arange(count)


def format_ros_names(count):
    return [f"{stamp // 10**9}.{stamp % 10**9}" for stamp in compute_stamps_ns(count)]


def format_matrices(poses):
    return np.array(poses)[:, :3].reshape(-1, 12)


def format_tum(poses, is_w_first=False):
    quaternions = np.roll(Rotation.from_matrix(poses[:, :3, :3]).as_quat(), is_w_first, axis=1)
    return np.column_stack([compute_stamps_ns(len(poses)) / 1e9, poses[:, :3, 3], quaternions])


def scale_positions(poses, factor):
    return np.array([make_rigid_transform(pose[:3, :3], pose[:3, 3] * factor) for pose in poses])


def transform_to_map(scans, poses):
    return [xyz @ pose[:3, :3].T + pose[:3, 3] for xyz, pose in zip(scans, poses, strict=True)]


def write_sequence(directory, scans, poses, rows=None, names=None, calibration=None):
    """Return the true pose by file name. `rows` are the numbers of poses.txt; a name of None omits that scan."""
    directory.mkdir(parents=True, exist_ok=True)
    names = names or [f"{index:06}" for index in range(len(scans))]
    for name, xyz in zip(names, scans, strict=True):
        if name:
            np.save(directory / f"{name}.npy", xyz)
    np.savetxt(directory / "poses.txt", format_matrices(poses) if rows is None else rows)
    if calibration:
        (directory / "calib.txt").write_text(calibration)
    return {f"{name}.npy": pose for name, pose in zip(names, poses, strict=True) if name}


def list_readable_variants(scans, poses):
    """Return `write_sequence`'s arguments for each form that has one correct reading."""
    count, camera_rows = len(scans), format_matrices(poses @ np.linalg.inv(EXTRINSIC))
    inverses = np.linalg.inv(poses)
    variants = {
        "documented": {},
        "unpadded_names": {"names": [f"scan_{index + 7}" for index in range(count)]},
        "ros_names": {"names": format_ros_names(count), "rows": format_tum(poses)},
        "ros_names_without_times": {"names": format_ros_names(count)},
        "ros_names_with_first_missing": {"names": [None, *format_ros_names(count)[1:]], "rows": format_tum(poses)},
        "from_one_with_last_missing": {"names": [*map(str, range(1, count)), None]},
        "from_zero_with_first_missing": {"names": [None, *map(str, range(1, count))]},
        "poses_one_line_late": {"rows": format_matrices([poses[0] @ inverses[1] @ poses[0], *poses[:-1]])},
        "reversed": {"rows": format_matrices(poses[::-1])},
        "w_first": {"rows": format_tum(poses, True)},
        "inverted": {"rows": format_matrices(inverses)},
        "centimetres": {"rows": format_matrices(scale_positions(poses, 100))},
        "column_major": {"rows": poses.transpose(0, 2, 1).reshape(-1, 16)},
        "column_major_3x4": {"rows": poses[:, :3].transpose(0, 2, 1).reshape(-1, 12)},
        "map_frame": {"scans": transform_to_map(scans, poses)},
        "map_frame_w_first": {"scans": transform_to_map(scans, poses), "rows": format_tum(poses, True)},
        "lidar_poses_with_tr": {"calibration": f"Tr: {EXTRINSIC_TEXT}\n"},
        "tr_after_bom": {"rows": camera_rows, "calibration": f"\ufeffTr: {EXTRINSIC_TEXT}\r\n"},
        "tr_velo_to_cam": {"rows": camera_rows, "calibration": f"Tr_velo_to_cam: {EXTRINSIC_TEXT}\n"},
    }
    return {name: {"scans": scans, "poses": poses} | arguments for name, arguments in variants.items()}


def list_unusable_variants(scans, poses):
    """Return `write_sequence`'s arguments for each form that must be rejected."""
    permutation = np.random.default_rng(0).permutation(len(poses))
    variants = {
        "missing_tr": {"rows": format_matrices(poses @ np.linalg.inv(EXTRINSIC)), "calibration": "\n"},
        "rotated_mount": {"rows": format_matrices(poses @ make_rigid_transform(make_yaw_rotation(np.pi / 2)))},
        "shuffled_poses": {"rows": format_matrices(poses[permutation])},
        "shuffled_scans": {"scans": [scans[index] for index in permutation]},
        "arbitrary_scale": {"rows": format_matrices(scale_positions(poses, 0.55))},
        "mirrored_poses": {"rows": format_matrices(np.diag([-1, 1, 1, 1]) @ poses @ np.diag([-1, 1, 1, 1]))},
    }
    return {name: {"scans": scans, "poses": poses} | arguments for name, arguments in variants.items()}


def compute_max_error(sequence, expected_poses):
    """Return the largest pose error, in metres or degrees."""
    return max(max(compute_pose_error(scan.pose, expected_poses[scan.path.name])) for scan in sequence.scans)
