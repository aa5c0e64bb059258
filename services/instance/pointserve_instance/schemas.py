"""The options and response of the instances task."""

from pydantic import Field

from pointserve.schemas import Confidence, Instance, ResponseBase, SceneOptions, Temporal


class InstancesOptions(SceneOptions):
    votes: int | None = Field(
        None, ge=1, le=8, description="Test-time augmentation: rotated copies to average. The default is the model's."
    )
    confidence: Confidence = False
    temporal: Temporal = False


class InstancesAnswer(ResponseBase):
    classes: list[str]
    labels: list[int] = Field(description="For every input point, in order, an index into `classes` or -1.")
    instance_ids: list[int] = Field(description="For every input point, in order, an index into `instances` or -1.")
    confidence: list[float] | None = None
    instances: list[Instance]
    counts: dict[str, int] | None = Field(None, description="For a street scan, as in the response of /v1/segment.")
