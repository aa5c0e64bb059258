"""Maps are levelled on their ground, not on roofs or canopy."""

import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.formats import read_file
from pointserve.task import RequestContext
from pointserve_segmentation.preprocessing.preprocessor import DEFAULT_SENSOR_HEIGHT_M, ScanPreprocessor
from pointserve_segmentation.preprocessing.sensor import CroppedScan
from pointserve_segmentation.schemas import SegmentOptions


def compute_model_heights(cloud):
    """Return each point's height above the model's ground, and whether it is inside the model's bounds."""
    preprocessor, heights, is_inside = (
        ScanPreprocessor.create_default(),
        np.full(len(cloud), np.nan),
        np.zeros(len(cloud), bool),
    )
    content = preprocessor.preprocess(cloud, SegmentOptions()).content
    if isinstance(content, CroppedScan):
        indices = content.inverse_indices
        return content.points[indices, 2] + DEFAULT_SENSOR_HEIGHT_M, indices < content.inside_count
    for tile in content.iter_tiles(RequestContext()):
        scan = preprocessor.align_tile(tile, 0, RequestContext())
        heights[tile.core_indices] = scan.points[scan.inverse_indices[tile.core_mask], 2] + DEFAULT_SENSOR_HEIGHT_M
        is_inside[tile.core_indices] = scan.inverse_indices[tile.core_mask] < scan.inside_count
    return heights, is_inside


@pytest.mark.parametrize(
    ("side", "roof_side", "roof_height", "slope"),
    [(144, 70, 8, 0), (144, 40, 25, 0), (144, 40, 10, 0.15), (60, 40, 2.8, 0), (48, 40, 12, 0)],
)
def test_terrain_excludes_roofs(side, roof_side, roof_height, slope):
    x, y, z = np.random.default_rng(0).uniform(-0.5, 0.5, (3, 3 * side**2)) * [[side], [side], [0.02]]
    is_roof = np.maximum(np.abs(x), np.abs(y)) < roof_side / 2
    z += np.where(is_roof, roof_height, slope * (x + 10 * np.sin(y / 15)))
    heights, is_inside = compute_model_heights(Cloud(np.column_stack([x + 500_000, y + 5_000_000, z + 80])))
    assert is_inside.mean() > 0.999
    assert np.mean(np.abs(heights[~is_roof]) < 1.5) > 0.95 and np.mean(heights[is_roof] > 2) > 0.99


@pytest.mark.parametrize("name", ["pl-m-33-45-d_15", "us-neon-abby_00"])
def test_airborne_tiles_are_levelled_on_their_classified_ground(data, name):
    cloud = read_file(data / f"aerial/train/{name}.laz")
    heights, is_inside = compute_model_heights(cloud)
    assert is_inside.mean() > 0.99
    assert np.mean(np.abs(heights[cloud.fields["classification"] == 2]) < 1.5) > 0.97
