"""The options and the response of the `segment` task."""

from pydantic import BaseModel, Field

from pointserve.schemas import Confidence, Instance, ResponseBase, SceneOptions, Temporal


class SegmentOptions(SceneOptions):
    confidence: Confidence = False
    instances: bool = Field(False, description="Also return the objects of countable classes, and each point's object.")
    temporal: Temporal = False
    height_above_ground: bool = Field(
        False, description="Also return each point's height above the ground, in the cloud's vertical units."
    )
    votes: int = Field(
        1, ge=1, le=32, description="Test-time augmentation: average over this many rotated and translated copies."
    )


class Counts(BaseModel):
    """These sum to the number of input points."""

    in_range: int = Field(description="Labelled by the network.")
    near_range: int = Field(
        description="Just outside the network's bounds, or above them; given the label of the nearest point inside."
    )
    out_of_range: int = Field(description="Too far from any labelled point, or within `min_range`; -1.")
    invalid: int = Field(description="Not finite, or (0, 0, 0), which sensors write for no return; -1.")


class SegmentAnswer(ResponseBase):
    classes: list[str]
    labels: list[int] = Field(description="For every input point, in order, an index into `classes` or -1.")
    confidence: list[float] | None = None
    height_above_ground: list[float | None] | None = Field(None, description="In the cloud's vertical units.")
    instance_ids: list[int] | None = Field(
        None, description="For every input point, in order, an index into `instances` or -1."
    )
    instances: list[Instance] | None = None
    counts: Counts
