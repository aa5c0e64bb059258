"""Finding revisited locations with the training-free descriptor, and verifying each by registration."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.poses import compute_pose_error, invert_pose
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation
from pointserve.odometry.registration import Prediction, RegistrationError, register_scan
from pointserve.odometry.scan import PreparedScan, sample_scan
from pointserve_placerec.mapping.pose_graph import Edge
from pointserve_placerec.preprocessing.ground import align_to_ground
from pointserve_placerec.preprocessing.query import extract_query_features
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.search.descriptor import compute_descriptor, estimate_wall_yaws
from pointserve_placerec.search.index import DescriptorIndex

MIN_LOOP_LENGTH_M = 60.0
MAX_OFFSET_M = 12.0  # between two sensor positions, beyond which the scans overlap too little
MAX_DRIFT_RATIO, DRIFT_MARGIN_M = 0.05, 3.0  # of the distance driven between the two
MAX_DRIFT_DEG_PER_M, DRIFT_MARGIN_DEG = 0.05, 10.0
MAX_VERIFIED_COUNT = 2  # candidates of one node
INITIAL_ERROR_M, INITIAL_YAW_ERROR_RAD = 2.0, np.radians(5)
MIN_INLIER_RATIO = 0.25
ROTATION_STD_RAD, TRANSLATION_STD_M = 0.002, 0.03


class Node(NamedTuple):
    """A scan in the pose graph."""

    segment: int  # a run of scans that odometry connects
    distance_m: float  # driven since the segment's start
    pose: Array  # by odometry, in the segment's frame


class LoopDetector:
    """Keeps each node's descriptor in memory, and a sample of its points in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.nodes: list[Node] = []
        self.closures: list[Edge] = []
        self._directory, self._index = directory, DescriptorIndex()
        self._unindexed: list[tuple[int, Array, bytes]] = []  # nodes that are too recent to close a loop

    def add_node(self, node: Node, xyz: Array, levelling: Array) -> None:
        """`xyz` is deskewed and in the sensor's frame, and `levelling` is the 4×4 rotation that makes its z up."""
        source, sample = len(self.nodes), sample_scan(xyz).xyz
        self.nodes.append(node)
        np.save(self._directory / f"{source}.npy", sample)
        while self._unindexed and self._measure_loop_length(self._unindexed[0][0], source) >= MIN_LOOP_LENGTH_M:
            target, frame, descriptor = self._unindexed.pop(0)
            self._index.put_submap(str(target), invert_pose(frame), descriptor)
        aligned = align_to_ground((sample @ levelling[:3, :3].T).astype(np.float32))
        non_ground, frame = aligned.get_non_ground_points(), aligned.frame @ levelling
        if not len(non_ground):
            return
        wall_yaws = estimate_wall_yaws(non_ground)[:3]
        descriptors = [compute_descriptor(non_ground, yaw) for yaw in wall_yaws]
        self._unindexed.append((source, frame, descriptors[0].tobytes()))
        query = extract_query_features(aligned, non_ground, wall_yaws, False)
        query["vectors"] = np.concatenate([descriptor["vector"] for descriptor in descriptors])
        hypotheses = [
            (int(candidate.id), candidate.pose @ make_rigid_transform(make_yaw_rotation(yaw), np.r_[x, y, 0]) @ frame)
            for candidate in self._index.find_candidates(query, LocateOptions())
            for yaw, x, y in candidate.initial_poses
            if np.isfinite(yaw)
        ]
        plausible = [(target, pose) for target, pose in hypotheses if self._is_plausible(target, source, pose)]
        for target, pose in plausible[:MAX_VERIFIED_COUNT]:
            if closure := self._verify_closure(target, source, pose):
                self.closures.append(closure)

    def _measure_loop_length(self, target: int, source: int) -> float:
        earlier, later = self.nodes[target], self.nodes[source]
        return later.distance_m - earlier.distance_m if earlier.segment == later.segment else np.inf

    def _is_plausible(self, target: int, source: int, pose: Array) -> bool:
        """Whether odometry could have drifted from `pose`, which rules out a similar street elsewhere."""
        length_m = self._measure_loop_length(target, source)
        drift_m, drift_deg = compute_pose_error(self.nodes[target].pose @ pose, self.nodes[source].pose)
        return bool(
            np.linalg.norm(pose[:3, 3]) <= MAX_OFFSET_M
            and drift_m <= DRIFT_MARGIN_M + MAX_DRIFT_RATIO * length_m
            and drift_deg <= DRIFT_MARGIN_DEG + MAX_DRIFT_DEG_PER_M * length_m
        )

    def _verify_closure(self, target: int, source: int, pose: Array) -> Edge | None:
        samples = [sample_scan(np.load(self._directory / f"{index}.npy")) for index in (target, source)]
        earlier, later = (PreparedScan(sample, samples[0].voxel_size) for sample in samples)
        prediction = Prediction(pose, INITIAL_ERROR_M, INITIAL_YAW_ERROR_RAD)
        try:
            pose, support = register_scan(later, earlier.surfel_map, earlier, np.eye(4), prediction)
        except RegistrationError:
            return None
        if support.inlier_ratio < MIN_INLIER_RATIO or not self._is_plausible(target, source, pose):
            return None
        return Edge(target, source, pose, ROTATION_STD_RAD, TRANSLATION_STD_M)
