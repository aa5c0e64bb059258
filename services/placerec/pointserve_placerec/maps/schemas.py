"""The options of the map operations other than `locate`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from pointserve.geometry.poses import parse_pose
from pointserve.schemas import FloatTuple, LowercaseValidator, Options, Units, UpAxis


class NoOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ModelOptions(NoOptions):
    model: str | None = Field(None, description="A name from /v1/models. The default for `locate` if omitted.")


class PutOptions(Options):
    pose: FloatTuple = Field(description="Required. The sensor's pose in the map: 12 numbers, a row-major 3×4 matrix.")
    units: Units = None
    up: UpAxis = None

    @field_validator("pose")
    @classmethod
    def _check_pose(cls, value: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if len(value or ()) not in (12, 16):
            raise ValueError("give 12 numbers, the sensor's pose in the map as a row-major 3×4 matrix")
        parse_pose(value or ())
        return value


class GetOptions(ModelOptions):
    output: Annotated[Literal["json", "npy", "ply"], LowercaseValidator] = Field(
        "json", description="npy and ply decode the points."
    )
    frame: Annotated[Literal["submap", "map"], LowercaseValidator] = Field(
        "submap", description="The frame of the decoded points."
    )


class PageOptions(NoOptions):
    after: int = Field(0, ge=0, lt=2**53, description="The `next` of the previous page.")
    limit: int = Field(10_000, ge=1, le=10_000)


class ImportOptions(ModelOptions):
    replace: bool = Field(False, description="Replace an existing map with this name.")


class ReindexOptions(ModelOptions):
    limit: int = Field(500, ge=1, description="The maximum number of descriptors to compute in this call.")
    prune: bool = Field(False, description="Once every submap is indexed, delete other models' descriptors.")
