"""Batches of locations for training the aggregator."""

from typing import Any

import numpy as np

from pointserve.cloud import Array
from pointserve_placerec.aggregator.inputs import build_aggregator_input
from pointserve_placerec.preprocessing.bev import rotate_xy
from pointserve_placerec.training.locations import TrainingLocation

MIN_NEGATIVE_DISTANCE_M = 50.0
CENTRE_OFFSET_STD_M = (4.0, 1.0)  # of a view's centre, along and across the road


class AggregatorBatchSampler:
    """Each location gives three views: a query and two submaps.

    Its two roadsides may be warped and taken from different locations. This synthesizes new locations, so that a short
    sequence gives enough variety.
    """

    def __init__(self, locations: list[TrainingLocation], batch_size: int, has_visual_queries: bool) -> None:
        self.locations, self.batch_size, self.has_visual_queries = locations, batch_size, has_visual_queries

    def __call__(self, rng: np.random.Generator) -> dict[str, Any]:
        rows, left_locations = [], [self.locations[i] for i in rng.integers(len(self.locations), size=self.batch_size)]
        is_real = rng.random(self.batch_size) < len(self.locations) / (len(self.locations) + 500)
        for left, is_unwarped in zip(left_locations, is_real, strict=True):
            right = left if is_unwarped else self.locations[rng.integers(len(self.locations))]
            warps = [np.eye(3) if is_unwarped else _sample_warp(rng) for _ in range(2)]
            query_type = "visual" if self.has_visual_queries and rng.random() < 0.5 else "scans"
            for view_type in (query_type, "submaps", "submaps"):
                sides = [
                    _sample_roadside(location, view_type, warp, sign, rng)
                    for location, warp, sign in zip((left, right), warps, (1, -1), strict=True)
                ]
                non_ground_codes = np.concatenate(sides)
                non_ground_codes[:, :2] += rng.normal(0, CENTRE_OFFSET_STD_M)
                rows.append(build_aggregator_input(non_ground_codes, rng.normal(0, 0.03)))
        is_near = [
            [
                a.sequence_name == b.sequence_name and np.linalg.norm(a.position - b.position) < MIN_NEGATIVE_DISTANCE_M
                for a in left_locations
            ]
            for b in left_locations
        ]
        return {
            "rows": np.stack(rows),
            "same": np.array(is_near) & is_real & is_real[:, None] | np.eye(self.batch_size, dtype=bool),
        }


def _sample_warp(rng: np.random.Generator) -> Array:
    """Return a random 3×3 scale, reflection and translation for rows of (x, y, 1)."""
    warp = np.diag([*rng.uniform(0.7, 1.4, 2) * rng.choice([-1, 1], 2), 1])
    warp[2, :2] = rng.uniform(-1, 1, 2) * (10, 2)
    return warp


def _sample_roadside(
    location: TrainingLocation, view_type: str, warp: Array, sign: int, rng: np.random.Generator
) -> Array:
    """Return the codes of a random view, aligned with its walls and warped, whose y has `sign`."""
    views: list[Array] = getattr(location, view_type)
    rows = rotate_xy(views[rng.integers(len(views))], -location.wall_yaw)
    rows[:, :2] = rows[:, :2] @ warp[:2, :2] + warp[2, :2]
    return rows.compress(sign * rows[:, 1] > 0, axis=0)
