"""Multi-view feature aggregation: each patch is averaged with the patches of other views that show the same points."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pointserve.cloud import Array
from pointserve_partseg.partslip.detector.owlvit import PATCH_SIZE_PX, VIEW_GRID_SIDE, Proposals
from pointserve_partseg.partslip.rendering.renderer import RenderedView

PATCH_SAMPLE_SIZE = 20_000  # points; enough to measure patch overlap
BOX_SAMPLE_SIZE = 3000


class _ViewFeatures(NamedTuple):
    """One row per proposal. The masks' columns are sampled points, which are the same in every view."""

    features: Array
    patch_masks: csr_array
    box_masks: Array


def aggregate_features(renders: list[RenderedView], views: list[Proposals]) -> list[Proposals]:
    """Replace each key and bias with a weighted mean over its best match in every view. Boxes are unchanged.

    A key describes its patch's box, so the weight is the IoU of the patches' points times that of the boxes' points.
    Patch IoU alone would mix in the keys of other parts' boxes, and lower a part's votes to the threshold.
    """
    all_features = [
        _ViewFeatures(
            np.column_stack([view.keys, view.bias]),
            _compute_patch_masks(render)[view.patch_indices],
            _compute_box_masks(render, view.boxes),
        )
        for render, view in zip(renders, views, strict=True)
    ]
    results = []
    for target, view in zip(all_features, views, strict=True):
        sums, weights = target.features.copy(), np.ones((len(target.features), 1), np.float32)
        for source in all_features:
            if source is not target and len(source.features):
                overlaps = _compute_ious(target.patch_masks, source.patch_masks)
                overlaps *= _compute_ious(target.box_masks, source.box_masks)
                best_overlaps = overlaps.max(axis=1, keepdims=True)
                sums, weights = sums + best_overlaps * source.features[overlaps.argmax(axis=1)], weights + best_overlaps
        results.append(view._replace(keys=sums[:, :-1] / weights, bias=sums[:, -1] / weights[:, 0]))
    return results


def _compute_ious(first: Array | csr_array, second: Array | csr_array) -> Array:
    intersections = first @ second.T
    intersections = intersections if isinstance(intersections, np.ndarray) else intersections.toarray()
    return np.asarray(intersections / (first.sum(axis=1)[:, None] + second.sum(axis=1) - intersections).clip(1))


def _compute_patch_masks(render: RenderedView) -> csr_array:
    step = max(1, len(render.pixels) // PATCH_SAMPLE_SIZE)
    is_visible = render.is_visible[::step]
    columns, rows = render.pixels[::step][is_visible].T // PATCH_SIZE_PX
    entries = np.ones(len(rows), np.float32), (rows * VIEW_GRID_SIDE + columns, np.flatnonzero(is_visible))
    return csr_array(entries, (VIEW_GRID_SIDE * VIEW_GRID_SIDE, len(is_visible)))


def _compute_box_masks(render: RenderedView, boxes: Array) -> Array:
    step = max(1, len(render.pixels) // BOX_SAMPLE_SIZE)
    (x, y), (left, top, right, bottom) = render.pixels[::step].T, boxes.T[:, :, None]
    return np.asarray((x >= left) & (x <= right) & (y >= top) & (y <= bottom) & render.is_visible[::step], np.float32)
