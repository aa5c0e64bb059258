"""Estimates a cloud's cost for admission control, including ground interpolation and tiling."""

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.geometry import density
from pointserve.geometry.sampling import sample_random_indices
from pointserve.models.card import Card
from pointserve.task import WorkEstimate
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.sessions import estimate_session_cost

# These approximate `preprocessing.ground` and `preprocessing.tiling`, which load numba and so are not imported.
SPARSE_SPACING_RATIO = 2.3  # of a cloud's spacing to the model's, above which ground is interpolated
INTERPOLATION_STEP_M, MAX_INTERPOLATION_STEPS = 0.08, 3
POINTS_ADDED_PER_STEP = 2  # per input point, of which about half are ground
SPARSE_MEMORY_RATIO = 2
TILE_SIDE_M, TILE_COST = 48.0, 12_000
MAX_SCAN_TILE_COUNT = 24  # that the probes of a single scan can occupy

PROBE_COUNT = 64
NEIGHBOUR_OFFSETS = np.array([0, 1, 16, 32, 64, 128])  # to a scan's next azimuth: 1 point, or the number of beams


def estimate_work(cloud: Cloud, options: SegmentOptions, card: Card) -> WorkEstimate:
    point_count = len(cloud)
    indices = sample_random_indices(point_count, PROBE_COUNT if point_count else 0)
    probes = cloud.xyz[np.minimum(indices[:, None] + NEIGHBOUR_OFFSETS, point_count - 1)].astype(float)
    probes = probes[density.is_valid_point(probes[:, 0])]
    if not len(probes):
        return WorkEstimate(point_count * options.votes, point_count)
    with np.errstate(over="ignore", invalid="ignore"):
        probes = (probes - probes[0, 0]) @ density.compute_metric_transform(cloud, options.units, probes[:, 0])
        step_count = _estimate_step_count(cloud, options, card, probes)
        tile_count = len(set(map(tuple, (probes[:, 0] // TILE_SIDE_M).tolist())))
    valid_count = point_count * len(probes) // PROBE_COUNT
    cost = point_count + valid_count * POINTS_ADDED_PER_STEP * step_count
    if tile_count > MAX_SCAN_TILE_COUNT:  # extrapolate: the fewer probes share a tile, the more tiles they miss
        tile_count = min(tile_count * len(probes) // max(len(probes) - tile_count, 1), point_count // 100)
        cost += tile_count * TILE_COST
    cost = cost * options.votes + estimate_session_cost(point_count, options)
    return WorkEstimate(cost, point_count * (SPARSE_MEMORY_RATIO if step_count else 1))


def _estimate_step_count(cloud: Cloud, options: SegmentOptions, card: Card, probes: Array) -> int:
    """Estimate the points interpolated towards each neighbour of a ground point; 0 for a dense cloud."""
    if card.spacing is None:
        return 0
    limit_m = SPARSE_SPACING_RATIO * card.spacing
    # The distance to a nearby index is an upper bound on the spacing, so a dense scan needs no neighbour search.
    squared_distances = np.square(probes[:, 1:] - probes[:, :1]).sum(axis=2)
    if 2 * np.count_nonzero(((squared_distances > 0) & (squared_distances < limit_m**2)).any(axis=1)) > len(probes):
        return 0
    area = density.estimate_surface_area(density.sample_in_metres(cloud, options.units))
    spacing_m = density.MEDIAN_SPACING_FACTOR * (area / len(cloud)) ** 0.5
    return (
        int(np.clip(spacing_m / INTERPOLATION_STEP_M + 0.5, 1, MAX_INTERPOLATION_STEPS)) if spacing_m > limit_m else 0
    )
