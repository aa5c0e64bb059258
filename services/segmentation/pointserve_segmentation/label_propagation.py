"""Nearest-neighbour label propagation to the points just outside a network's bounds."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from pointserve.cloud import Array
from pointserve.geometry.sampling import sample_indices_by_hash
from pointserve.task import RequestContext
from pointserve_segmentation.preprocessing import kernels
from pointserve_segmentation.preprocessing.preprocessor import MAX_HEIGHT_ABOVE_BOUNDS_M
from pointserve_segmentation.preprocessing.sensor import CroppedScan

PROPAGATION_RADIUS_M = 2.0
MAX_SOURCE_COUNT = 200_000  # points in the k-d tree; more are sampled
QUERY_BATCH_SIZE = 20_000  # k-d tree queries between two cancellation checks
MAX_DEVICE_TARGET_COUNT = 4096  # points outside the bounds, since the GPU compares each with every point inside


class LabelSources(NamedTuple):
    """Indices into `CroppedScan.points`: point `target_indices[i]` takes the label of `source_indices[i]`."""

    target_indices: Array
    source_indices: Array


def find_label_sources(scan: CroppedScan, bounds: Array, context: RequestContext) -> LabelSources:
    """Match each point outside `bounds` to the nearest one inside, if that is within `PROPAGATION_RADIUS_M`."""
    outside_start = len(scan.points) - scan.outside_count
    with context.time_stage("map_back"):
        inside, outside = scan.inside_points, scan.outside_points.copy()
        # Clamp z, so that a wall or tree that extends above the bounds matches its highest labelled points.
        z, max_z = outside[:, 2], bounds[1, 2]
        z[(z > max_z) & (z < max_z + MAX_HEIGHT_ABOVE_BOUNDS_M)] = max_z
        targets, sources = kernels.find_boundary_candidates(inside, outside, bounds, PROPAGATION_RADIUS_M)
    if not len(sources):
        return LabelSources(sources, sources)
    with context.time_stage("map_back"):
        if len(sources) > MAX_SOURCE_COUNT:
            sources = sources[sample_indices_by_hash(inside.take(sources, axis=0)[:, :3], MAX_SOURCE_COUNT)]
    with context.time_stage("map_back"):
        sources = sources[np.lexsort(inside[sources, :3].T)]  # so that ties do not depend on the input order
        tree = KDTree(inside[sources, :3], balanced_tree=False, compact_nodes=False)
    nearest = np.empty(len(targets), np.int64)
    for start in range(0, len(targets), QUERY_BATCH_SIZE):
        with context.time_stage("map_back"):
            batch = slice(start, start + QUERY_BATCH_SIZE)
            nearest[batch] = tree.query(outside[targets[batch], :3], distance_upper_bound=PROPAGATION_RADIUS_M)[1]
    has_source = nearest < len(sources)
    return LabelSources(outside_start + targets[has_source], sources[nearest[has_source]])


def predict_labels_on_device(scan: CroppedScan, bounds: Array) -> Array:
    """Run the network and the propagation on `scan.device_partition`, and return a label per input point."""
    assert scan.device_partition
    max_z = float(bounds[1, 2])
    return scan.device_partition.predict_input_labels(PROPAGATION_RADIUS_M, (max_z, max_z + MAX_HEIGHT_ABOVE_BOUNDS_M))


def propagate_to_input(values: Array, scan: CroppedScan, label_sources: LabelSources) -> Array:
    """Return a value per input point from the `values` of `scan.inside_points`; -1, or 0.0, where there is none."""
    # The extra last entry serves the index -1 of invalid points, so no mask is needed.
    scan_values = np.full(len(scan.points) + 1, -1 if values.dtype.kind == "i" else 0, values.dtype)
    scan_values[: scan.inside_count] = values[: scan.inside_count]
    scan_values[label_sources.target_indices] = values[label_sources.source_indices]
    input_values = np.empty(len(scan.inverse_indices), values.dtype)
    kernels.gather_values(scan_values, scan.inverse_indices, input_values)
    return input_values
