"""The `scans` and `batching` GPU paths. Without a GPU, the kernels run under the Triton language's interpreter."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.engines.cuda.network import FusedNetwork
from pointserve.engines.cuda.scan_batches import NetworkInputs, NetworkOutputs
from pointserve.engines.cuda.scans import ScanDevice
from pointserve.engines.gpu_paths import VARIABLE
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_segmentation.pipeline import Predictor, SegmentationPipeline
from pointserve_segmentation.preprocessing.device_cloud import upload_cloud
from pointserve_segmentation.preprocessing.preprocessor import ScanPreprocessor
from pointserve_segmentation.preprocessing.scan_statistics import compute_scan_statistics
from pointserve_segmentation.preprocessing.sensor import SensorConfig, transform_and_crop
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.synthetic import generate_street_scan
from pointserve_segmentation.twodpass.serving import load_model
from tests.support.networks import NESTED_CONFIG, generate_points, make_random_network, write_test_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes on NaN with NumPy

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TRANSFORM = np.array([[0.8, -0.6, 0.01, 0.3], [0.6, 0.8, 0.02, -0.1], [-0.02, -0.01, 1, 0.05]])


class CoordinatePredictor(Predictor):
    """Labels that differ between neighbouring points, so that propagation from a wrong source is detected."""

    def predict_labels(self, points):
        return (np.abs(points[:, :3] * 1000).sum(axis=1) % 19).astype(np.int16)


def predict_uploaded(points, map_labels):
    labels = CoordinatePredictor().predict_labels(points.cpu().numpy())
    return map_labels(torch.tensor(labels, device=DEVICE)).cpu().numpy()


@pytest.fixture(scope="module")
def scan_device():
    return ScanDevice(DEVICE, torch.cuda.Stream() if DEVICE.type == "cuda" else None, predict_uploaded)


@pytest.fixture(scope="module")
def rows():
    """A scan with invalid points, points near the sensor, and points on both sides of the bounds."""
    rng = np.random.default_rng(0)
    boundary = rng.uniform([61, -3, 5, 0], [67, 3, 12, 1], (60, 4))
    invalid = [[0, 0, 0, 1], [np.nan, 1, 1, 1], [1, np.inf, 1, 1], [3e38, 3e38, 1, 1], [5, 5, 1, np.nan]]
    parts = [generate_street_scan(0.04), boundary, rng.uniform(-1, 1, (20, 4)), invalid]
    return rng.permutation(np.concatenate(parts).astype(np.float32))


INPUT_VARIANTS = {
    "unchanged": lambda rows: rows,
    "tied heights": lambda rows: np.column_stack([rows[:, 0].round(), rows[:, 1], rows[:, 2].round(), rows[:, 3]]),
    "no intensity": lambda rows: rows[:, :3],
    "zero intensity": lambda rows: rows * np.float32([1, 1, 1, 0]),
    "8-bit intensity": lambda rows: rows * np.float32([1, 1, 1, 255]),
    "16-bit intensity": lambda rows: rows * np.float32([1, 1, 1, 65535]),
    "signed intensity": lambda rows: rows - np.float32([0, 0, 0, 0.5]),
    "no valid point": lambda rows: np.zeros_like(rows[:1]),
}


@pytest.mark.parametrize("variant", INPUT_VARIANTS)
def test_statistics_equal_the_cpu_path(rows, scan_device, variant):
    cloud = Cloud.from_array(INPUT_VARIANTS[variant](rows))
    transform = np.eye(3, 4) if variant == "tied heights" else TRANSFORM
    actual = compute_scan_statistics(upload_cloud(cloud, scan_device), transform, ComputePool())
    np.testing.assert_equal(actual, compute_scan_statistics(cloud, transform, ComputePool()))


@pytest.mark.parametrize(("intensity_scale", "min_range_m"), [(0.7, 1.0), (None, 0.0)])
def test_cropped_scan_equals_the_cpu_path(rows, scan_device, intensity_scale, min_range_m):
    cloud, bounds = Cloud.from_array(rows), np.float32([[-20, -30, -4.8], [30, 20, 1]])
    sensor = SensorConfig("m", "z", TRANSFORM, 2.1, intensity_scale, min_range_m=min_range_m, position=TRANSFORM[:, 3])
    expected = transform_and_crop(cloud, sensor, 1.73, 1.0, bounds)
    actual = transform_and_crop(upload_cloud(cloud, scan_device), sensor, 1.73, 1.0, bounds)
    assert actual.device_partition and expected.outside_count and bool(expected.excluded_count) == bool(min_range_m)
    np.testing.assert_equal(actual[1:-1], expected[1:-1])
    np.testing.assert_equal(actual.inside_points, expected.inside_points)
    np.testing.assert_equal(actual.outside_points, expected.outside_points)


@pytest.mark.parametrize(
    ("dtype", "offset_m", "spacing_m", "is_labelled_on_device"),
    [
        (np.float32, 0, None, True),
        (np.float32, 0, 0.03, False),
        (np.float64, 0, None, False),
        (np.float32, 500, None, False),
    ],
    ids=["usual", "sparse", "float64", "world frame"],
)
def test_pipeline_equals_the_cpu_path(starter, rows, scan_device, dtype, offset_m, spacing_m, is_labelled_on_device):
    device_calls = []

    def record_call(points, map_labels):
        device_calls.append(len(points))
        return predict_uploaded(points, map_labels)

    cloud = Cloud.from_array((rows + np.array([offset_m, 0, 0, 0])).astype(dtype))
    preprocessor = replace(ScanPreprocessor.create_default(), training_spacing_m=spacing_m)
    expected, actual = (
        SegmentationPipeline(starter, CoordinatePredictor(), replace(preprocessor, scan_device=device))(
            cloud, SegmentOptions(), RequestContext()
        )
        for device in (None, replace(scan_device, predict=record_call))
    )
    assert bool(device_calls) == is_labelled_on_device
    assert offset_m or expected.details["counts"]["near_range"] > 10
    assert (actual.details, actual.warnings) == (expected.details, expected.warnings)
    np.testing.assert_equal(actual.arrays, expected.arrays)


def test_batched_scan_equals_the_scan_alone(tmp_path):
    config = replace(NESTED_CONFIG, scales=(2,), cells=(64, 64, 8))  # small, since the interpreter is slow
    model = write_test_model(make_random_network(config), tmp_path / "tiny")
    network = FusedNetwork(model.plan(), model.load_weights(), DEVICE)
    first, second = torch.tensor(generate_points(50, spread=1), device=DEVICE).split([20, 30])
    inputs = NetworkInputs.allocate_buffers(64, True, DEVICE)
    inputs.write_scans([second, second])  # leaves stale rows
    inputs.write_scans([first, second])
    batch, alone = (NetworkOutputs.from_logits(*network(*arguments)) for arguments in (inputs, [second]))
    logits, voxel_indices = batch.select_logits(slice(20, 50))
    assert torch.equal(voxel_indices, alone.voxel_indices)
    # The interpreter uses NumPy's matrix product, whose rounding depends on a row's index.
    assert (logits[: len(alone.logits)] - alone.logits).abs().max() <= (0 if DEVICE.type == "cuda" else 1e-3)
    assert torch.equal(batch.labels[20:50], alone.labels)


@pytest.mark.gpu
@pytest.mark.parametrize("paths", ["scans", "batching", "scans,batching"])
def test_concurrent_requests_equal_the_default_path(starter, monkeypatch, paths):
    scan = generate_street_scan(1.0)
    requests = [
        (Cloud.from_array(points), SegmentOptions(confidence=confidence))
        for points in (scan, scan[::-1] * np.float32([-1, 1, 1, 255]), scan[: len(scan) // 2], scan[::9])
        for confidence in (False, True)
    ]
    results = []
    for value in ("", paths):
        monkeypatch.setenv(VARIABLE, value)
        pipeline = load_model(starter, EngineConfig("cuda")).pipeline
        with ThreadPoolExecutor(8) as executor:
            futures = [executor.submit(pipeline, *request, RequestContext()) for request in requests * 4]
        results.append([future.result() for future in futures])
    for expected, actual in zip(*results, strict=True):
        assert (actual.details, actual.warnings) == (expected.details, expected.warnings)
        np.testing.assert_equal(actual.arrays, expected.arrays)
