"""Preprocessing for the released classifier, which expects y up, the unit ball and the input's point order."""

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.geometry.sampling import sample_farthest_points
from pointserve.geometry.transforms import TO_Z_UP, transform_points
from pointserve.task import RequestContext
from pointserve_partseg.pct.config import NetworkConfig
from pointserve_partseg.pct.inputs import build_inputs
from pointserve_partseg.preprocessing.normalization import NormalizedShape, normalize_shape
from pointserve_partseg.preprocessing.sampling import DENSE_POINT_COUNT
from pointserve_partseg.preprocessing.up_axis.estimator import UpAxisEstimate, estimate_up_axis


def build_reference_inputs(
    cloud: Cloud, declared_up: str | None, config: NetworkConfig, context: RequestContext
) -> tuple[NormalizedShape, UpAxisEstimate, dict[str, Array]]:
    """Build the network's inputs. An already normalized cloud is used unchanged, to reproduce the reference logits."""
    with context.time_stage("prepare"):
        shape = normalize_shape(cloud)
    points, up_estimate = shape.surface_xyz, estimate_up_axis(shape, declared_up, "y", context)
    with context.time_stage("prepare"):
        if len(cloud) == len(shape.xyz) == config.points and _is_normalized(cloud.xyz):
            points = cloud.xyz.astype(np.float32)
            up_estimate = (
                up_estimate
                if declared_up or up_estimate.up == "y"
                else UpAxisEstimate("y", alternatives=(up_estimate.up,))
            )
        points = points[:: max(1, len(points) // (2 * DENSE_POINT_COUNT))]
        indices = (
            sample_farthest_points(points, config.points)
            if len(points) > config.points
            else np.arange(config.points) % len(points)
        )
        y_up_xyz = transform_points(points[indices], TO_Z_UP["y"].T @ TO_Z_UP[up_estimate.up])
        return shape, up_estimate, build_inputs(y_up_xyz, config, is_per_point=False)


def _is_normalized(xyz: Array) -> bool:
    return bool(0.8 < np.linalg.norm(xyz, axis=1).max() < 1.05 and np.linalg.norm(xyz.mean(axis=0)) < 0.25)
