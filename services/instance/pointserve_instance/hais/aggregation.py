"""Hierarchical aggregation: from points shifted to their predicted instance centres, to disjoint proposals."""

from functools import reduce

import numpy as np
from scipy.spatial import cKDTree

from pointserve.cloud import Array
from pointserve.geometry.planes import split_batches
from pointserve.geometry.voxel_grid import compute_group_means, group_indices, voxelize
from pointserve.runtime.compute_pool import ComputePool
from pointserve.sparse.sorted_kernel_maps import build_neighbour_table
from pointserve.task import RequestContext
from pointserve_instance.hais.clustering import ClusteringEngine, find_connected_components
from pointserve_instance.hais.config import ClassStatistics, ModelConfig, NetworkConfig
from pointserve_instance.hais.inputs import Proposals

MIN_PRIMARY_FRACTION, MIN_PROPOSAL_FRACTION = 0.3, 0.05  # of a class's mean instance point count
VOTING_VOXEL_SIZE_M = 0.12  # votes are summed over a voxel and its 26 neighbours


def aggregate_proposals(
    shifted_xyz: Array,
    labels: Array,
    config: ModelConfig,
    context: RequestContext | None = None,
    pool: ComputePool | None = None,
    engine: ClusteringEngine | None = None,
) -> tuple[Proposals, Array]:
    """Return the proposals and the class of each."""
    proposal_ids, classes = np.full(len(shifted_xyz), -1, np.int32), list[int]()
    context = context or RequestContext()
    component_ids = None
    if engine:
        with context.time_stage("aggregate"):
            component_ids = engine.find_class_components(shifted_xyz, labels, config.size.radius)
    indices_by_class, starts = group_indices(labels, len(config.usual))
    for label, statistics in enumerate(config.usual):
        if statistics and len(indices := indices_by_class[starts[label] : starts[label + 1]]):
            with context.time_stage("aggregate"):
                class_xyz = shifted_xyz.take(indices, axis=0)
                if component_ids is None:
                    set_ids, _ = find_connected_components(class_xyz, config.size.radius, pool)
                else:
                    set_ids = component_ids.take(indices)
                    set_ids -= set_ids.min()
                local_ids, proposal_count = _aggregate_class(class_xyz, set_ids, statistics, config.size)
            proposal_ids[indices] = np.where(local_ids < 0, -1, local_ids + len(classes))
            classes += [label] * proposal_count
    return Proposals(*group_indices(proposal_ids, len(classes))), np.array(classes, int)


def vote_labels_by_centre(
    shifted_xyz: Array, labels: Array, confidence: Array, context: RequestContext | None = None
) -> Array:
    """Give points with nearby predicted centres their confidence-weighted majority label.

    Otherwise an instance whose class is uncertain would be split between classes.
    """
    context, class_count = context or RequestContext(), int(labels.max(initial=0)) + 1
    with context.time_stage("aggregate"):
        voxels = voxelize(shifted_xyz, VOTING_VOXEL_SIZE_M)
    with context.time_stage("aggregate"):
        # The extra row is the target of index -1, which marks an absent neighbour.
        votes = np.zeros((len(voxels) + 1, class_count), np.float32)
        flat_indices = voxels.inverse_indices.astype(int) * class_count + labels
        np.add.at(votes.reshape(-1), flat_indices, confidence.astype(np.float32, copy=False))
        neighbours, voxel_labels = build_neighbour_table(voxels.keys), np.empty(len(voxels), np.int64)
    for batch in split_batches(len(voxels)):
        with context.time_stage("aggregate"):
            vote_sums = reduce(np.add, (votes.take(indices[batch], axis=0) for indices in neighbours))
            voxel_labels[batch] = vote_sums.argmax(axis=1)
    return voxel_labels.take(voxels.inverse_indices)


def _aggregate_class(
    shifted_xyz: Array, set_ids: Array, statistics: ClassStatistics, network_config: NetworkConfig
) -> tuple[Array, int]:
    """Return each point's proposal id or -1, and the proposal count.

    A fragment is merged into the nearest primary if it is within that primary's bandwidth, and otherwise stays
    separate.
    """
    sizes = np.bincount(set_ids)
    set_count = len(sizes)
    centres = compute_group_means(shifted_xyz, set_ids, set_count)
    is_primary, target_sets = sizes >= MIN_PRIMARY_FRACTION * statistics.point_count, np.arange(set_count)
    primaries, fragments = np.flatnonzero(is_primary), np.flatnonzero(~is_primary)
    if len(primaries):
        distances, nearest_primaries = cKDTree(centres[primaries]).query(centres[fragments])
        bandwidth = np.maximum(network_config.voxel / 2 * np.sqrt(sizes[primaries]), statistics.radius_m)
        is_absorbed = distances < bandwidth[nearest_primaries]
        target_sets[fragments] = np.where(is_absorbed, primaries[nearest_primaries], fragments)
    min_point_count = max(MIN_PROPOSAL_FRACTION * statistics.point_count, network_config.fewest)
    is_kept = np.bincount(target_sets, sizes, set_count) >= min_point_count
    return np.where(is_kept, is_kept.cumsum() - 1, -1)[target_sets].take(set_ids), int(is_kept.sum())
