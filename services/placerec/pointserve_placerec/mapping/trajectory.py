"""Estimating a recording's poses from its scans: odometry, loop closures and pose-graph optimisation."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput
from pointserve.formats.sequences import RecordedFrame
from pointserve.geometry.poses import compute_pose_error, invert_pose
from pointserve.geometry.trajectory import interpolate_poses
from pointserve.geometry.transforms import make_rigid_transform
from pointserve.odometry.scan import select_evenly
from pointserve_placerec.mapping.loop_closure import LoopDetector, Node
from pointserve_placerec.mapping.pose_graph import Edge, optimize_poses
from pointserve_placerec.mapping.segments import SkippedScan, TimedPoints, TrackedScan, track_frames
from pointserve_placerec.preprocessing.orientation import compute_levelling, estimate_up_direction, find_nearest_axis

NODE_SPACING_M = 10.0
ODOMETRY_STDS = 0.004, 0.15  # radians and metres, between two nodes
MAX_JOIN_DISAGREEMENT_M, MAX_JOIN_DISAGREEMENT_DEG = 1.0, 2.0


@dataclass(frozen=True)
class EstimatedTrajectory:
    segments: list[list[TrackedScan]]  # those that connect to the first, with poses in the first scan's frame
    detached_segments: list[list[TrackedScan]]  # the others, each in its own frame
    skipped: list[SkippedScan]
    closure_count: int
    up: Array  # unit vector in the first scan's frame

    @property
    def scans(self) -> list[TrackedScan]:
        return [scan for segment in self.segments for scan in segment]


def estimate_trajectory(frames: Iterable[RecordedFrame]) -> EstimatedTrajectory:
    skipped: list[SkippedScan] = []
    with TemporaryDirectory(prefix="pointserve-") as directory:
        graph = _GraphBuilder(LoopDetector(Path(directory)))
        for scan, points in track_frames(frames, skipped):
            graph.add_scan(scan, points)
        if not graph.segments:
            cause = f"; {skipped[0].name}: {skipped[0].reason}" if skipped else ""
            raise InvalidInput(f"the drive has no poses, and odometry cannot register any two of its scans{cause}")
        graph.finish_segment()
    nodes = graph.detector.nodes
    origins, closures = _join_segments(nodes, graph.detector.closures)
    node_poses, closure_count = _optimize_nodes(nodes, origins, closures)
    segments = []
    for segment_index, scans in enumerate(graph.segments):
        if segment_index in origins:
            indices = [index for index, node in enumerate(nodes) if node.segment == segment_index]
            corrections = np.array([node_poses[index] @ invert_pose(nodes[index].pose) for index in indices])
            segments.append(_correct_poses(scans, [graph.node_frame_indices[index] for index in indices], corrections))
    detached_segments = [scans for index, scans in enumerate(graph.segments) if index not in origins]
    return EstimatedTrajectory(segments, detached_segments, skipped, closure_count, graph.levelling[2, :3])


class _GraphBuilder:
    """Makes a node of each segment's first and last scans, and of one every NODE_SPACING_M."""

    def __init__(self, detector: LoopDetector) -> None:
        self.detector, self.levelling = detector, np.eye(4)
        self.segments: list[list[TrackedScan]] = []
        self.node_frame_indices: list[int] = []
        self._latest: tuple[TrackedScan, TimedPoints] | None = None  # if it is not a node

    def add_scan(self, scan: TrackedScan, points: TimedPoints) -> None:
        if (
            not self.segments
            and (up := estimate_up_direction(points.xyz[select_evenly(len(points.xyz), 8000)])) is not None
        ):
            self.levelling = make_rigid_transform(compute_levelling(up, find_nearest_axis(up)))
        if not self.segments or scan.gap_reason:
            self.finish_segment()
            self.segments.append([])
        self.segments[-1].append(scan)
        self._latest = scan, points
        if len(self.segments[-1]) == 1 or self._measure_distance(scan) >= NODE_SPACING_M:
            self._add_node(scan, points)

    def finish_segment(self) -> None:
        if self._latest:
            self._add_node(*self._latest)

    def _measure_distance(self, scan: TrackedScan) -> float:
        return compute_pose_error(scan.pose, self.detector.nodes[-1].pose)[0]

    def _add_node(self, scan: TrackedScan, points: TimedPoints) -> None:
        is_first = len(self.segments[-1]) == 1
        distance_m = 0.0 if is_first else self.detector.nodes[-1].distance_m + self._measure_distance(scan)
        node = Node(len(self.segments) - 1, distance_m, scan.pose)
        self.detector.add_node(node, points.deskew_points(scan.velocity), self.levelling)
        self.node_frame_indices.append(scan.frame_index)
        self._latest = None


