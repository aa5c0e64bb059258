import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from pointserve.datasets import open_labelled_dataset
from pointserve.geometry.voxel_grid import compute_group_means
from pointserve.runtime.compute_pool import ComputePool
from pointserve_instance.average_precision import AveragePrecisionAccumulator, PredictedInstances
from pointserve_instance.ground_truth import renumber_instances
from pointserve_instance.hais.aggregation import aggregate_proposals, vote_labels_by_centre
from pointserve_instance.hais.clustering import find_connected_components
from pointserve_instance.hais.config import PAPER_NETWORK_CONFIG, ClassStatistics, ModelConfig
from pointserve_instance.hais.training.scenes import LabelledScene, compute_class_statistics


@pytest.mark.parametrize("seed", range(12))
def test_connected_components_match_brute_force_in_any_order(seed):
    rng = np.random.default_rng(seed)
    clusters = rng.uniform(-0.2, 0.2, (15, 3)).repeat(40, axis=0) + rng.normal(0, rng.uniform(0.001, 0.02), (600, 3))
    xyz = np.concatenate([clusters, clusters[:20], rng.uniform(-0.2, 0.2, (600, 3)) * [1, 1, rng.random()]]).astype(
        np.float32
    )
    component_ids, count = find_connected_components(xyz, 0.03)
    true_count, truth = connected_components(cdist(xyz, xyz) < 0.03)
    assert count == true_count == len(np.unique(np.column_stack([component_ids, truth]), axis=0))
    order = rng.permutation(len(xyz))
    assert np.array_equal(find_connected_components(xyz[order], 0.03)[0], component_ids[order])


@pytest.mark.parametrize("x_extent", [0.05, 2.0], ids=["thin slabs", "thick slabs"])
def test_connected_components_do_not_depend_on_thread_count(x_extent):
    side = (0.5 / x_extent) ** 0.5
    xyz = (np.random.default_rng(0).random((30_000, 3)) * [x_extent, side, side]).astype(np.float32)
    xyz *= 1.15  # near the percolation threshold, so that most links matter
    expected_ids, expected_count = find_connected_components(xyz, 0.025)
    component_ids, count = find_connected_components(xyz, 0.025, ComputePool(8))
    assert 1000 < count == expected_count < 20_000
    assert np.array_equal(component_ids, expected_ids)


def test_fragment_merges_into_same_class_primary_within_bandwidth():
    config = ModelConfig(
        size=PAPER_NETWORK_CONFIG, usual=[None, ClassStatistics(1000, 0.4), ClassStatistics(1000, 0.4)]
    )
    clusters = [  # x, points, class
        (0.0, 400, 1),
        (0.3, 150, 1),  # within the class's radius
        (0.3, 150, 2),  # of another class
        (0.6, 150, 1),  # too far, and large enough for a separate proposal
        (2.0, 40, 1),  # too far, and too small
        (5.0, 6400, 1),
        (5.7, 10, 1),  # within the 0.8 m bandwidth of 6,400 points
        (9.0, 500, 0),  # stuff
    ]
    x, sizes, labels = np.array(clusters).T
    cluster_ids = np.arange(len(clusters)).repeat(sizes.astype(int))
    proposals, classes = aggregate_proposals(
        np.outer(x[cluster_ids], [1, 0, 0]).astype(np.float32), labels[cluster_ids].astype(int), config
    )
    actual_clusters = [
        sorted(set(cluster_ids[indices].tolist()))
        for indices in np.split(proposals.point_indices, proposals.starts[1:-1])
    ]
    assert (actual_clusters, classes.tolist()) == ([[0, 1], [3], [5, 6], [2]], [1, 1, 1, 2])


def test_vote_labels_by_centre_assigns_weighted_majority():
    shifted_xyz = np.random.default_rng(0).normal(0, 0.03, (300, 3)) + np.repeat(
        [[0, 0, 0], [0, 0, 0], [0.6, 0, 0]], 100, 0
    )
    labels, confidence = np.repeat([4, 5, 6], 100), np.repeat([0.5, 0.9, 0.3], 100)
    assert np.array_equal(vote_labels_by_centre(shifted_xyz, labels, confidence), np.repeat([5, 5, 6], 100))


def test_aggregation_recovers_instances_from_noisy_offsets(unpacked_set):
    def iter_scenes(training):
        for cloud, labels, instances in (
            sample.read() for sample in open_labelled_dataset(unpacked_set("rooms"), None, training).samples
        ):
            yield LabelledScene(cloud.xyz, cloud.xyz, labels, renumber_instances(labels, instances, np.arange(20) > 1))

    statistics = compute_class_statistics(list(iter_scenes(True)), 20, PAPER_NETWORK_CONFIG)
    config = ModelConfig(
        size=PAPER_NETWORK_CONFIG,
        usual=[None, None, *(class_statistics or ClassStatistics(1000, 0.4) for class_statistics in statistics[2:])],
    )
    accumulator, rng = AveragePrecisionAccumulator(list(map(str, range(20)))), np.random.default_rng(0)
    for xyz, _, labels, true_ids in iter_scenes(False):
        centres = compute_group_means(xyz, true_ids + 1, true_ids.max() + 2)[true_ids + 1]
        proposals, classes = aggregate_proposals(
            centres + rng.normal(0, 0.01, xyz.shape).astype(np.float32), labels, config
        )
        predicted_ids = np.full(len(xyz), -1)
        predicted_ids[proposals.point_indices] = proposals.get_proposal_ids()
        accumulator.add_scene(PredictedInstances(predicted_ids, classes, np.ones(len(classes))), labels, true_ids)
    assert accumulator.compute_summary()["AP50"] >= 95


def compute_ap_scores(truth, predictions):
    """Return AP, AP50 and AP25 for one class. `truth` is (start, end) point ranges; `predictions` add a score."""
    true_ids, predicted_ids = np.full(2000, -1), np.full(2000, -1)
    for target, ranges in ((true_ids, truth), (predicted_ids, predictions)):
        for i, (first, end, *_) in enumerate(ranges):
            target[first:end] = i
    accumulator = AveragePrecisionAccumulator(["chair"])
    accumulator.add_scene(
        PredictedInstances(
            predicted_ids, np.zeros(len(predictions), int), np.array([prediction[2] for prediction in predictions])
        ),
        np.zeros(2000, int),
        true_ids,
    )
    return [accumulator.compute_summary()[name] for name in ("AP", "AP50", "AP25")]


@pytest.mark.parametrize(
    ("truth", "predictions", "expected"),
    [
        ([(0, 200), (200, 400)], [(0, 200, 0.9), (200, 400, 0.8)], [100, 100, 100]),
        ([(0, 200), (200, 400)], [(0, 200, 0.9)], [50, 50, 50]),
        ([(0, 200)], [], [0, 0, 0]),
        ([(0, 200)], [(0, 145, 0.9)], [55.6, 100, 100]),  # a true positive at five of the nine thresholds
        ([(0, 200)], [(0, 200, 0.5), (1000, 1200, 0.9)], [100, 100, 100]),  # no true instance: ignored
        ([(0, 200), (200, 290)], [(0, 200, 0.5), (200, 300, 0.9)], [100, 100, 100]),  # too small to score: ignored
        ([(0, 200), (200, 1200)], [(0, 200, 0.5), (200, 400, 0.9)], [12.5, 12.5, 12.5]),  # a false positive first
        ([(0, 400)], [(0, 200, 0.9), (200, 400, 0.8)], [0, 0, 100]),
    ],
)
def test_average_precision_follows_scannet_rules(truth, predictions, expected):
    assert compute_ap_scores(truth, predictions) == expected
