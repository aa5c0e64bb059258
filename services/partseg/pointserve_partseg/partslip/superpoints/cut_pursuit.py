"""Superpoints by L0 cut pursuit (Landrieu and Obozinski, 2017) on normals and colour.

It minimizes the squared error of a piecewise-constant approximation, plus the weight of the edges between regions.
"""

import numpy as np
from scipy.spatial import cKDTree

from pointserve.cloud import Array
from pointserve_partseg.partslip.linalg import compute_dot_products
from pointserve_partseg.partslip.rendering.surface import Surface
from pointserve_partseg.partslip.superpoints.graph import RegionGraph, solve_minimum_cut

REFERENCE_POINT_COUNT = 100_000  # node sizes and edge weights are normalized to this density
EDGES_PER_POINT = 6
COLOUR_WEIGHT, POSITION_WEIGHT = 3.0, 0.4  # relative to normals; position subdivides large flat surfaces
REGULARIZATION = 0.6
DENSITY_EXPONENT = 0.85  # boundary length alone gives 0.5; a sparse cloud's noisier normals need more
MAX_SUPERPOINT_COUNT = 1500  # above it the merge threshold rises, which bounds a noisy cloud's cache size
MAX_NODE_COUNT = 12_000  # the graph is coarsened to this size before cut pursuit
MAX_ITERATIONS = 10


def compute_superpoints(surface: Surface) -> tuple[Array, RegionGraph]:
    """Return each point's superpoint id, and the superpoint graph."""
    graph = _build_point_graph(surface)
    node_ids = np.arange(len(graph.sizes), dtype=np.int32)
    # Boundaries do not need single-point resolution, so first merge each node with its most similar neighbour.
    while len(graph.sizes) > MAX_NODE_COUNT and len(graph.weights):
        coarse_ids = graph.find_components(graph.count_min_cost_endpoints(_compute_merge_errors(graph)) > 0)
        node_ids, graph = coarse_ids.take(node_ids), graph.contract_groups(coarse_ids)
    regions = run_cut_pursuit(graph)
    if regions.max() >= MAX_SUPERPOINT_COUNT:  # disconnected components cannot be merged over edges
        regions = _assign_to_largest_regions(graph.contract_groups(regions)).take(regions)
    return regions.take(node_ids), graph.contract_groups(regions)


def run_cut_pursuit(graph: RegionGraph) -> Array:
    """Return each node's region: split until no region divides, then merge."""
    regions = graph.find_components(graph.weights > 0)
    for _ in range(MAX_ITERATIONS):
        sides = _split_regions(graph, regions)
        refined_regions = graph.find_components(sides[graph.first] == sides[graph.second])
        if refined_regions.max() == regions.max():
            break
        regions = refined_regions
    return _merge_regions(graph.contract_groups(regions)).take(regions)


def _build_point_graph(surface: Surface) -> RegionGraph:
    x, y, z = surface.normals.T
    # The outer product is invariant to the normal's sign.
    products = [x * x, y * y, z * z, *(np.float32(np.sqrt(2)) * pair for pair in (x * y, x * z, y * z))]
    features = np.column_stack([*products, COLOUR_WEIGHT * surface.rgb, POSITION_WEIGHT * surface.xyz])
    count, distances = len(x), surface.distances[:, :EDGES_PER_POINT].ravel()
    weights = (
        REGULARIZATION
        * (REFERENCE_POINT_COUNT / count) ** DENSITY_EXPONENT
        / (1 + distances / (distances.mean() + 1e-9))
    )
    endpoints = (
        np.arange(count, dtype=np.int32).repeat(EDGES_PER_POINT),
        surface.neighbours[:, :EDGES_PER_POINT].ravel(),
    )
    return RegionGraph(np.full(count, REFERENCE_POINT_COUNT / count, np.float32), features, *endpoints, weights)


def _compute_merge_errors(graph: RegionGraph) -> Array:
    """Return the increase in squared error from merging each edge's endpoints (Ward's criterion)."""
    errors: Array = graph.compute_squared_differences() / (
        1 / graph.sizes.take(graph.first) + 1 / graph.sizes.take(graph.second)
    )
    return errors


def _split_regions(graph: RegionGraph, regions: Array) -> Array:
    """Split every region in two by a minimum cut. Returns `2 * region + side` for each node."""
    count = int(regions.max()) + 1
    offsets = graph.features - graph.compute_group_means(regions, count)[1][regions]
    # Initialize the sides along each region's principal axis, estimated by power iteration.
    projections = compute_dot_products(offsets, np.cos(np.arange(offsets.shape[1], dtype=np.float32)))
    for _ in range(3):
        axes = graph._replace(features=offsets * np.sign(projections)[:, None]).compute_group_means(regions, count)[1]
        projections = np.einsum("ij,ij->i", offsets, axes[regions])
    sides, is_internal = projections > 0, regions[graph.first] == regions[graph.second]
    for step in range(3):
        sizes, means = graph.compute_group_means(2 * regions + sides, 2 * count)
        means_0, means_1 = means[::2], means[1::2]
        gains = np.einsum(
            "ij,ij->i", graph.features - ((means_0 + means_1) / 2)[regions], 2 * (means_1 - means_0)[regions]
        )
        gains *= graph.sizes * (sizes[::2] * sizes[1::2] > 0)[regions]
        sides = (
            solve_minimum_cut(gains, graph.first[is_internal], graph.second[is_internal], graph.weights[is_internal])
            if step
            else gains > 0
        )
    split_ids: Array = 2 * regions + sides
    return split_ids


def _merge_regions(graph: RegionGraph) -> Array:
    """Greedily merge adjacent nodes while the merge error is at most the edge's weight. Returns each node's region."""
    region_ids = np.arange(len(graph.sizes), dtype=np.int32)
    while len(graph.weights):
        costs = _compute_merge_errors(graph) / graph.weights
        max_cost = max(1, np.median(costs)) if len(graph.sizes) > MAX_SUPERPOINT_COUNT else 1
        if not (is_merged := (graph.count_min_cost_endpoints(costs) == 2) & (costs <= max_cost)).any():
            break
        merged_ids = graph.find_components(is_merged)
        region_ids, graph = merged_ids.take(region_ids), graph.contract_groups(merged_ids)
    return region_ids


def _assign_to_largest_regions(graph: RegionGraph) -> Array:
    """Map each node to the nearest of the `MAX_SUPERPOINT_COUNT` largest nodes."""
    positions = graph.features[:, -3:]
    nearest = cKDTree(positions[np.argsort(-graph.sizes, kind="stable")[:MAX_SUPERPOINT_COUNT]]).query(positions)[1]
    return np.unique(nearest, return_inverse=True)[1]
