"""Interpolating and formatting the poses of a trajectory."""

from collections.abc import Iterable

import numpy as np

from pointserve.cloud import Array

TIME_TOLERANCE_S = 0.002  # within which a pose counts as simultaneous
MAX_INTERPOLATION_GAP_S = 0.25


def interpolate_poses(poses: Array, rows: Array) -> Array:
    """Return the (len(rows), 4, 4) poses at fractional `rows`. A NaN row gives a NaN pose."""
    from scipy.spatial.transform import Rotation  # slow to import, and every task's command imports this module

    lower = np.nan_to_num(rows).astype(int)
    result: Array = poses[lower]
    if (is_between := rows % 1 > 0).any():
        start, end, fraction = result[is_between], poses[lower[is_between] + 1], rows[is_between, None] % 1
        step = Rotation.from_matrix(start[:, :3, :3].transpose(0, 2, 1) @ end[:, :3, :3]).as_rotvec()
        result[is_between, :3, :3] = start[:, :3, :3] @ Rotation.from_rotvec(step * fraction).as_matrix()
        result[is_between, :3, 3] += (end - start)[:, :3, 3] * fraction
    result[np.isnan(rows)] = np.nan
    return result


def format_tum_trajectory(timed_poses: Iterable[tuple[float, Array]]) -> str:
    """Return a line of `time x y z qx qy qz qw` for each time in seconds and 4×4 pose."""
    from scipy.spatial.transform import Rotation

    lines = []
    for timestamp, pose in timed_poses:
        quaternion = Rotation.from_matrix(pose[:3, :3]).as_quat(canonical=True)
        values = [
            f"{timestamp:.6f}",
            *(f"{value:.6f}" for value in pose[:3, 3]),
            *(f"{value:.9f}" for value in quaternion),
        ]
        lines.append(" ".join(values) + "\n")
    return "".join(lines)
