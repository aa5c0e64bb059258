"""Grouping of labelled superpoints into instances."""

import numpy as np

from pointserve.cloud import Array
from pointserve_partseg.partslip.scene_features import SceneFeatures
from pointserve_partseg.partslip.voting.votes import PartVotes

MIN_SPLIT_DISTANCE = 0.35  # the coverage distance at which two adjacent superpoints are separate instances
MIN_RELATIVE_SIZE = 0.15  # of the part's largest instance; a smaller component gets no instance


def group_instances(scene: SceneFeatures, votes: PartVotes, labels: Array) -> tuple[Array, Array, Array]:
    """Return each superpoint's instance id or -1, and each instance's label and score, by descending score."""
    graph = scene.graph
    edges = np.flatnonzero((labels[graph.first] == labels[graph.second]) & (labels[graph.first] >= 0))
    distances = _compute_coverage_distances(
        scene, votes, graph.first[edges], graph.second[edges], labels[graph.first[edges]]
    )
    components = graph.find_components(edges[distances < MIN_SPLIT_DISTANCE])
    component_labels, sizes = np.zeros(components.max() + 1, int), np.bincount(components, graph.sizes)
    component_labels[components], max_sizes = labels, np.zeros(len(votes.presence_scores) + 1)
    np.maximum.at(max_sizes, component_labels, sizes)
    mean_votes = np.bincount(components, graph.sizes * votes.superpoint_votes[np.arange(len(labels)), labels]) / sizes
    scores = votes.presence_scores[component_labels] * mean_votes * np.sqrt(sizes / max_sizes[component_labels])
    has_points = np.bincount(components, scene.point_counts) > 0  # a mesh's component may contain no vertex
    kept = np.flatnonzero(
        (component_labels >= 0) & (sizes >= MIN_RELATIVE_SIZE * max_sizes[component_labels]) & has_points
    )
    kept, instance_ids = kept[np.argsort(-scores[kept], kind="stable")], np.full(len(component_labels), -1, np.int32)
    instance_ids[kept] = np.arange(len(kept))
    return instance_ids[components], component_labels[kept], scores[kept]


def _compute_coverage_distances(
    scene: SceneFeatures, votes: PartVotes, first: Array, second: Array, labels: Array
) -> Array:
    """Return each edge's weighted Jaccard distance between its endpoints' coverage by their part's boxes.

    Only views that show both endpoints count.
    """
    difference, union = np.zeros(len(labels)), np.full(len(labels), 1e-9)
    for view, weights in zip(scene.views, votes.box_weights, strict=True):
        coverage = view.coverage[boxes := np.flatnonzero(weights.any(axis=1))]
        a, b = coverage[:, first], coverage[:, second]
        pair_weights = weights[boxes][:, labels] * np.minimum(view.visible_counts[first], view.visible_counts[second])
        difference, union = (
            difference + (pair_weights * np.abs(a - b)).sum(axis=0),
            union + (pair_weights * np.maximum(a, b)).sum(axis=0),
        )
    distances: Array = difference / union
    return distances
