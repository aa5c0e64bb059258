"""The option and response schemas that every task shares."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from pointserve.errors import InvalidInput, quote_truncated


class Options(BaseModel):
    """The options of every task. They arrive as text: query parameters, or gRPC's map of strings."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str | None = Field(None, description="A name from /v1/models. The task's default if omitted.")
    columns: int | None = Field(None, ge=3, le=64, description="Float32 values per point in a headerless .bin.")
    topic: str | None = Field(
        None, max_length=256, description="The bag topic to read. Required only if several topics hold clouds."
    )


LowercaseValidator = BeforeValidator(lambda value: value.lower().strip() if isinstance(value, str) else value)
Units = Annotated[
    Literal["m", "cm", "mm", "ft", "degrees"] | None,
    LowercaseValidator,
    Field(description="The units of all three axes; degrees are longitude and latitude. Read or estimated if omitted."),
]
UpAxis = Annotated[
    Literal["x", "y", "z", "-x", "-y", "-z"] | None,
    LowercaseValidator,
    Field(description="The axis that points up. Estimated if omitted."),
]
Confidence = Annotated[bool, Field(description="Also return each label's probability.")]
Temporal = Annotated[
    bool,
    Field(description="For a stream of street scans: fuse labels over frames, find moving points and track objects."),
]
_SEPARATORS = str.maketrans(",;[]()", "      ")
FloatTuple = Annotated[
    tuple[float, ...] | None,
    BeforeValidator(lambda value: value.translate(_SEPARATORS).split() if isinstance(value, str) else value),
]


class InspectOptions(Options):
    units: Units = None
    up: UpAxis = None


class SceneOptions(Options):
    """The options that describe a scene's coordinate frame and its LiDAR."""

    units: Units = None
    up: UpAxis = None
    frame: Annotated[Literal["sensor", "world"] | None, LowercaseValidator] = Field(
        None,
        description="Whether the origin is at the sensor, or arbitrary, as in a map. Estimated if omitted. "
        "A cloud in a world frame is re-centred or tiled, and `sensor_height` and `min_range` are not used.",
    )
    extrinsics: FloatTuple = Field(
        None,
        description="12 or 16 numbers, row-major: the rigid transform, in metres, to a level frame with z up. "
        "It replaces `up`. If omitted, a tilted scan is levelled on its ground.",
    )
    sensor_height: float | None = Field(
        None,
        ge=-1e4,
        le=1e4,
        description="Metres from the ground up to the level frame's origin. Estimated if omitted.",
    )
    intensity_scale: float | None = Field(
        None, ge=0, description="The maximum possible intensity, such as 1 or 255; 0 or `none` ignores intensity."
    )
    min_range: float | None = Field(
        None,
        ge=0,
        le=1e4,
        description="Metres from the sensor; nearer returns are from the ego vehicle and get -1. Estimated if omitted.",
    )

    @field_validator("intensity_scale", mode="before")
    @classmethod
    def _parse_none_as_zero(cls, value: Any) -> Any:
        return 0 if isinstance(value, str) and value.lower() == "none" else value

    @field_validator("extrinsics")
    @classmethod
    def _validate_rigid_transform(cls, value: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if value is None:
            return None
        if len(value) != 12 and value[12:] != (0, 0, 0, 1):
            raise ValueError("expected a row-major 3×4 matrix, or a 4×4 one that ends in 0,0,0,1")
        rotation = np.reshape(value[:12], (3, 4))[:, :3]
        if (
            np.abs(rotation).max() > 1.02
            or np.abs(rotation @ rotation.T - np.eye(3)).max() > 0.02
            or np.linalg.det(rotation) < 0
        ):
            raise ValueError("the first three columns must be a rotation")
        return value[:12]


# Indoor models reject these.
LIDAR_ONLY_OPTIONS = ("extrinsics", "sensor_height", "intensity_scale", "min_range", "temporal")


class ResponseBase(BaseModel):
    """The fields of every task's JSON response."""

    model: str
    settings: dict[str, Any] = Field(description="The options used, explicit or estimated. Pass them to repeat it.")
    warnings: list[str]
    timings_ms: dict[str, float]


class Box(BaseModel):
    """A gravity-aligned box around the points of an instance, in the cloud's own frame and units."""

    centre: list[float]
    size: list[float] = Field(description="The extent along each of `axes`.")
    axes: list[list[float]] = Field(description="Three unit vectors: its long side, its short side, and up.")


class Instance(BaseModel):
    id: int = Field(description="Its index in the list, which is sorted by descending score.")
    name: str = Field(alias="class")
    score: float
    points: int
    box: Box


def reject_options(options: Options, names: Iterable[str], cause: str) -> None:
    """Raise `InvalidInput` if an option in `names` differs from its default. `cause` follows the option's name."""
    for name in names:
        if getattr(options, name) != type(options).model_fields[name].default:
            raise InvalidInput(f"`{name}` {cause}")


def parse_options[M: BaseModel](schema: type[M], values: Mapping[str, Any]) -> M:
    """Validate `values` against `schema`, raising `InvalidInput` that names the first invalid option."""
    try:
        return schema.model_validate(values)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
    name, reason = str(error["loc"][0]), error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        raise InvalidInput(f"there is no option {quote_truncated(name)}; there are {', '.join(schema.model_fields)}")
    if error["type"] == "missing":
        raise InvalidInput(f"the option {name} is required. {schema.model_fields[name].description or ''}".strip())
    raise InvalidInput(f"{name}={quote_truncated(error['input'])} is not valid: {reason}")
