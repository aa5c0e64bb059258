"""CPU time of the airborne model's height above ground, and its error at held-out ground points.

python -m benchmarks.height_above_ground CLASSIFIED.laz...
"""

import sys
import time
from pathlib import Path

import numpy as np

from pointserve.formats import read_file
from pointserve.models.asprs_codes import GROUND
from pointserve_segmentation.aerial.ground_surface import compute_height_above_ground

HELD_OUT_FRACTION = 0.1


def measure_file(path: Path) -> str:
    cloud = read_file(path)
    is_finite = np.isfinite(cloud.xyz).all(axis=1)
    xyz, is_ground = cloud.xyz[is_finite], cloud.fields["classification"][is_finite] == GROUND
    is_held_out = is_ground & (np.random.default_rng(0).random(len(xyz)) < HELD_OUT_FRACTION)
    compute_height_above_ground(xyz, is_ground)
    start_s = time.process_time()
    heights = compute_height_above_ground(xyz, is_ground & ~is_held_out)
    seconds_per_million = (time.process_time() - start_s) / len(xyz) * 1e6
    median_m, high_m = np.percentile(np.abs(heights[is_held_out]), [50, 95])
    return (
        f"{path.name}: {len(xyz):,} points, {seconds_per_million:.3f} s per million, "
        f"error {median_m:.3f} m (median) and {high_m:.3f} m (95th percentile)"
    )


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(measure_file(Path(argument)))
