"""3D voting: from each view's boxes to a part label for each superpoint.

The detector's scores are low, and vary by name and by object, so every threshold here is relative.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from pointserve.cloud import Array
from pointserve_partseg.partslip.linalg import compute_dot_products
from pointserve_partseg.partslip.scene_features import SceneFeatures
from pointserve_partseg.partslip.voting.calibration import PresenceCalibration

MAX_OBJECT_COVERAGE = 0.9  # a box with this fraction of the visible points is the whole object, not a part
MAX_BOXES_PER_VIEW = 20  # per name
MIN_BOX_WEIGHT = 0.01  # relative to the name's highest weight in any view
MIN_LABEL_VOTE = 0.5  # relative to the name's highest vote
ZERO_SHOT_WEIGHT = 4.0  # of the zero-shot vote in a tuned name's logit
TUNED_PRESENCE_THRESHOLD = 0.2  # the probability that a tuned name must reach on some superpoint


class PartVotes(NamedTuple):
    superpoint_votes: Array  # (superpoints, names), relative to each name's highest vote
    presence_scores: Array  # (names,); below 0.5, the part is not found
    box_weights: list[Array]  # per view, (boxes, names)


def compute_votes(scene: SceneFeatures, queries: Array, calibration: PresenceCalibration) -> PartVotes:
    """Average each superpoint's best box weight over its views, then smooth over the superpoint graph."""
    logits = _compute_box_logits(scene, queries)
    weights = [
        expit(view_logits) ** 2 * (1 - view.object_coverage[:, None]).clip(0)
        for view_logits, view in zip(logits, scene.views, strict=True)
    ]
    max_weights = np.max([view_weights.max(axis=0, initial=1e-20) for view_weights in weights], axis=0)
    weights = [_select_top_boxes(view_weights / max_weights) for view_weights in weights]
    sums = np.zeros((len(scene.graph.sizes), len(queries)))
    for view, view_weights in zip(scene.views, weights, strict=True):
        for name_index, column in enumerate(view_weights.T):
            boxes = np.flatnonzero(column)
            sums[:, name_index] += view.visible_counts * (view.coverage[boxes] * column[boxes, None]).max(
                axis=0, initial=0
            )
    votes = scene.smooth_values(sums / np.sum([view.visible_counts for view in scene.views], axis=0).clip(1)[:, None])
    baseline_logits = _compute_box_logits(scene, calibration.baseline_queries)
    scores = calibration.compute_scores(queries, logits, baseline_logits) * votes.any(axis=0)
    return PartVotes(votes / votes.max(axis=0).clip(1e-9), scores, weights)


def apply_offsets(scene: SceneFeatures, votes: PartVotes, columns: list[int], offsets: Array) -> PartVotes:
    """Apply prompt tuning to the names at `columns`. Each row of `offsets` is a query offset, then a bias.

    A logit is linear in the query, so an offset's effect on all boxes over a superpoint is one dot product.
    """
    logit_offsets = scene.smooth_values(compute_dot_products(scene.keys, offsets[:, :-1])) + offsets[:, -1]
    logits = ZERO_SHOT_WEIGHT * votes.superpoint_votes[:, columns] + logit_offsets
    tuned_votes, scores = votes.superpoint_votes.copy(), votes.presence_scores.copy()
    tuned_votes[:, columns] = expit(logits) / expit(logits.max(axis=0)).clip(1e-9)
    scores[columns] = expit(logits.max(axis=0) - logit(TUNED_PRESENCE_THRESHOLD))
    return votes._replace(superpoint_votes=tuned_votes, presence_scores=scores)


def assign_labels(scene: SceneFeatures, votes: PartVotes) -> Array:
    """Label each superpoint, or -1. The smaller part wins an overlap, since a handle is also in its door's boxes."""
    is_candidate = (votes.superpoint_votes >= MIN_LABEL_VOTE) & (votes.presence_scores >= 0.5)
    priorities = (
        is_candidate
        * votes.superpoint_votes**2
        * votes.presence_scores
        / (compute_dot_products(is_candidate.T, scene.graph.sizes) + 1)
    )
    return np.where(is_candidate.any(axis=1), priorities.argmax(axis=1), -1).astype(np.int16)


def _compute_box_logits(scene: SceneFeatures, queries: Array) -> list[Array]:
    return [
        np.where(
            view.object_coverage[:, None] < MAX_OBJECT_COVERAGE,
            compute_dot_products(view.keys, queries) + view.bias[:, None],
            -99,
        )
        for view in scene.views
    ]


def _select_top_boxes(weights: Array) -> Array:
    threshold = np.sort(weights, axis=0)[-MAX_BOXES_PER_VIEW] if len(weights) > MAX_BOXES_PER_VIEW else 0
    return np.where(weights >= np.maximum(threshold, MIN_BOX_WEIGHT), weights, 0)
