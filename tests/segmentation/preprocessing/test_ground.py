"""Ground normalization of downsampled and merged clouds."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree

from benchmarks.sensors import downsample_labelled_scan
from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.task import RequestContext
from pointserve_segmentation.preprocessing import ground
from pointserve_segmentation.synthetic import generate_street_scan
from pointserve_segmentation.task import SEGMENT


@pytest.fixture(scope="module")
def segment_without_ground_normalization(starter):
    """The bundled model with no `spacing` in its card, as release 0.2.0 wrote cards."""
    pipeline = SEGMENT.load_model(
        replace(starter, card=starter.card.model_copy(update={"spacing": None})), EngineConfig()
    ).pipeline
    return lambda points: pipeline(Cloud.from_array(points), SEGMENT.options(), RequestContext())


def test_single_scan_is_unchanged_in_any_order(real_scan):
    for points in (real_scan, np.random.default_rng(0).permutation(real_scan)):
        assert np.array_equal(ground.normalize_ground(points, ground.is_sparse(points, 0.03), is_merged=False), points)


def test_spacing_is_median_distance_to_nearest_distinct_point():
    points = generate_street_scan(0.5)
    distances = KDTree(points[:, :3]).query(points[:, :3], 2)[0][:, 1]
    assert ground.estimate_spacing(points.repeat(2, axis=0)) == pytest.approx(np.median(distances), rel=0.2)


def test_interpolation_improves_road_recall_after_downsampling(
    segment, segment_without_ground_normalization, real_scan
):
    reference = segment(real_scan)
    downsampled, labels = downsample_labelled_scan(real_scan, reference.labels, 0.2)
    is_road = labels == reference.classes.index("road")
    recall, baseline = (
        np.mean(run_pipeline(downsampled).labels[is_road] == labels[is_road])
        for run_pipeline in (segment, segment_without_ground_normalization)
    )
    assert recall > 0.7 and recall > baseline + 0.2


def test_smoothing_improves_road_recall_after_merging(segment, segment_without_ground_normalization):
    scan = generate_street_scan(1.0)
    reference = segment(scan)
    is_road = reference.labels == reference.classes.index("road")
    merged = np.concatenate([scan + np.array([0.7 * i, 0, 0.04 * (i - 1), 0]) for i in range(3)])
    smoothed, baseline = (
        run_pipeline(merged).labels[: len(scan)][is_road] == reference.labels[is_road]
        for run_pipeline in (segment, segment_without_ground_normalization)
    )
    assert smoothed.mean() > baseline.mean() + 0.1


@pytest.mark.parametrize("height", [0.01, 10])
def test_interpolation_adds_bounded_point_count(height):
    points = np.random.default_rng(0).uniform(0, (60, 60, height, 1), (5000, 4)).astype(np.float32)
    assert (
        len(points)
        < len(ground.normalize_ground(points, ground.is_sparse(points, 0.03), is_merged=False))
        <= 9 * len(points)
    )
