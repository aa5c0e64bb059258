"""An object's prompt-independent features: its superpoints, its rendered views, and their boxes."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.sparse import coo_array, csr_array, diags_array
from scipy.sparse.linalg import splu

from pointserve.cloud import Array, Cloud
from pointserve.geometry.voxel_grid import compute_group_means, group_indices
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_partseg.partslip.detector.aggregation import aggregate_features
from pointserve_partseg.partslip.detector.owlvit import Detector, Proposals
from pointserve_partseg.partslip.geometric_up_axis import estimate_up_axis_from_geometry
from pointserve_partseg.partslip.linalg import compute_dot_products, normalize_rows
from pointserve_partseg.partslip.rendering.renderer import (
    CAMERA_ANGLES_DEG,
    RenderedView,
    compute_camera_axes,
    compute_splat_radii,
    render_view,
)
from pointserve_partseg.partslip.rendering.surface import Surface, build_surface
from pointserve_partseg.partslip.superpoints.cut_pursuit import compute_superpoints
from pointserve_partseg.partslip.superpoints.graph import RegionGraph
from pointserve_partseg.partslip.voting.box_coverage import compute_box_coverage
from pointserve_partseg.preprocessing.canonical_pose import compute_yaw_alignment
from pointserve_partseg.preprocessing.normalization import normalize_shape
from pointserve_partseg.preprocessing.up_axis.estimator import UpAxisEstimate

MESH_SAMPLE_COUNT = 100_000
SMOOTHING_STRENGTH = 180.0  # of the graph Laplacian that smooths votes
# An edge's affinity decays exponentially, at these rates, across a crease or a change of colour.
CONCAVITY_PENALTY, CONVEXITY_PENALTY, COLOUR_PENALTY = 6.0, 1.0, 7.0


class ViewFeatures(NamedTuple):
    jpeg: Array
    boxes: Array
    keys: Array
    bias: Array
    visible_counts: Array  # each superpoint's number of visible points
    coverage: Array  # (boxes, superpoints): the fraction of those points inside each box
    object_coverage: Array  # the fraction of all visible points inside each box


class SceneFeatures(NamedTuple):
    up_estimate: UpAxisEstimate
    superpoint_ids: Array  # each input point's superpoint, or -1
    graph: RegionGraph  # of superpoints; an edge's weight is their affinity
    views: list[ViewFeatures]
    keys: Array  # per superpoint: the mean key of the boxes that cover it, minus the object's mean

    @property
    def point_counts(self) -> Array:
        """The number of input points in each superpoint."""
        return np.bincount(self.superpoint_ids + 1, minlength=len(self.keys) + 1)[1:]

    @property
    def nbytes(self) -> int:
        return sum(
            array.nbytes for arrays in ((self.superpoint_ids, self.keys), self.graph, *self.views) for array in arrays
        )

    def smooth_values(self, values: Array) -> Array:
        """Smooth `values`, (superpoints, channels), by least squares with graph Laplacian regularization."""
        sizes, _, first, second, weights = self.graph
        adjacency = coo_array((SMOOTHING_STRENGTH * weights.astype(float), (first, second)), (len(sizes), len(sizes)))
        adjacency = adjacency + adjacency.T
        solution: Array = splu((diags_array(sizes + adjacency.sum(axis=1)) - adjacency).tocsc()).solve(
            sizes[:, None] * values
        )
        return solution


def extract_scene_features(
    cloud: Cloud, up: str | None, aggregate: bool, detector: Detector, pool: ComputePool, context: RequestContext
) -> SceneFeatures:
    with context.time_stage("prepare"):
        shape = normalize_shape(cloud, MESH_SAMPLE_COUNT)
        up_estimate = UpAxisEstimate(up) if up else estimate_up_axis_from_geometry(shape.surface_xyz)
        surface = build_surface(shape, compute_yaw_alignment(shape.surface_xyz, up_estimate.up), pool)
    with context.time_stage("render"):
        wait_for_superpoints = pool.submit_or_defer(lambda: compute_superpoints(surface))
        radii = compute_splat_radii(surface)
        renders = pool.map(lambda angles_deg: render_view(surface, radii, angles_deg), CAMERA_ANGLES_DEG)
    with context.time_stage("detect"):
        detections = pool.map(
            lambda render: None if context.is_cancelled() else detector.encode_image(render.image), renders
        )
        proposals = [result for result in detections if result]  # incomplete only if cancelled; the next stage raises
    with context.time_stage("superpoints"):
        superpoint_ids, graph = wait_for_superpoints()
    with context.time_stage("vote"):
        proposals = aggregate_features(renders, proposals) if aggregate else proposals
        order, starts = group_indices(superpoint_ids, len(graph.sizes))
        views = pool.map(
            lambda pair: _build_view_features(*pair, order, starts), list(zip(renders, proposals, strict=True))
        )
        graph = _apply_edge_affinities(graph, surface, superpoint_ids, views)
        return SceneFeatures(
            up_estimate,
            shape.scatter_to_input_order(superpoint_ids.astype(np.int16)[surface.inverse_indices]),
            graph,
            views,
            _pool_superpoint_keys(views, graph),
        )


def _build_view_features(render: RenderedView, proposals: Proposals, order: Array, starts: Array) -> ViewFeatures:
    visible = np.flatnonzero(render.is_visible.take(order))
    starts = np.searchsorted(visible, starts)
    coverage = compute_box_coverage(proposals.boxes, render.pixels.take(order.take(visible), axis=0), starts).T.copy()
    visible_counts, jpeg = np.diff(starts).astype(np.float32), cv2.imencode(".jpg", render.image[..., ::-1])[1]
    return ViewFeatures(
        jpeg,
        *proposals[:3],
        visible_counts,
        coverage,
        compute_dot_products(coverage, visible_counts) / max(visible_counts.sum(), 1),
    )


def _apply_edge_affinities(
    graph: RegionGraph, surface: Surface, superpoint_ids: Array, views: list[ViewFeatures]
) -> RegionGraph:
    """Weaken the edges across creases and colour changes. Parts tend to meet at concave creases.

    Normals are first oriented towards the cameras that see their superpoint.
    """
    outward = -np.column_stack([view.visible_counts for view in views]) @ np.array(
        [compute_camera_axes(angles)[2] for angles in CAMERA_ANGLES_DEG]
    )
    signs = np.sign(np.einsum("ij,ij->i", surface.normals, outward.take(superpoint_ids, axis=0)))[:, None]
    means = (
        compute_group_means(values, superpoint_ids, len(outward))
        for values in (surface.normals * signs, surface.xyz, surface.rgb)
    )
    normals, centres, colours = means
    normal_change, displacement, colour_change = (
        values[graph.first] - values[graph.second] for values in (normalize_rows(normals), centres, colours)
    )
    curvature = np.einsum("ij,ij->i", normal_change, normalize_rows(displacement))
    crease_penalty = np.where(
        curvature < 0, -CONCAVITY_PENALTY * curvature, CONVEXITY_PENALTY * np.linalg.norm(normal_change, axis=1)
    )
    return graph._replace(
        weights=graph.weights * np.exp(-crease_penalty - COLOUR_PENALTY * np.linalg.norm(colour_change, axis=1))
    )


def _pool_superpoint_keys(views: list[ViewFeatures], graph: RegionGraph) -> Array:
    """Average the keys of the boxes over each superpoint. A small box is more specific, so it has more weight."""
    sums = np.zeros((len(graph.sizes), views[0].keys.shape[1]), np.float32)
    for view in views:
        weights = view.coverage / (view.object_coverage[:, None] + np.float32(0.01))
        sums += csr_array(weights * (view.visible_counts / (weights.sum(axis=0) + 1e-6))).T @ normalize_rows(view.keys)
    visible_counts = np.sum([view.visible_counts for view in views], axis=0)[:, None]
    means, visible_sizes = sums / np.maximum(visible_counts, 1), graph.sizes * (visible_counts[:, 0] > 0)
    keys: Array = (means - compute_dot_products(means.T, visible_sizes) / max(visible_sizes.sum(), 1)) * (
        visible_counts > 0
    )
    return keys
