"""Prompt tuning: an offset for one name's query, fitted through the 3D vote with the detector frozen."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from pointserve.cloud import Array
from pointserve.datasets import LabelledCloud
from pointserve.geometry.voxel_grid import compute_group_means
from pointserve.task import RequestContext
from pointserve_partseg.partslip.feature_extractor import SceneFeatureExtractor
from pointserve_partseg.partslip.voting.votes import ZERO_SHOT_WEIGHT, compute_votes

WEIGHT_DECAY = 1e-4
POSITIVE_WEIGHT = 0.3  # class balancing: the extra total weight of the part's superpoints, as a fraction of all
DEFAULT_STEP_COUNT = 200


class TuningSample(NamedTuple):
    """One object's superpoints, for one name."""

    keys: Array  # smoothed
    sizes: Array
    votes: Array  # zero-shot
    targets: Array  # the fraction of each superpoint's points that belong to the part


def build_tuning_samples(
    extractor: SceneFeatureExtractor, labelled: LabelledCloud, names: list[str], up: str | None
) -> list[TuningSample]:
    """Return one sample per name."""
    scene = extractor.get_features(labelled.cloud, up or labelled.cloud.up, False, RequestContext())[0]
    votes = compute_votes(scene, extractor.detector.encode_text(names), extractor.calibration).superpoint_votes
    is_valid = scene.superpoint_ids >= 0
    targets = compute_group_means(
        labelled.labels[is_valid, None] == np.arange(len(names)), scene.superpoint_ids[is_valid], len(scene.keys)
    )
    has_labels = scene.point_counts > 0  # a mesh has labels only at its vertices
    keys, sizes = scene.smooth_values(scene.keys)[has_labels].astype(np.float32), scene.graph.sizes[has_labels]
    return [TuningSample(keys, sizes, votes[has_labels, i], targets[has_labels, i]) for i in range(len(names))]


def fit_offset(samples: list[TuningSample], max_iterations: int = DEFAULT_STEP_COUNT) -> Array:
    """Return the query offset followed by a bias. The logistic loss is convex, so no seed affects the result."""
    keys, sizes, votes, targets = map(np.concatenate, zip(*samples, strict=True))
    weights = np.sqrt(sizes) / np.sqrt(sizes).sum()
    weights = weights * (1 + POSITIVE_WEIGHT * targets / (weights @ targets))
    weights /= weights.sum()

    def compute_loss_and_gradient(offset: Array) -> tuple[float, Array]:
        logits = (
            ZERO_SHOT_WEIGHT * votes + keys @ (offset[:-1] / np.sqrt(WEIGHT_DECAY)).astype(np.float32) + 10 * offset[-1]
        )
        errors = (weights * (expit(logits) - targets)).astype(np.float32)
        loss = weights @ (np.logaddexp(0, logits) - targets * logits) + offset[:-1] @ offset[:-1] / 2
        return loss, np.append(errors @ keys / np.sqrt(WEIGHT_DECAY) + offset[:-1], 10 * errors.sum())

    # The variables are preconditioned, so that the loss has a similar curvature along all of them.
    solution = minimize(
        compute_loss_and_gradient,
        np.zeros(keys.shape[1] + 1),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": max_iterations},
    ).x
    return np.append(solution[:-1] / np.sqrt(WEIGHT_DECAY), 10 * solution[-1]).astype(np.float32)
