"""The estimated cost of a request: the backbone runs over the occupied voxels once for each vote."""

from pointserve.cloud import Cloud
from pointserve.indoor.area import estimate_indoor_area
from pointserve.models.card import Card
from pointserve.task import WorkEstimate
from pointserve_instance.hais.config import ModelConfig
from pointserve_instance.schemas import InstancesOptions

POINT_COST = 0.25  # of downsampling a point and mapping its label back, where one voxel in one vote costs 1
VOXELS_PER_FACE = 1.25  # that a surface crosses, for each voxel face of its area


def estimate_work(cloud: Cloud, options: InstancesOptions, card: Card) -> WorkEstimate:
    network_config = ModelConfig.from_card(card).size
    area_m2 = estimate_indoor_area(cloud, options.units)
    voxel_count = int(min(len(cloud), VOXELS_PER_FACE * area_m2 / network_config.voxel**2))
    vote_count = options.votes or network_config.views
    return WorkEstimate(int(POINT_COST * len(cloud)) + voxel_count * vote_count, len(cloud) + voxel_count)
