"""Each network call has bounded size, and chunks cover every point."""

import numpy as np
import pytest

from pointserve.errors import Cancelled
from pointserve.geometry.voxel_grid import voxelize
from pointserve.task import RequestContext
from pointserve_segmentation.preprocessing import chunks, world_frame
from pointserve_segmentation.twodpass.config import NETWORK_CONFIGS

BOUNDS = NETWORK_CONFIGS["starter"].bounds.astype(float)


def create_points(count, size):
    return np.random.default_rng(0).uniform(0, (*size, 1), (count, 4)).astype(np.float32)


@pytest.mark.parametrize(
    ("count", "size"),
    [(400_000, (40, 40, 7)), (110_000, (63, 63, 0.01)), (2_100_000, (8, 8, 0.01)), (2_100_000, (0, 0, 0))],
    ids=["canopy", "interpolated ground", "dense ground", "coincident points"],
)
def test_network_calls_are_bounded_and_cover_every_point(count, size):
    points = create_points(count, size)

    def predict_positions(chunk):
        assert len(chunk) <= chunks.MAX_POINTS
        assert len(voxelize(chunk[:, :3], chunks.VOXEL_SIZE_M)) <= chunks.MAX_VOXELS
        return {"x": chunk[:, 0], "y": chunk[:, 1]}

    predictions = chunks.ChunkedPredictor(predict_positions, 0.03, False, RequestContext()).predict_points(
        points, BOUNDS
    )
    assert (
        np.abs(np.column_stack([predictions["x"], predictions["y"]]) - points[:, :2]).max()
        < chunks.DOWNSAMPLE_VOXEL_SIZE_M
    )


def test_cancellation_stops_at_the_next_chunk():
    call_sizes = []

    def record_call(chunk):
        call_sizes.append(len(chunk))
        return {"x": chunk[:, 0]}

    predictor = chunks.ChunkedPredictor(record_call, None, False, RequestContext(lambda: bool(call_sizes)))
    with pytest.raises(Cancelled):
        predictor.predict_points(create_points(400_000, (40, 40, 7)), BOUNDS)
    assert len(call_sizes) == 1


@pytest.mark.parametrize("offset", [0, 1000])
def test_chunked_scan_matches_unchunked_labels(segment, real_scan, monkeypatch, offset):
    points = real_scan + np.float32([offset, 0, 0, 0])
    expected = segment(points)
    monkeypatch.setattr(chunks, "MAX_VOXELS", 25_000)
    monkeypatch.setattr(world_frame, "ESTIMATION_SAMPLE_SIZE", 60_000)
    monkeypatch.setattr(world_frame, "BATCH_SIZE", 50_000)
    result = segment(points, confidence=True)
    assert sum(result.counts.values()) == len(points) and result.counts["in_range"] > 0.98 * len(points)
    assert np.array_equal(result.confidence > 0, result.labels >= 0)
    assert np.mean(result.labels == expected.labels) > 0.93
