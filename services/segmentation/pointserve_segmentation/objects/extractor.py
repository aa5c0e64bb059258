"""From a cloud's labels to its objects, in the cloud's own frame and units."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numba
import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.boxes import GravityAlignedBox
from pointserve.geometry.coordinate_frame import DeclaredFrame
from pointserve.geometry.transforms import transform_points
from pointserve.geometry.voxel_grid import group_indices, voxelize
from pointserve.models.card import Card
from pointserve.runtime.jit import jit_with_signatures, make_strided_array_type
from pointserve.task import RequestContext
from pointserve_segmentation.objects.box_fitting import fit_boxes
from pointserve_segmentation.objects.clustering import CELL_SIZE_M, cluster_cells
from pointserve_segmentation.objects.sizes import get_object_sizes

SIZE_TOLERANCE = 1.3  # the largest object of a class, as a multiple of its typical size
CONTACT_DISTANCE_M = 0.15  # nearer cells of a class are one object, whatever its size
MIN_GAP_M, MAX_GAP_M = 0.45, 5.0  # bounds on the largest gap in an object, which is otherwise its class's width
MAX_VERTICAL_GAP_M = 2.5  # points on either side of a larger one are on different levels, as at an overpass
HALF_SCORE_POINT_COUNT = 10  # an object with this many points scores half of their mean confidence
# Near the sensor that count is higher, since a real object has hundreds of returns there, and a reflection from the
# vehicle has a few. It is this fraction of the scan at 1 m, and falls with the square of the range.
NEAR_HALF_SCORE_FRACTION, MAX_SCAN_POINT_COUNT = 0.001, 120_000
MIN_SCORE = 0.35  # a cluster with a lower score is nearly always a few mislabelled points


class Objects(NamedTuple):
    instance_ids: Array  # (N,) int32: for every input point, an index into `instances` or -1
    instances: list[dict[str, Any]]  # as the response schema `Instance`, by descending score


class _Clusters(NamedTuple):
    ids: Array  # of each point
    boxes: GravityAlignedBox  # with one row per cluster


@dataclass(frozen=True)
class ObjectExtractor:
    classes: list[str]
    is_countable: Array  # (classes,) bool
    limits: Array  # (classes, 3) float32, in metres: an object's largest gap, length and width

    @classmethod
    def from_card(cls, card: Card) -> "ObjectExtractor":
        sizes_by_name = get_object_sizes(card)
        sizes = np.sort([sizes_by_name.get(name, (0, 0)) for name in card.classes])[:, ::-1]
        limits = np.column_stack([sizes[:, 1].clip(MIN_GAP_M, MAX_GAP_M), SIZE_TOLERANCE * sizes])
        return cls(card.classes, sizes[:, 0] > 0, limits.astype(np.float32))

    def extract_objects(
        self,
        xyz: Array,
        labels: Array,
        confidence: Array,
        frame: DeclaredFrame,
        rotation: Array,
        context: RequestContext,
    ) -> Objects:
        """Group the points of countable classes into objects. The result does not depend on the point order.

        `labels` are int16, and `confidence` is read only at those points. `frame` converts `xyz` to metres, and
        `rotation` then makes z point up.
        """
        with context.time_stage("objects"):
            indices, selected_xyz, origin = _select_points(xyz, labels, self.is_countable)
            matrix = rotation @ frame.compute_transform(origin)
            level_xyz, point_labels = transform_points(selected_xyz, matrix, origin), labels.take(indices)
        clusters = self._cluster_points(level_xyz, point_labels, point_labels, context)
        if (levels := _assign_levels(level_xyz[:, 2], clusters)) is not None:
            clusters = self._cluster_points(level_xyz, point_labels, levels * len(self.classes) + point_labels, context)
        with context.time_stage("objects"):
            cluster_ids, object_count = clusters.ids.astype(np.intp), len(clusters.boxes.size)
            point_counts, object_labels = np.bincount(cluster_ids), np.empty(object_count, np.int16)
            object_labels[cluster_ids] = point_labels
            squared_ranges = np.square(clusters.boxes.centre + matrix @ origin).sum(axis=1).clip(min=1)
            scan_point_count = min(int(np.count_nonzero(labels >= 0)), MAX_SCAN_POINT_COUNT)
            near_counts = NEAR_HALF_SCORE_FRACTION * scan_point_count / squared_ranges
            half_score_counts = np.maximum(near_counts, HALF_SCORE_POINT_COUNT)
            scores = np.bincount(cluster_ids, confidence.take(indices)) / (point_counts + half_score_counts)
            order = np.argsort(-(scores := scores.round(4)), kind="stable")
            order = order[: np.count_nonzero(scores >= MIN_SCORE)]
            ranks, instance_ids = np.full(object_count, -1, np.int32), np.full(len(labels), -1, np.int32)
            ranks[order] = np.arange(len(order))
            instance_ids[indices] = ranks.take(cluster_ids)
            boxes = clusters.boxes.transform_to_input(matrix, origin).to_json()
            instances = [
                {
                    "id": rank,
                    "class": self.classes[object_labels[i]],
                    "score": float(scores[i]),
                    "points": int(point_counts[i]),
                    "box": {name: rows[i] for name, rows in boxes.items()},
                }
                for rank, i in enumerate(order.tolist())
            ]
        return Objects(instance_ids, instances)

    def _cluster_points(self, xyz: Array, labels: Array, groups: Array, context: RequestContext) -> _Clusters:
        """Cluster the points of each of `groups` separately. The points of a group have the same label."""
        with context.time_stage("objects"):
            group_xy = np.empty((len(xyz), 3), np.float32)
            group_xy[:, 0], group_xy[:, 1], group_xy[:, 2] = groups, xyz[:, 0], xyz[:, 1]
            cells = voxelize(group_xy, (1, CELL_SIZE_M, CELL_SIZE_M))
            cell_xy = np.ascontiguousarray(cells.compute_means(xyz)[:, :2])
            limits = self.limits.take(labels.take(cells.get_last_point_indices()), axis=0)
        with context.time_stage("objects"):
            cell_ids, cluster_count = cluster_cells(cells.keys, cell_xy, limits, CONTACT_DISTANCE_M)
        with context.time_stage("objects"):
            ids, weights = cell_ids.take(cells.inverse_indices), np.sqrt(cells.count_points(), dtype=np.float32)
            return _Clusters(ids, GravityAlignedBox(*fit_boxes(xyz, ids, cell_xy, weights, cell_ids, cluster_count)))


def _assign_levels(heights: Array, clusters: _Clusters) -> Array | None:
    """Return, for each point, the number of vertical gaps below it in its cluster; None if no cluster has one."""
    if not len(tall_ids := np.flatnonzero(clusters.boxes.size[:, 2] > MAX_VERTICAL_GAP_M)):
        return None
    levels = np.zeros(len(heights), np.int32)
    indices, starts = group_indices(clusters.ids, len(clusters.boxes.size))
    for members in (indices[starts[i] : starts[i + 1]] for i in tall_ids):
        sorted_heights = np.sort(heights[members])
        if len(gap_heights := sorted_heights[:-1][np.diff(sorted_heights) > MAX_VERTICAL_GAP_M]):
            levels[members] = np.searchsorted(gap_heights, heights[members])
    return levels if levels.any() else None


@jit_with_signatures(
    *(
        (make_strided_array_type(dtype, 2), numba.int16[::1], numba.boolean[::1])
        for dtype in (numba.float32, numba.float64)
    )
)
def _select_points(xyz: Array, labels: Array, is_selected: Array) -> tuple[Array, Array, Array]:
    """Return the indices of the points whose label `is_selected`, their float64 coordinates, and the bounds' centre."""
    indices, count = np.empty(len(labels), np.int64), 0
    for i in range(len(labels)):
        if labels[i] >= 0 and is_selected[labels[i]]:
            indices[count] = i
            count += 1
    selected, low, high = np.empty((count, 3)), np.full(3, np.inf), np.full(3, -np.inf)
    for i in range(count):
        for axis in range(3):
            value = selected[i, axis] = xyz[indices[i], axis]
            low[axis], high[axis] = min(low[axis], value), max(high[axis], value)
    return indices[:count], selected, (low + high) / 2 if count else np.zeros(3)
