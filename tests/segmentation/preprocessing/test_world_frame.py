"""Clouds whose origin is not a sensor."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.errors import Cancelled, InvalidInput, TooLarge
from pointserve.task import RequestContext
from pointserve_segmentation.task import SEGMENT

UTM_OFFSET = np.array([500_000, 5_000_000, 80, 0])
METRES_PER_DEGREE = np.array([73_171.79, 111_209.74, 1, 1])  # at 49° north


def compute_agreement(first, second):
    return np.mean(first.labels == second.labels)


@pytest.fixture(scope="module")
def street(scan):
    """Five scans along x, on a 5% slope that rises beyond the model's bounds."""
    points = np.concatenate([scan + np.array([60 * i, 0, 0, 0]) for i in range(5)])
    points[:, 2] += 0.05 * points[:, 0]
    return points


@pytest.mark.parametrize(
    "translation", [UTM_OFFSET, (456_789.3, 5_432_101.7, 113.3, 0), (500, 0, 0, 0), (0, 0, 300, 0)]
)
def test_georeferenced_scan_is_recentred(segment, scan, translation):
    result = segment(scan + np.array(translation, float))
    assert result.warnings == ["the origin is not at a sensor, so the cloud was re-centred; `frame` overrides this"]
    assert compute_agreement(result, segment(scan)) > (0.99 if translation is UTM_OFFSET else 0.8)
    assert compute_agreement(segment(scan + np.array(translation, float), **result.settings), result) == 1


def test_world_frame_settings_apply_at_another_position(segment, scan):
    first = segment(scan + UTM_OFFSET)
    assert compute_agreement(segment(scan + UTM_OFFSET + (4000, 0, 40, 0), **first.settings), first) > 0.999


@pytest.mark.parametrize("translation", [0 * UTM_OFFSET, UTM_OFFSET])
def test_street_map_is_tiled(segment, scan, street, translation):
    result = segment(street + translation, confidence=True)
    assert "tiles" in result.warnings[0] and sum(result.counts.values()) == len(street)
    assert result.counts["in_range"] > 0.995 * len(street)
    assert np.array_equal(result.confidence > 0, result.labels >= 0)
    assert np.mean(result.labels == np.tile(segment(scan).labels, 5)) > 0.7


def test_map_labels_are_invariant_to_order_axes_and_outliers(segment, street):
    baseline, order = segment(street + UTM_OFFSET), np.random.default_rng(0).permutation(len(street))
    assert np.array_equal(segment((street + UTM_OFFSET)[order]).labels, baseline.labels[order])
    y_up = segment((street + UTM_OFFSET)[:, [0, 2, 1, 3]] * (1, 1, -1, 1))
    assert y_up.settings["up"] == "y" and compute_agreement(y_up, baseline) > 0.99
    outliers = [[0, 0, 0, 0], [np.nan, 0, 0, 0], [1e30, -1e30, 0, 0], [1e6, 5e6, 0, 0], [502_000, 5e6, 80, 0]]
    with_outliers = segment(np.vstack([outliers, street + UTM_OFFSET]))
    assert (with_outliers.labels[:5] == -1).all() and np.mean(with_outliers.labels[5:] == baseline.labels) > 0.999
    assert with_outliers.counts["invalid"] == 2


def test_map_request_can_be_cancelled(starter, street):
    cancellation_checks = iter([False] * 5)
    with pytest.raises(Cancelled):
        SEGMENT.load_model(starter, EngineConfig()).pipeline(
            Cloud.from_array(street), SEGMENT.options(), RequestContext(lambda: next(cancellation_checks, True))
        )


def test_tiling_rejects_too_many_tiles(segment):
    with pytest.raises(TooLarge, match="tiles"):
        segment(np.random.default_rng(0).uniform(0, (5e4, 5e4, 10), (50_000, 3)))


def test_too_sparse_map_gets_no_labels_and_skips_network(segment):
    points = np.random.default_rng(0).uniform(0, (3000, 3000, 2, 1), (50_000, 4)) + UTM_OFFSET
    result = segment(points)
    assert (result.labels == -1).all() and result.counts["out_of_range"] == len(points)
    assert "too far apart" in result.warnings[-1] and "network" not in result.timings_ms


