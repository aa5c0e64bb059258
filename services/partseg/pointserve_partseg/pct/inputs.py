"""One shape's network inputs: its features, and the sampling, grouping and interpolation indices of each level."""

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.sampling import compute_idw_weights, find_nearest_neighbours, sample_farthest_points
from pointserve_partseg.pct.config import NetworkConfig


def build_inputs(points: Array, config: NetworkConfig, is_per_point: bool) -> dict[str, Array]:
    """Build the inputs for `points`, (config.points, config.features), in farthest-point order unless `as_given`.

    `is_per_point` adds the interpolation indices (`sources_L`) and weights (`shares_L`) for feature propagation.
    """
    inputs: dict[str, Array] = {"points": points.astype(np.float32)}
    xyz = points[:, :3]
    for level, group in enumerate(config.groups):
        centres = np.arange(group.centres, dtype=np.int32)
        if config.as_given:  # the reference implementation's sampler skips points at the origin
            centres = sample_farthest_points(xyz, group.centres, excluded_mask=np.square(xyz).sum(axis=1) <= 1e-3)
        inputs[f"centres_{level}"] = centres
        inputs[f"neighbours_{level}"] = find_nearest_neighbours(xyz[centres], xyz, group.neighbours)[0]
        if is_per_point:
            inputs[f"sources_{level}"], inputs[f"shares_{level}"] = compute_idw_weights(xyz, xyz[centres])
        xyz = xyz[centres]
    return inputs
