"""The schemas of the server's own routes. Their class names are part of the OpenAPI document."""

from typing import Literal

from pydantic import BaseModel, Field

from pointserve.models.card import Card
from pointserve_gateway.rest.problems import Problem


class ReadyOptions(BaseModel):
    any: bool = Field(False, description="Succeed if the default model of any one task responds.")


class Status(BaseModel):
    status: Literal["alive", "ready"]


class ServedModel(Card):
    name: str
    default: bool = Field(description="Whether it serves its task's requests that name no model.")
    backend: Literal["embedded", "triton"]
    engine: str


class Limits(BaseModel):
    """The maximum size of one cloud."""

    bytes: int
    points: int


class Models(BaseModel):
    models: list[ServedModel]
    limits: Limits


class Failure(BaseModel):
    error: Problem
