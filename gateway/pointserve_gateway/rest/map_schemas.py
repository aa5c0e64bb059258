"""The JSON responses of the map routes. Their class names are part of the OpenAPI document."""

from pydantic import BaseModel, Field

from pointserve.schemas import ResponseBase


class MapSummary(BaseModel):
    name: str
    format: int
    submaps: int
    indexed: int | None = Field(description="Submaps with a descriptor from the model; null if it is unavailable.")


class MapList(BaseModel):
    maps: list[MapSummary]


class ImportedMap(MapSummary):
    warnings: list[str]


class SubmapPosition(BaseModel):
    id: str
    position: list[float]


class SubmapPage(BaseModel):
    submaps: list[SubmapPosition]
    next: int | None = Field(description="Pass it as `after`. Null on the last page.")


class _Submap(BaseModel):
    map: str
    id: str
    bytes: int = Field(description="The size of its compressed codes.")


class Submap(_Submap):
    pose: list[list[float]] = Field(description="The 4×4 pose of its sensor in the map.")


class StoredSubmap(_Submap, ResponseBase):
    points: int