def _join_segments(nodes: list[Node], closures: list[Edge]) -> tuple[dict[int, Array], list[Edge]]:
    """Return the origin of each segment that connects to the first, and the closures among those segments.

    No odometry checks a closure between segments, so a join needs two that agree and share no node.
    """
    origins = {0: np.eye(4)}
    while True:
        links: dict[int, list[tuple[Edge, int, Array]]] = {}  # by segment: a closure, its node there, and the origin
        for edge in closures:
            for known, new, pose in (edge[:3], (edge.source, edge.target, invert_pose(edge.pose))):
                if nodes[known].segment in origins and nodes[new].segment not in origins:
                    origin = origins[nodes[known].segment] @ nodes[known].pose @ pose @ invert_pose(nodes[new].pose)
                    links.setdefault(nodes[new].segment, []).append((edge, new, origin))
        joins = (
            (segment, origin)
            for segment, candidates in links.items()
            for (edge, index, origin), (other_edge, _, other_origin) in combinations(candidates, 2)
            if not {*edge[:2]} & {*other_edge[:2]}
            and _is_same_pose(origin @ nodes[index].pose, other_origin @ nodes[index].pose)
        )
        if not (join := next(joins, None)):
            return origins, [edge for edge in closures if all(nodes[index].segment in origins for index in edge[:2])]
        origins[join[0]] = join[1]


def _is_same_pose(pose: Array, other: Array) -> bool:
    distance_m, angle_deg = compute_pose_error(pose, other)
    return distance_m <= MAX_JOIN_DISAGREEMENT_M and angle_deg <= MAX_JOIN_DISAGREEMENT_DEG


def _optimize_nodes(nodes: list[Node], origins: dict[int, Array], closures: list[Edge]) -> tuple[dict[int, Array], int]:
    """Return the poses of the nodes in the segments of `origins`, by node index, and the accepted closure count."""
    joined = {index: node for index, node in enumerate(nodes) if node.segment in origins}
    rows = {index: row for row, index in enumerate(joined)}
    odometry = [
        Edge(row, row + 1, invert_pose(node.pose) @ successor.pose, *ODOMETRY_STDS)
        for row, (node, successor) in enumerate(pairwise(joined.values()))
        if node.segment == successor.segment
    ]
    poses, accepted = optimize_poses(
        np.array([origins[node.segment] @ node.pose for node in joined.values()]),
        odometry,
        [edge._replace(target=rows[edge.target], source=rows[edge.source]) for edge in closures],
    )
    return dict(zip(joined, poses, strict=True)), len(accepted)


def _correct_poses(scans: list[TrackedScan], node_frame_indices: list[int], corrections: Array) -> list[TrackedScan]:
    """Interpolate each scan's pose between those that the corrections of its two nodes give."""
    poses = np.array([scan.pose for scan in scans])
    positions = np.interp([scan.frame_index for scan in scans], node_frame_indices, np.arange(len(corrections)))
    alternatives = np.stack([corrections[bound(positions).astype(int)] @ poses for bound in (np.floor, np.ceil)], 1)
    poses = interpolate_poses(alternatives.reshape(-1, 4, 4), 2 * np.arange(len(scans)) + positions % 1)
    return [scan._replace(pose=pose) for scan, pose in zip(scans, poses, strict=True)]
