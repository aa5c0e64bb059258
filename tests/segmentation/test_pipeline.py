import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.errors import Cancelled, InvalidInput
from pointserve.formats import read_cloud, read_file
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve.v1 import compact
from pointserve_segmentation.label_propagation import PROPAGATION_RADIUS_M
from pointserve_segmentation.pipeline import is_inside
from pointserve_segmentation.synthetic import generate_street_scan
from pointserve_segmentation.task import SEGMENT
from pointserve_segmentation.twodpass.training.scan_loader import estimate_training_sensor

RECORDED_COMMON_MEAN_IOU = 71.5  # percent, on SemanticKITTI sequence 08
TOLERANCE = 1.0


def transform_scan(points, matrix=None, translation=(0, 0, 0)):
    xyz = points[:, :3] @ np.transpose(np.eye(3) if matrix is None else matrix) + translation
    return np.column_stack([xyz, points[:, 3]])


def compute_agreement(first, second):
    return np.mean(first.labels == second.labels)


@pytest.fixture(params=["generated", "real"])
def points(request):
    return request.getfixturevalue("scan" if request.param == "generated" else "real_scan")


def test_labels_are_deterministic_and_invariant_to_point_order(segment, points):
    result, order = segment(points), np.random.default_rng(0).permutation(len(points))
    assert result.labels.shape == (len(points),)
    assert (result.warnings, sum(result.counts.values())) == ([], len(points))
    assert np.array_equal(segment(points).labels, result.labels)
    assert np.array_equal(segment(points[order]).labels, result.labels[order])


@pytest.mark.parametrize("height", [0, 1.2])
def test_invalid_points_and_outliers_get_no_label_and_affect_no_other(segment, points, height):
    points = transform_scan(points, translation=(0, 0, height)).astype(np.float32)
    outliers = [
        [np.nan, 1, 1, 0],
        [1, np.inf, 1, 0],
        [0, 0, 0, 9000],
        [1e6, 0, 0, 60000],
        [1, 1, -1e3, 0],
        [3e38, -3e38, 3e38, 0],
    ]
    insert_indices = np.random.default_rng(0).integers(len(points), size=6000)
    with_outliers = segment(np.insert(points, insert_indices, np.float32(outliers * 1000), axis=0))
    baseline = segment(points)
    assert np.array_equal(with_outliers.labels, np.insert(baseline.labels, insert_indices, -1))
    assert (
        with_outliers.counts["invalid"],
        with_outliers.counts["out_of_range"] - baseline.counts["out_of_range"],
    ) == (3000, 3000)


def test_labels_propagate_outside_bounds_only_within_radius(segment, points, starter):
    layout = starter.plan().layout
    result, inside = segment(points, confidence=True), is_inside(points, np.float32([layout.low, layout.high]))
    clamped = np.minimum(points[~inside, :3], [np.inf, np.inf, layout.high[2]])
    distance, nearest = KDTree(points[inside, :3]).query(clamped)
    assert np.array_equal(
        result.labels[~inside], np.where(distance < PROPAGATION_RADIUS_M, result.labels[inside][nearest], -1)
    )
    assert (result.counts["near_range"], result.counts["out_of_range"]) == (
        (distance < PROPAGATION_RADIUS_M).sum(),
        (distance >= PROPAGATION_RADIUS_M).sum(),
    )
    assert result.counts["near_range"] > 0
    assert np.array_equal(result.confidence > 0, result.labels >= 0)
    assert np.array_equal(result.labels, segment(points).labels)


@pytest.mark.parametrize("scale", [255, 65535])
def test_intensity_scale_is_estimated(segment, points, scale):
    result = segment(points * np.float32([1, 1, 1, scale]))
    assert result.settings["intensity_scale"] == scale
    assert compute_agreement(result, segment(points)) > 0.9995


def test_missing_constant_and_ignored_intensity_give_same_labels(segment, points):
    without_intensity = segment(points[:, :3])
    assert "intensity" in without_intensity.warnings[0]
    for fill_value in (7, np.nan):
        assert (
            compute_agreement(
                segment(np.column_stack([points[:, :3], np.full(len(points), fill_value, np.float32)])),
                without_intensity,
            )
            == 1
        )
    assert compute_agreement(segment(points, intensity_scale="none"), without_intensity) == 1
    assert compute_agreement(segment(points), without_intensity) > 0.6


@pytest.mark.parametrize("z_offset", [1.73, 0.6, -2.0])
def test_sensor_height_is_estimated(segment, points, z_offset):
    baseline, shifted = segment(points), transform_scan(points, translation=(0, 0, z_offset))
    result = segment(shifted)
    assert result.settings["sensor_height"] == pytest.approx(baseline.settings["sensor_height"] - z_offset, abs=0.03)
    assert "sensor height" in result.warnings[0]
    assert compute_agreement(result, baseline) > 0.88
    assert compute_agreement(segment(shifted, sensor_height=1.73 - z_offset), baseline) > 0.999


def test_scan_within_height_tolerance_is_not_translated(segment, points):
    for height in (1.58, 1.88):
        assert compute_agreement(segment(points, sensor_height=height), segment(points)) == 1