def test_sparse_flat_map_is_labelled_as_ground_with_warning(segment):
    result = segment(np.random.default_rng(0).uniform(0, (150, 40, 0.02), (6000, 3)) + UTM_OFFSET[:3])
    ground = [result.classes.index(name) for name in ("road", "parking", "sidewalk", "other-ground", "terrain")]
    assert np.isin(result.labels, ground).mean() > 0.8 and "sparser" in result.warnings[-1]


@pytest.mark.parametrize("distance_m", [20, 40, 70, 500])
def test_odometry_frame_scan_is_recentred_despite_previous_settings(segment, starter, scan, distance_m):
    first, later = segment(scan), scan + np.array([distance_m, 0, 0.05 * distance_m, 0], np.float32)
    pipeline = SEGMENT.load_model(starter, EngineConfig()).pipeline
    result = pipeline(Cloud.from_array(later), SEGMENT.options(), RequestContext(session_state=first.settings))
    assert result.settings["frame"] == "world" and compute_agreement(result, first) > 0.8
    assert compute_agreement(segment(later), result) == 1


def test_degrees_are_converted_if_declared_and_otherwise_rejected(segment, scan):
    for height in (0, 110):
        degrees = scan / METRES_PER_DEGREE + (8.4, 49, height, 0)
        with pytest.raises(InvalidInput, match="units=degrees"):
            segment(degrees)
    declared = segment(degrees, units="degrees")
    assert compute_agreement(declared, segment(scan)) > 0.8
    assert compute_agreement(segment(Cloud(degrees[:, :3], scan[:, 3], units="degrees")), declared) == 1
    with pytest.raises(InvalidInput, match="not a longitude"):
        segment(scan + UTM_OFFSET, units="degrees")


@pytest.mark.parametrize(("units", "factor", "name"), [("mm", 1000, "millimetres"), ("cm", 100, "centimetres")])
@pytest.mark.parametrize("translation", [0 * UTM_OFFSET, UTM_OFFSET])
def test_small_units_are_converted_if_declared_and_otherwise_rejected(segment, scan, units, factor, name, translation):
    xyz = (scan + translation)[:, :3] * factor
    with pytest.raises(InvalidInput, match=f"{name}; pass units={units}"):
        segment(xyz)
    assert compute_agreement(segment(Cloud(xyz, scan[:, 3], units=units)), segment(scan)) > 0.99


def test_height_units_may_differ_from_horizontal_units(segment, scan):
    cloud = Cloud((scan + UTM_OFFSET)[:, :3] / (1, 1, 0.3048), scan[:, 3], units="m", height_units="ft")
    result = segment(cloud)
    assert compute_agreement(result, segment(scan + UTM_OFFSET)) > 0.999
    assert compute_agreement(segment(cloud, **result.settings), result) == 1


def test_wall_above_bounds_gets_labels(segment, scan):
    wall = np.mgrid[-10:10:0.2, 12:13, -1.6:30:0.2, 0.3:1].reshape(4, -1).T
    labels = segment(np.vstack([wall[::4], scan]), frame="sensor").labels[: len(wall[::4])]
    assert (labels >= 0).all()


@pytest.mark.parametrize("max_range", [18, 100])
def test_undeclared_feet_are_rejected(segment, scan, max_range):
    points = scan[np.hypot(*scan[:, :2].T) < max_range]
    in_feet = points / [0.3048, 0.3048, 0.3048, 1]
    with pytest.raises(InvalidInput, match="units=ft or units=m"):
        segment(in_feet)
    assert compute_agreement(segment(in_feet, units="ft"), segment(points)) > 0.99


def test_tilted_map_is_levelled_before_tiling(segment, street):
    baseline, tilted = segment(street + UTM_OFFSET), street.copy()
    tilted[:, :3] = Rotation.from_euler("x", 60, degrees=True).apply(street[:, :3])
    result = segment(tilted + UTM_OFFSET)
    assert result.counts["in_range"] > 0.995 * len(street) and compute_agreement(result, baseline) > 0.75
