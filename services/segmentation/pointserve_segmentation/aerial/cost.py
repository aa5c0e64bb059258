"""Estimates a cloud's cost for admission control, from its point count and the area that the terrain filter covers."""

import numpy as np

from pointserve.cloud import Cloud
from pointserve.geometry.density import estimate_surface_area, sample_in_metres
from pointserve.models.card import Card
from pointserve.task import WorkEstimate
from pointserve_segmentation.aerial.config import MAX_BLOCK_SIZE, POINTS_PER_M2_OF_AREA
from pointserve_segmentation.schemas import SegmentOptions

POINT_COST = 1.5  # where a point of a street scan costs 1
MAX_AREA_PER_POINT_M2 = 2000  # a sparser cloud has few blocks with enough points to classify


def estimate_work(cloud: Cloud, options: SegmentOptions, _card: Card) -> WorkEstimate:
    with np.errstate(over="ignore", invalid="ignore"):
        area_m2 = estimate_surface_area(sample_in_metres(cloud, options.units))
    size = len(cloud) + POINTS_PER_M2_OF_AREA * int(min(area_m2, MAX_AREA_PER_POINT_M2 * len(cloud)))
    return WorkEstimate(int(POINT_COST * size), max(len(cloud), min(size, MAX_BLOCK_SIZE)))