@pytest.mark.parametrize(
    ("axis", "degrees", "up"), [("x", -90, "y"), ("x", 90, "-y"), ("y", 90, "x"), ("x", 180, "-z")]
)
def test_up_axis_is_estimated_or_declared(segment, points, axis, degrees, up):
    rotated = transform_scan(points, Rotation.from_euler(axis, degrees, degrees=True).as_matrix().round())
    result = segment(rotated)
    assert f"{up} is up" in result.warnings[0]
    assert (
        compute_agreement(result, segment(points)) == compute_agreement(segment(rotated, up=up), segment(points)) == 1
    )


@pytest.mark.parametrize("degrees", [8, 25, 60])
@pytest.mark.parametrize("source", ["generated", "real"])
def test_tilted_scan_is_levelled(segment, request, source, degrees):
    points = (
        generate_street_scan() if source == "generated" else request.getfixturevalue("real_scan")
    )  # both at full density
    rotation = Rotation.from_euler("y", degrees, degrees=True).as_matrix()
    result, baseline = segment(transform_scan(points, rotation)), segment(points)
    assert "tilted" in result.warnings[0]
    assert compute_agreement(result, baseline) > 0.85
    assert compute_agreement(segment(transform_scan(points, rotation), **result.settings), result) == 1


def test_units_and_map_coordinates_lose_no_precision(segment, points):
    assert compute_agreement(segment(transform_scan(points, np.eye(3) * 1000), units="mm"), segment(points)) > 0.999
    utm = transform_scan(points, translation=(500_000, 5_000_000, 80))
    assert compute_agreement(segment(utm, extrinsics="1,0,0,-500000,0,1,0,-5000000,0,0,1,-80"), segment(points)) > 0.999
    with pytest.raises(InvalidInput, match="extrinsics"):
        segment(utm, frame="sensor")


def test_votes_are_deterministic_and_cancellable(segment, scan, starter):
    voted = segment(scan, votes=4)
    assert np.array_equal(voted.labels, segment(scan, votes=4).labels)
    assert 0.8 < compute_agreement(voted, segment(scan)) < 1
    cancellation_checks = iter([False] * 3)
    with pytest.raises(Cancelled):
        SEGMENT.load_model(starter, EngineConfig()).pipeline(
            SEGMENT.generate_cloud(0.05),
            SEGMENT.options(votes=8),
            RequestContext(lambda: next(cancellation_checks, True)),
        )


@pytest.mark.parametrize("points", [[[5, 0, -1.7, 0.3]], [[5, 0, -1.7, 0.3]] * 1000, [[63.99, 63.99, 7.99, 0]]])
def test_minimal_clouds_get_labels(segment, points):
    assert (segment(np.float32(points), votes=3, confidence=True).labels >= 0).all()


def test_kitti_scans_give_no_warnings(segment, kitti):
    for path in sorted(kitti.glob("sequences/*/velodyne/*.bin")):
        assert segment(read_file(path)).warnings == [], path


@pytest.mark.parametrize(
    ("name", "height"), [("nuscenes_hdl32.pcd.bin", 1.84), ("pandaset_pandar64.pcd", 1.7), ("livox.pcd", 0.8)]
)
def test_height_and_intensity_scale_are_estimated_for_other_sensors(segment, data, name, height):
    settings = segment(read_file(data / "sensors" / name)).settings
    assert (settings["sensor_height"], settings["intensity_scale"]) == (pytest.approx(height, abs=0.1), 255)


def test_bundled_model_accuracy_matches_card(starter, kitti):
    scores = SEGMENT.evaluate_model(
        SEGMENT.load_model(starter, EngineConfig(pool=ComputePool(2))), starter, kitti, None, SEGMENT.options()
    )
    assert scores["split"] == "08"
    assert "08" not in starter.card.training_data
    assert scores["mean_iou_of_8_common"] >= RECORDED_COMMON_MEAN_IOU - TOLERANCE
    assert scores["mean_iou_of_8_common"] == pytest.approx(starter.card.accuracy["mean_iou_of_8_common"], abs=0.2)


def test_levelling_and_compact_encoding_preserve_accuracy(segment, starter, kitti):
    """Both flip some labels where two classes nearly tie, but as often to the correct class as to a wrong one."""
    ids, accuracies = starter.card.label_ids, []
    for path in sorted(kitti.glob("sequences/08/velodyne/*.bin")):
        scan = np.fromfile(path, np.float32).reshape(-1, 4)
        true_ids = np.fromfile(path.parents[1] / "labels" / f"{path.stem}.label", "<u4") & 0xFFFF
        tilted = transform_scan(scan, Rotation.from_euler("y", 15, degrees=True).as_matrix())
        quantized = read_cloud(compact.encode_cloud(Cloud.from_array(scan)))
        predicted_ids = np.array([*ids, 0])[[segment(points).labels for points in (scan, tilted, quantized)]]
        accuracies.append((predicted_ids == true_ids)[:, np.isin(true_ids, ids)].mean(axis=1))
    original, *changed = np.mean(accuracies, axis=0)
    assert min(changed) > original - 0.005 > 0.75


@pytest.mark.parametrize("spread", [1e20, 1e200])
def test_points_beyond_max_coordinate_are_rejected(segment, spread):
    with pytest.raises(InvalidInput, match="from the cloud's median"):
        segment(np.random.default_rng(0).normal(0, spread, (500, 3)), units="m")


def test_training_sensor_estimate_uses_declared_units(scan):
    assert estimate_training_sensor(Cloud(scan[:, :3] * 1000, units="mm")).height_m == pytest.approx(1.7, abs=0.1)
