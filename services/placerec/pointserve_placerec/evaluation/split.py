"""Splits posed sequences into a map and held-out queries."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.geometry.poses import invert_pose
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation, transform_points
from pointserve_placerec.mapping.sequences import SUBMAP_SPACING_M, PosedScan, ScanSequence, SubmapSpec
from pointserve_placerec.schemas import LocateOptions

QUERY_STRIDE = 3  # one scan in this many is a query
CLIP_FRAME_COUNT, CLIP_STRIDE = 20, 5  # frames
CAMERA_HEIGHT_M = 1.65  # KITTI's, the only supported layout with images
MAX_QUERY_COUNT = 200  # per query type and sequence
SEQUENCE_OFFSET_M = 1e5  # separates the sequences in one map, since each may have its own origin


class EvaluationQuery(NamedTuple):
    query_type: str  # "scans" or "clips"
    sequence_name: str
    cloud: Cloud
    options: LocateOptions
    pose: Array  # the ground truth, 4×4


def get_sequence_origin(sequences: list[ScanSequence], sequence: ScanSequence) -> Array:
    """Return the 4×4 transform from the sequence's frame to the map's."""
    index = [other.name for other in sequences].index(sequence.name)
    return make_rigid_transform(np.eye(3), np.array([0 if sequence.is_premerged else SEQUENCE_OFFSET_M * index, 0, 0]))


def iter_map_submaps(sequences: list[ScanSequence]) -> Iterator[tuple[ScanSequence, SubmapSpec]]:
    """Yield submaps that exclude the query scans. Of premerged sequences, the last one is the map."""
    for sequence in sequences[-1:] if sequences[0].is_premerged else sequences:
        scans = [scan for i, scan in enumerate(sequence.scans) if sequence.is_premerged or i % QUERY_STRIDE != 1]
        yield from ((sequence, submap) for submap in sequence.iter_submaps(scans=scans))


def iter_queries(sequences: list[ScanSequence], options: LocateOptions) -> Iterator[EvaluationQuery]:
    """Yield each sequence's query scans, rotated by a random yaw, and then its camera clips."""
    rng = np.random.default_rng(0)
    for sequence in sequences[:-1] if sequences[0].is_premerged else sequences:
        origin = get_sequence_origin(sequences, sequence)
        scans = sequence.scans if sequence.is_premerged else _select_query_scans(sequence.scans)
        for scan in scans[:: 1 + len(scans) // MAX_QUERY_COUNT]:
            rotation = make_rigid_transform(make_yaw_rotation(rng.uniform(0, 2 * np.pi)))
            cloud = Cloud(transform_points(scan.read_points(), rotation))
            yield EvaluationQuery("scans", sequence.name, cloud, options, origin @ scan.pose @ invert_pose(rotation))
        clip_options = options.model_copy(update={"intrinsics": sequence.intrinsics, "camera_height": CAMERA_HEIGHT_M})
        clip_ends = range(CLIP_FRAME_COUNT, len(sequence.frames) + 1, CLIP_STRIDE)
        for end in clip_ends[:: 1 + len(clip_ends) // MAX_QUERY_COUNT]:
            frames = sequence.frames[end - CLIP_FRAME_COUNT : end]
            cloud = Cloud.from_images([frame.path.read_bytes() for frame in frames])
            yield EvaluationQuery("clips", sequence.name, cloud, clip_options, origin @ frames[-1].pose)


def _select_query_scans(scans: list[PosedScan]) -> list[PosedScan]:
    """Return the held-out scans that are close enough to a mapped scan for the map to cover them."""
    mapped_positions = np.array([scan.pose[:3, 3] for i, scan in enumerate(scans) if i % QUERY_STRIDE != 1])
    return [
        scan
        for scan in scans[1::QUERY_STRIDE]
        if np.linalg.norm(mapped_positions - scan.pose[:3, 3], axis=1).min() < 2.5 * SUBMAP_SPACING_M
    ]
