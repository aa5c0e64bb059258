"""The indoor model's work estimate: the network runs once per block and test-time augmentation."""

from typing import Any

from pointserve.cloud import Cloud
from pointserve.indoor.area import estimate_indoor_area
from pointserve.models.card import Card
from pointserve.task import WorkEstimate

POINT_COST = 0.5  # relative to a point of a LiDAR scan, since both share the task `segment`
BLOCK_COST = 7_500
SURFACE_AREA_PER_BLOCK_M2 = 4.0  # of floor, walls and furniture


def estimate_work(cloud: Cloud, options: Any, _: Card) -> WorkEstimate:
    """`options` are those of /v1/segment."""
    block_count = min(len(cloud), 1 + estimate_indoor_area(cloud, options.units) / SURFACE_AREA_PER_BLOCK_M2)
    return WorkEstimate(int(POINT_COST * len(cloud) + BLOCK_COST * block_count * options.votes), len(cloud))
