"""Sensors that the bundled model was not trained on."""

import numpy as np
import pytest

from benchmarks.sensors import compute_merged_recalls
from pointserve.formats import read_file
from pointserve_segmentation.synthetic import generate_street_scan

RECORDED_MEAN_RECALL = 77.8  # percent, on nuScenes without intensity; 78.0 with it
TOLERANCE = 1.0


@pytest.mark.parametrize("options", [{}, {"intensity_scale": "none"}])
def test_nuscenes_recall_does_not_regress(segment, unpacked_set, options):
    assert (
        compute_merged_recalls(segment, unpacked_set("nuscenes"), **options)["mean"] >= RECORDED_MEAN_RECALL - TOLERANCE
    )


@pytest.mark.parametrize(
    "name", ["livox.pcd", "nuscenes_hdl32.pcd.bin", "pandaset_pandar64.pcd", "rellis_ouster64.bin"]
)
def test_long_range_scan_stays_in_sensor_frame(segment, data, name):
    result = segment(read_file(data / "sensors" / name))
    assert result.settings["sensor_height"] and "frame" not in result.settings
    assert np.bincount(result.labels[result.labels >= 0]).max() < 0.8 * result.counts["in_range"]


@pytest.mark.parametrize("beam_stride", [2, 4])
def test_labels_mostly_agree_with_fewer_beams(segment, beam_stride):
    scan = generate_street_scan(0.5)
    elevations = np.arctan2(scan[:, 2], np.hypot(scan[:, 0], scan[:, 1]))
    beam_mask = np.unique(np.degrees(elevations).round(1), return_inverse=True)[1] % beam_stride == 0
    assert np.mean(segment(scan[beam_mask]).labels == segment(scan).labels[beam_mask]) > 0.6
