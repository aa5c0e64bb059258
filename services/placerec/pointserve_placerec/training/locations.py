"""The views of each training location, encoded once for the aggregator's training."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from pointserve.cloud import Array
from pointserve.errors import InvalidInput
from pointserve.geometry.poses import invert_pose
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation, transform_points
from pointserve.geometry.voxel_grid import voxel_downsample
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_placerec.aggregator.inputs import select_non_ground_codes
from pointserve_placerec.compressor.codes import Codes
from pointserve_placerec.compressor.config import INPUT_VOXEL_M
from pointserve_placerec.compressor.inputs import build_encoder_inputs
from pointserve_placerec.compressor.network import CompressorNetwork
from pointserve_placerec.evaluation.split import CLIP_FRAME_COUNT
from pointserve_placerec.mapping.sequences import SUBMAP_SPACING_M, ScanSequence, SubmapSpec
from pointserve_placerec.preprocessing.bev import rotate_xy
from pointserve_placerec.preprocessing.ground import MAX_GROUND_HEIGHT_M, align_to_ground
from pointserve_placerec.search.descriptor import estimate_wall_yaws
from pointserve_placerec.visual_odometry.densify import clean_and_densify
from pointserve_placerec.visual_odometry.odometry import reconstruct_clip

TOTAL_VIEW_COUNT = 300  # over all locations, but at least one of each type per location
SIMULATED_POINT_COUNT = 5000


class TrainingLocation(NamedTuple):
    """Each view is an output of `select_non_ground_codes`, in the submap's frame."""

    sequence_name: str
    position: Array
    wall_yaw: float
    submaps: list[Array]
    scans: list[Array]
    visual: list[Array]


def iter_training_locations(
    submap_specs: list[tuple[ScanSequence, SubmapSpec]], network: CompressorNetwork, seed: int
) -> Iterator[TrainingLocation]:
    rng, view_count = np.random.default_rng(seed), max(1, TOTAL_VIEW_COUNT // (3 * len(submap_specs)))

    def encode_view(xyz: Array, is_sparse: bool = False) -> Array:
        """Encode `xyz` at a random yaw, since the features are not rotation-invariant."""
        angle = rng.uniform(0, 2 * np.pi)
        xyz = transform_points(xyz, make_yaw_rotation(angle))
        positions, inputs = build_encoder_inputs(voxel_downsample(xyz, INPUT_VOXEL_M), network.config)
        with torch.no_grad():
            tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
            features = network.cpu().eval().encoder(tensors)["features"]
        if levels := network.config.levels:
            features = (features * levels).round() / levels
        return rotate_xy(
            select_non_ground_codes(Codes(positions, features.numpy()), align_to_ground(xyz, is_sparse=is_sparse)),
            -angle,
        )

    for sequence, spec in submap_specs:
        submap, reconstructed = spec.read_points(), _reconstruct_visual_cloud(sequence, spec)
        scans = [spec.scans[i] for i in rng.integers(len(spec.scans), size=view_count)]
        clouds = [spec._replace(scans=[scan]).read_points() for scan in scans]
        visual = [
            _simulate_visual_cloud(submap, rng) if reconstructed is None or i % 2 else reconstructed
            for i in range(view_count)
        ]
        yield TrainingLocation(
            sequence.name,
            spec.pose[:3, 3],
            estimate_wall_yaws(align_to_ground(submap).get_non_ground_points())[0],
            [encode_view(submap) for _ in range(view_count)],
            [encode_view(cloud) for cloud in clouds],
            [encode_view(cloud, is_sparse=True) for cloud in visual],
        )


def _reconstruct_visual_cloud(sequence: ScanSequence, spec: SubmapSpec) -> Array | None:
    """Run odometry on the clip that ends nearest the submap's centre. Return None if there is none, or it fails."""
    distances = [np.linalg.norm(frame.pose[:3, 3] - spec.pose[:3, 3]) for frame in sequence.frames]
    if distances and min(distances) < SUBMAP_SPACING_M:
        frames = sequence.frames[max(int(np.argmin(distances)) + 1 - CLIP_FRAME_COUNT, 0) :][:CLIP_FRAME_COUNT]
        images, poses = [frame.path.read_bytes() for frame in frames], np.array([frame.pose for frame in frames])
        with suppress(InvalidInput):  # the vehicle may have been stationary
            points = reconstruct_clip(images, sequence.intrinsics, None, poses, RequestContext(), ComputePool()).points
            return transform_points(clean_and_densify(points), invert_pose(spec.pose) @ frames[-1].pose)
    return None


def _simulate_visual_cloud(submap: Array, rng: np.random.Generator) -> Array:
    """Sample a sparse, noisy strip along the road, clustered as a camera's features are."""
    local = transform_points(submap, make_rigid_transform(make_yaw_rotation(float(rng.choice([0, np.pi])))))
    visible = submap[(local[:, 0] > rng.uniform(-25, -5)) & (np.abs(local[:, 1]) < rng.uniform(12, 25))]
    visible = visible if len(visible) else submap
    density_noise = np.sin(visible @ rng.normal(0, 0.7, (3, 4))).sum(axis=1)
    weights = np.exp(density_noise) * np.where(align_to_ground(visible).heights > MAX_GROUND_HEIGHT_M, 4, 1)
    points = visible[rng.choice(len(visible), SIMULATED_POINT_COUNT, p=weights / weights.sum())]
    return clean_and_densify(points + rng.normal(0, 0.12, points.shape))
