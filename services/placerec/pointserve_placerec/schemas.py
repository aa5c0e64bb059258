"""The options and the response of `locate`."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from pointserve.geometry.poses import MAX_POSITION_M, parse_pose
from pointserve.schemas import FloatTuple, LowercaseValidator, Options, ResponseBase, Units, UpAxis
from pointserve_placerec.store.base import check_name

MAX_MATCHES = 25
CAMERA_STREAM_ERROR = (
    "`temporal` tracks LiDAR scans, and not camera clips or visual clouds; send those without `temporal`, with the "
    "previous position as `near`"
)

TrackingState = Literal["global", "tracked", "odometry", "predicted", "lost"]


class LocateOptions(Options):
    """The options that the model takes."""

    top: int = Field(5, ge=1, le=MAX_MATCHES, description="The maximum number of matches to return.")
    near: FloatTuple = Field(None, description="A position prior in the map's frame: x,y or x,y,z.")
    radius: float = Field(
        100, gt=0, le=MAX_POSITION_M, description="The sensor's maximum distance from `near`, in metres."
    )
    source: Annotated[Literal["lidar", "visual"] | None, LowercaseValidator] = Field(
        None, description="`visual` is a sparse metric cloud from a camera's SLAM. Estimated if omitted."
    )
    descriptor: Annotated[Literal["spectrum", "learnt", "both"], LowercaseValidator] = Field(
        "spectrum", description="The global descriptor that ranks submaps: training-free, the aggregator's, or both."
    )
    units: Units = None
    up: UpAxis = None
    intrinsics: FloatTuple = Field(None, description="fx,fy,cx,cy of a clip's undistorted images, in pixels.")
    camera_height: float | None = Field(
        None, ge=0.05, le=100, description="Metres above the ground. It sets the scale of a clip or visual cloud."
    )
    poses: FloatTuple = Field(
        None, description="12 numbers for each image, instead of `camera_height`. In metres, in any frame."
    )

    @field_validator("near")
    @classmethod
    def _check_position(cls, value: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if value is not None and (len(value) not in (2, 3) or max(map(abs, value)) > MAX_POSITION_M):
            raise ValueError("give x,y or x,y,z in the map's frame")
        return value

    @field_validator("intrinsics")
    @classmethod
    def _check_intrinsics(cls, value: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if value is not None and (len(value) != 4 or min(value[:2]) < 1 or max(map(abs, value)) > 1e6):
            raise ValueError("give fx,fy,cx,cy in pixels")
        return value

    @field_validator("poses")
    @classmethod
    def _check_poses(cls, value: tuple[float, ...] | None) -> tuple[float, ...] | None:
        numbers = value or ()
        if len(numbers) % 12:
            raise ValueError("give 12 numbers for each image: a 3×4 matrix, row by row")
        for offset in range(0, len(numbers), 12):
            parse_pose(numbers[offset : offset + 12])
        return value


class LocateRequestOptions(LocateOptions):
    map: str = Field(description="The name of the map to search.")
    temporal: bool = Field(False, description="On a stream of LiDAR scans: track the pose from frame to frame.")

    @field_validator("map")
    @classmethod
    def _check_map_name(cls, value: str) -> str:
        return check_name(value)

    @field_validator("temporal")
    @classmethod
    def _check_temporal_source(cls, value: bool, info: ValidationInfo) -> bool:
        has_camera_options = info.data.get("intrinsics") or info.data.get("camera_height")
        if value and (info.data.get("source") or ("visual" if has_camera_options else "lidar")) == "visual":
            raise ValueError(CAMERA_STREAM_ERROR)
        return value

    def get_model_options(self) -> LocateOptions:
        return LocateOptions.model_construct(**self.model_dump(exclude={"map", "temporal"}, exclude_unset=True))


class Match(BaseModel):
    submap: str
    score: float = Field(description="From 0 to 1: how well the query fits the submap once it is registered.")
    pose: list[list[float]] = Field(description="4×4: the query's sensor in the map. For a clip, at its last frame.")
    covariance: list[list[float]] = Field(
        description="6×6, of `pose`: x, y, z in metres, and rotations about the map's fixed x, y and z in radians."
    )


class LocateAnswer(ResponseBase):
    located: bool = Field(description="Whether the first match passed verification. If not, do not use the poses.")
    reason: str | None = Field(description="The rejection reason, if the query is not located.")
    matches: list[Match] = Field(description="Best first.")
    tracking_state: TrackingState | None = Field(None, description="With `temporal`: what produced the first match.")
