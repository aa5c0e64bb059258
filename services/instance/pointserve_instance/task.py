"""The instances task."""

from typing import Any

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput
from pointserve.models.card import SceneType
from pointserve.schemas import InspectOptions
from pointserve.task import Architecture, Delegation, Task
from pointserve_instance.schemas import InstancesAnswer, InstancesOptions


def inspect_cloud(cloud: Cloud, options: InspectOptions, scene_type: SceneType | None) -> dict[str, Any]:
    """Return the units and up axis that the task would use for `cloud`, and its warnings."""
    from pointserve.indoor.alignment import estimate_alignment  # here, so that this module imports no numba

    if scene_type in ("street", "airborne"):
        raise InvalidInput(f"the cloud's scene type is {scene_type}, not indoor")
    alignment = estimate_alignment(cloud, options.units, options.up)
    return {**alignment.get_settings(), "warnings": list(alignment.warnings)}


HAIS = Architecture(
    pipeline="pointserve_instance.hais.pipeline",
    evaluation="pointserve_instance.evaluation",
    training="pointserve_instance.hais.training",
    cost="pointserve_instance.hais.cost",
)
INSTANCES = Task(
    name="instances",
    summary="Find the objects in a room or a street scan",
    options=InstancesOptions,
    response_schema=InstancesAnswer,
    architectures={"hais": HAIS},
    synthetic_module="pointserve.synthetic.room",
    inspect_cloud=inspect_cloud,
    delegation=Delegation("segment", ("street",), {"instances": True}),
)
