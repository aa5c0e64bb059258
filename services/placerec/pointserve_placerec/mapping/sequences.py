"""Sequences of posed scans on disk, and their division into submaps."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from pointserve.cloud import Array
from pointserve.datasets.base import require_cloud_files
from pointserve.errors import InvalidInput, NotFound
from pointserve.formats.ordering import list_images, sort_naturally
from pointserve.formats.timestamps import read_timestamps
from pointserve.geometry.poses import invert_pose
from pointserve.geometry.transforms import make_rigid_transform, transform_points
from pointserve.geometry.voxel_grid import voxel_downsample
from pointserve_placerec.compressor.config import INPUT_VOXEL_M
from pointserve_placerec.mapping.conventions import CAMERA_AXES
from pointserve_placerec.mapping.pairing import list_pairings
from pointserve_placerec.mapping.parsers import read_calibration, read_positions, read_trajectory
from pointserve_placerec.mapping.scan_alignment import VEHICLE_RADIUS_M, read_metric_scan
from pointserve_placerec.mapping.validation import resolve_poses
from pointserve_placerec.preprocessing.orientation import MAX_UPRIGHT_TILT_DEG, compute_levelling, find_nearest_axis

logger = logging.getLogger(__name__)

SUBMAP_SPACING_M, SUBMAP_RADIUS_M = 10.0, 40.0


class PosedScan(NamedTuple):
    path: Path
    pose: Array  # 4×4: the sensor in the map
    is_in_map_frame: bool = False  # whether the file's points are already transformed by `pose`

    def read_points(self) -> Array:
        """Return the finite points in the sensor's frame, in metres."""
        xyz = read_metric_scan(self.path).xyz
        return transform_points(xyz, invert_pose(self.pose) if self.is_in_map_frame else np.eye(3))


class SubmapSpec(NamedTuple):
    """The pose and scans of a submap whose points have not been read yet."""

    id: str
    pose: Array
    scans: list[PosedScan]

    def read_points(self, radius_m: float = SUBMAP_RADIUS_M) -> Array:
        """Return the merged, voxel-downsampled points within `radius_m`, in the submap's frame."""
        scans = ((scan.read_points(), invert_pose(self.pose) @ scan.pose) for scan in self.scans)
        return merge_scans(scans, len(self.scans) > 1, radius_m)


def merge_scans(
    scans: Iterable[tuple[Array, Array]], excludes_vehicle: bool, radius_m: float = SUBMAP_RADIUS_M
) -> Array:
    """Each of `scans` is points in the sensor's frame, and the sensor's pose in the submap."""
    parts = []
    for points, pose in scans:
        xyz = transform_points(points, pose)
        ranges = np.hypot(xyz[:, 0] - pose[0, 3], xyz[:, 1] - pose[1, 3])
        is_kept = np.isfinite(xyz[:, 2]) & (ranges > (VEHICLE_RADIUS_M if excludes_vehicle else 0))
        parts.append(xyz[is_kept & (np.hypot(xyz[:, 0], xyz[:, 1]) < radius_m)])
    return voxel_downsample(np.concatenate(parts), INPUT_VOXEL_M)


@dataclass(frozen=True)
class ScanSequence:
    name: str
    scans: list[PosedScan]
    is_premerged: bool = False  # each file is already a submap, and only its position is known
    frames: list[PosedScan] = field(default_factory=list)
    intrinsics: tuple[float, ...] = ()
    up: Array | None = None  # unit vector in the map

    def iter_submaps(
        self, spacing: float = SUBMAP_SPACING_M, scans: Sequence[PosedScan] | None = None
    ) -> Iterator[SubmapSpec]:
        """Yield a submap every `spacing` metres, of the scans within that distance before and after it."""
        scans = self.scans if scans is None else scans
        if self.is_premerged:
            yield from (SubmapSpec(f"{self.name}-{scan.path.stem}", scan.pose, [scan]) for scan in scans)
            return
        # Drop the redundant scans of a stationary vehicle.
        scans = subsample_by_distance(scans, spacing / 20)
        positions = np.array([scan.pose[:3, 3] for scan in scans])
        centre_paths = {scan.path for scan in subsample_by_distance(scans, spacing)}
        for i in (i for i, scan in enumerate(scans) if scan.path in centre_paths):
            first = last = i
            while first and np.linalg.norm(positions[first - 1] - positions[i]) < spacing:
                first -= 1
            while last + 1 < len(scans) and np.linalg.norm(positions[last + 1] - positions[i]) < spacing:
                last += 1
            yield SubmapSpec(
                f"{self.name}-{scans[i].path.stem}",
                compute_level_pose(scans[i].pose, self.up),
                list(scans[first : last + 1]),
            )

    def compute_submap_poses(self) -> dict[str, Array]:
        """Return, by scan name, the pose that a submap centred on that scan has."""
        return {scan.path.stem: compute_level_pose(scan.pose, self.up) for scan in self.scans}

    def list_timed_poses(self) -> list[tuple[float, Array]]:
        timestamps = read_timestamps([scan.path for scan in self.scans])
        return list(zip(timestamps, (scan.pose for scan in self.scans), strict=True))


