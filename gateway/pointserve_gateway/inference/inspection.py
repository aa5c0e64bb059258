"""Describes a cloud and the settings that each task would estimate for it. No model runs."""

from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from pointserve.cloud import Array, Cloud
from pointserve.errors import PointserveError
from pointserve.models.card import SceneType
from pointserve.result import Result
from pointserve.schemas import InspectOptions, ResponseBase
from pointserve_gateway.registry import TASKS


class Declared(BaseModel):
    """What the file itself declares."""

    units: str | None
    height_units: str | None = Field(description="Only where they differ from `units`.")
    up: str | None
    crs: str | None = Field(description="As WKT.")


class InspectAnswer(ResponseBase):
    points: int
    finite_points: int
    origin_points: int = Field(description="At (0, 0, 0), which sensors write for a missing return.")
    min: list[float] | None = Field(description="Of the finite points, in the file's own units.")
    max: list[float] | None
    fields: list[str]
    faces: int
    has_colour: bool
    has_intensity: bool
    intensity_range: list[float] | None
    scene_type: SceneType | None = Field(description="Estimated from its shape; null if the evidence is unclear.")
    declared: Declared
    assumed: dict[str, dict[str, Any]] = Field(
        description="By task: the settings that it would estimate and its warnings, or its error."
    )


def inspect_cloud(cloud: Cloud, options: InspectOptions) -> Result:
    from pointserve.models.scene_type import estimate_scene_type

    finite = compute_finite_mask(cloud)
    columns = [column if finite.all() else column[finite] for column in cloud.xyz.T]
    intensity = np.zeros(0) if cloud.intensity is None else cloud.intensity[np.isfinite(cloud.intensity)]
    details = {
        "points": len(cloud),
        "finite_points": len(columns[0]),
        "origin_points": int(np.sum((columns[0] == 0) & (columns[1] == 0) & (columns[2] == 0))),
        "min": [float(column.min()) for column in columns] if finite.any() else None,
        "max": [float(column.max()) for column in columns] if finite.any() else None,
        "fields": list(dict.fromkeys([*"xyz", *["intensity"] * (cloud.intensity is not None), *cloud.fields])),
        "faces": 0 if cloud.faces is None else len(cloud.faces),
        "has_colour": cloud.rgb is not None,
        "has_intensity": cloud.intensity is not None,
        "intensity_range": [float(intensity.min()), float(intensity.max())] if len(intensity) else None,
        "scene_type": (scene_type := estimate_scene_type(cloud, options.units)),
        "declared": {"units": cloud.units, "height_units": cloud.height_units, "up": cloud.up, "crs": cloud.crs},
        "assumed": _estimate_task_settings(cloud, options, scene_type),
        "settings": options.model_dump(include={"units", "up"}),
    }
    return Result(details=details, warnings=list(cloud.warnings))


def warm_up() -> None:
    """Load the kernels of `inspect_cloud` before the first request, with a level floor far from the origin."""
    floor = np.random.default_rng(0).uniform((1e5, 0, 0), (1e5 + 8, 8, 0.01), (2000, 3))
    inspect_cloud(Cloud(floor), InspectOptions())


def compute_finite_mask(cloud: Cloud) -> Array:
    x, y, z = cloud.xyz.T
    return np.asarray(np.isfinite(x) & np.isfinite(y) & np.isfinite(z))


def _estimate_task_settings(
    cloud: Cloud, options: InspectOptions, scene_type: SceneType | None
) -> dict[str, dict[str, Any]]:
    settings = {}
    for task in TASKS.values():
        if task.inspect_cloud:
            try:
                settings[task.name] = task.inspect_cloud(cloud, options, scene_type)
            except PointserveError as error:
                settings[task.name] = {"error": str(error)}
    for task in TASKS.values():
        if task.delegation and scene_type in task.delegation.scene_types and task.delegation.task_name in settings:
            settings[task.name] = settings[task.delegation.task_name]
    return settings
