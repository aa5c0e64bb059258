"""The conventions under which the values of a poses.txt can describe the scans' poses."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.trajectory import interpolate_poses
from pointserve.geometry.transforms import METRES_PER_UNIT, make_rigid_transform, make_yaw_rotation
from pointserve_placerec.mapping.pairing import Pairing

# From (forward, left, up) to (right, down, forward).
CAMERA_AXES = make_rigid_transform(np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]]))


class Extrinsics(NamedTuple):
    description: str
    matrix: Array  # from the LiDAR's frame to the frame that poses.txt describes
    is_calibrated: bool = True  # if not, only the axes are known, and the offset is not


class Convention(NamedTuple):
    pairing: Pairing
    layout: str
    matrices: Array  # (N, 4, 4): poses.txt under `layout`
    is_inverted: bool
    units: str
    extrinsics: Extrinsics
    deviation_count: int  # fields that differ from the default convention's

    def compute_poses(self, file_indices: Array | slice = slice(None)) -> Array:
        """Return the LiDAR's 4×4 pose in the map for each file; NaN for a file with no pose."""
        poses = interpolate_poses(self.matrices, self.pairing.rows[file_indices])
        poses[:, :3, 3] *= METRES_PER_UNIT[self.units]
        if self.is_inverted:
            poses = invert_poses(poses)
        result: Array = poses @ self.extrinsics.matrix
        return result

    def format_differences(self, default: "Convention") -> str:
        """Name the fields that differ from `default`."""
        pairs = zip(self._format_fields(), default._format_fields(), strict=True)
        return ", ".join(text for text, default_text in pairs if text != default_text)

    def _format_fields(self) -> tuple[str, ...]:
        return (
            self.pairing.description,
            self.layout or "the documented column order",
            "map-to-sensor poses" if self.is_inverted else "sensor-to-map poses",
            f"positions in {self.units}",
            self.extrinsics.description,
        )


def invert_poses(poses: Array) -> Array:
    """Invert (N, 4, 4) poses as general matrices, which rounds differently from `invert_pose`. NaN poses stay NaN."""
    result, is_finite = poses.copy(), np.isfinite(poses[:, 0, 0])
    result[is_finite] = np.linalg.inv(poses[is_finite])
    return result


def list_conventions(
    pairings: list[Pairing], layouts: dict[str, Array], lidar_to_camera: Array | None
) -> Iterator[Convention]:
    """Yield every combination. The first is the default: the first pairing and layout, in metres."""
    candidates = [Extrinsics("poses of the LiDAR", np.eye(4))]
    if lidar_to_camera is None:
        candidates.append(Extrinsics("poses of a camera (z forward, y down)", CAMERA_AXES, False))
    else:
        candidates.insert(0, Extrinsics("poses of the camera", lidar_to_camera))
    for degrees in (90, 180, -90):
        candidates.append(
            Extrinsics(
                f"poses of a frame rotated {degrees}° about z",
                make_rigid_transform(make_yaw_rotation(np.radians(degrees))),
                False,
            )
        )
    layout_names, unit_names = list(layouts), list(METRES_PER_UNIT)
    for indices in product(*map(range, (len(pairings), len(layouts), 2, len(METRES_PER_UNIT), len(candidates)))):
        pairing_index, layout_index, is_inverted, unit_index, extrinsics_index = indices
        name, deviation_count = layout_names[layout_index], sum(map(bool, indices))
        yield Convention(
            pairings[pairing_index],
            name,
            layouts[name],
            bool(is_inverted),
            unit_names[unit_index],
            candidates[extrinsics_index],
            deviation_count,
        )