def compute_level_pose(pose: Array, map_up: Array | None) -> Array:
    """Return the pose of a submap whose z is up, for a sensor at `pose` that may be tilted or inverted."""
    if map_up is None or (up := map_up @ pose[:3, :3])[2] > np.cos(np.radians(MAX_UPRIGHT_TILT_DEG)):
        return pose
    levelled: Array = pose @ make_rigid_transform(compute_levelling(up / np.linalg.norm(up), find_nearest_axis(up)).T)
    return levelled


class _Posed(Protocol):
    @property
    def pose(self) -> Array: ...


def subsample_by_distance[T: _Posed](scans: Sequence[T], min_distance_m: float) -> list[T]:
    selected = list(scans[:1])
    for scan in scans[1:]:
        if np.linalg.norm(scan.pose[:3, 3] - selected[-1].pose[:3, 3]) >= min_distance_m:
            selected.append(scan)
    return selected


def is_sequence_directory(directory: Path) -> bool:
    return (directory / "poses.txt").is_file() or (directory / "positions.csv").is_file()


def has_poses(root: Path) -> bool:
    """Whether `root` is a sequence with poses, or holds one where `find_sequences` looks."""
    return any(map(is_sequence_directory, [root, *root.glob("*/"), *root.glob("sequences/*/")]))


def find_sequences(root: Path, split: str | None = None) -> list[ScanSequence]:
    """Open the sequence at `root`, or those in `root` or `root`/sequences. `split` is comma-separated names."""
    if is_sequence_directory(root) or not root.is_dir():
        return [open_sequence(root)]
    root = root / "sequences" if (root / "sequences").is_dir() else root
    directories = (
        [root / name.strip() for name in split.split(",")]
        if split
        else sorted(filter(is_sequence_directory, root.iterdir()))
    )
    return [open_sequence(directory) for directory in directories or [root]]


def open_sequence(directory: Path) -> ScanSequence:
    if not directory.is_dir():
        raise NotFound(f"there is no directory at {directory}")
    if not is_sequence_directory(directory):
        raise InvalidInput(f"{directory} has no poses.txt or positions.csv; a sequence needs a pose for each scan")
    try:
        if (directory / "poses.txt").is_file():
            return _read_posed_sequence(directory)
        return ScanSequence(directory.resolve().name, _read_premerged_scans(directory), is_premerged=True)
    except (ValueError, InvalidInput) as error:
        raise InvalidInput(f"the poses or calibration of {directory} cannot be used: {error}") from None


def _read_posed_sequence(directory: Path) -> ScanSequence:
    trajectory, calibration = read_trajectory(directory / "poses.txt"), read_calibration(directory / "calib.txt")
    paths = sort_naturally(
        require_cloud_files(directory / "velodyne" if (directory / "velodyne").is_dir() else directory)
    )
    poses, is_in_map_frame, convention, description, up = resolve_poses(paths, trajectory, calibration.lidar_to_camera)
    name, scans = directory.resolve().name, _make_posed_scans(paths, poses, is_in_map_frame)
    if description:
        logger.warning("warning: %s was read with %s, which the scans fit", directory, description)
    if len(scans) < len(paths):
        logger.warning("warning: %d scans of %s have no pose and are skipped", len(paths) - len(scans), directory)
    for camera, matrix in sorted(calibration.projections.items()):
        if calibration.lidar_to_camera is not None and (images := list_images(directory / f"image_{camera}")):
            pairings = list_pairings(images, len(convention.matrices), trajectory.times)
            pairing = next(
                (candidate for candidate in pairings if candidate.description == convention.pairing.description),
                pairings[0],
            )
            camera_offset = make_rigid_transform(np.eye(3), -np.linalg.solve(matrix[:, :3], matrix[:, 3])) @ CAMERA_AXES
            poses = (
                convention._replace(pairing=pairing).compute_poses()
                @ invert_pose(calibration.lidar_to_camera)
                @ camera_offset
            )
            intrinsics = tuple(matrix[[0, 1, 0, 1], [0, 1, 2, 2]].tolist())
            return ScanSequence(name, scans, False, _make_posed_scans(images, poses), intrinsics, up)
    return ScanSequence(name, scans, up=up)


def _make_posed_scans(paths: list[Path], poses: Array, is_in_map_frame: bool = False) -> list[PosedScan]:
    return [PosedScan(path, pose, is_in_map_frame) for path, pose in zip(paths, poses, strict=True) if pose[3, 3] > 0]


def _read_premerged_scans(directory: Path) -> list[PosedScan]:
    positions, scans = read_positions(directory / "positions.csv"), []
    for path in sort_naturally(require_cloud_files(directory)):
        if (position := positions.get(path.name, positions.get(path.stem))) is None:
            raise ValueError(f"positions.csv has no row for {path.name}")
        scans.append(PosedScan(path, make_rigid_transform(np.eye(3), position)))
    return scans
