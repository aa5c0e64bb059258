"""Estimates a group's model, options and tile grid once, from a sample that every shard finds alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput
from pointserve.formats.readers.las_stream import LasStream
from pointserve.geometry.coordinate_frame import estimate_centre, resolve_declared_frame
from pointserve.geometry.transforms import TO_Z_UP
from pointserve.models.card import Card
from pointserve.result import Result
from pointserve.runtime.jit import jit
from pointserve.task import RequestContext
from pointserve_cli.batch.predictors import Predictor
from pointserve_cli.survey.grid import TileGrid
from pointserve_cli.survey.groups import SurveyFile
from pointserve_cli.survey.planning import DEFAULT_TILE_POINTS
from pointserve_cli.survey.requests import predict_cloud
from pointserve_gateway.registry import get_task

TILE_FILL_FRACTION = 0.7  # of the point limit, at the sample's density
TILE_SIDE_STEP_M, MAX_TILE_SIDE_M = 16, 2048
# An airborne model labels whole cells of this side and offset, so tiles that are aligned with them take less time.
AIRBORNE_CELL_M, AIRBORNE_CELL_OFFSET_M = 12, -4e-4
DEFAULT_MARGIN_M = 8.0  # for a model whose card has no `context_m`
SAMPLE_SIZE = 200_000
SAMPLE_RADIUS_M = 75.0  # at least, so that a dense survey's sample still shows its scene type
DENSITY_CELL_M = 8.0
ESTIMATED_OPTIONS = ("units", "up", "intensity_scale")
OUTDOOR_SCENE_TYPES = {"street", "airborne"}


class TilingUnsupported(InvalidInput):
    """The options or the model need a whole file. The message is the cause."""


@dataclass(frozen=True)
class SurveyConfig:
    """What the command line sets."""

    option_values: dict[str, Any]
    create_predictor: Callable[[dict[str, Any]], Predictor]
    is_remote: bool
    concurrency: int  # tiles
    max_tile_points: int = DEFAULT_TILE_POINTS  # margin included
    grid_shift_m: float = 0.0  # for measuring how much the labels depend on the grid


class GroupSettings(NamedTuple):
    option_values: dict[str, Any]  # with the model and the estimated options
    card: Card
    grid: TileGrid
    cloud_template: Cloud  # no points; has the metadata and the fields of every tile
    result_template: Result  # no points; has the details and the arrays of every result


def check_options_support_tiling(option_values: dict[str, Any]) -> None:
    if option_values.get("instances"):
        raise TilingUnsupported("`instances` would split the objects on tile borders")
    if str(option_values.get("frame")).lower() == "sensor":
        raise TilingUnsupported("frame=sensor labels a single scan around its origin")


def estimate_settings(
    files: list[SurveyFile], config: SurveyConfig, predictor: Predictor, scratch_directory: Path
) -> GroupSettings:
    """Run `predictor`, which has the user's options and frame=world, on a sample of the largest readable file."""
    candidates = sorted(files, key=lambda file: -file.point_count)
    for file in candidates:
        try:
            sample, sampled_fraction = _read_sample(LasStream(file.data), predictor.options)
            break
        except InvalidInput:
            if file is candidates[-1]:
                raise
    result = predict_cloud(predictor, sample, config.is_remote, scratch_directory, RequestContext())
    card, estimates = predictor.cards[result.model], result.details.get("settings", {})
    if card.scene_types and OUTDOOR_SCENE_TYPES.isdisjoint(card.scene_types):
        raise TilingUnsupported(f"{result.model} is not a model for outdoor scenes")
    # An option would replace the file's own units, and with them its CRS.
    names = [name for name in ESTIMATED_OPTIONS if name != "units" or sample.units is None]
    option_values = {name: estimates[name] for name in names if estimates.get(name) is not None}
    option_values |= {"intensity_scale": 0} if estimates.get("intensity_scale", 0) is None else {}
    option_values |= config.option_values | {"model": result.model, "frame": "world"}
    extrinsics = getattr(predictor.options, "extrinsics", None)
    if extrinsics or (sample.crs and not sample.up):  # a geocentric CRS also determines the up axis
        option_values = {name: value for name, value in option_values.items() if name != "up"}
    elif estimates.get("up", "z") is None:
        raise TilingUnsupported("the cloud is tilted, and `extrinsics` is not given")

    declared = resolve_declared_frame(sample, option_values.get("units"), option_values.get("up"))
    rotation = np.reshape(extrinsics, (3, 4))[:, :3] if extrinsics else TO_Z_UP[declared.up or "z"]
    transform = rotation @ declared.compute_transform(estimate_centre(sample.xyz))
    margin_m = float(card.network.get("context_m", DEFAULT_MARGIN_M))
    bounds_m = np.nan_to_num([file.project_bounds(transform) for file in files]).clip(-1e9, 1e9)
    is_airborne = "airborne" in card.scene_types
    step_m, offset_m = (AIRBORNE_CELL_M, AIRBORNE_CELL_OFFSET_M) if is_airborne else (TILE_SIDE_STEP_M, 0)
    origin_m = (np.ceil((bounds_m[:, 0].min(axis=0) - offset_m) / step_m) - 1) * step_m + offset_m
    side_m = float(MAX_TILE_SIDE_M)
    if sum(file.point_count for file in files) > config.max_tile_points:
        density = _estimate_density(sample.xyz @ transform[:2].T) / sampled_fraction
        side_m = min(np.sqrt(TILE_FILL_FRACTION * config.max_tile_points / density) - 2 * margin_m, side_m)
        side_m = _round_tile_side(side_m, get_min_side_m(margin_m), (bounds_m[:, 1] - origin_m).max(), step_m)
    grid = TileGrid(transform, origin_m - config.grid_shift_m, max(side_m, get_min_side_m(margin_m)), margin_m)

    fields = {
        name: values[:0].copy() for name, values in get_task("segment").select_input_fields(sample).fields.items()
    }
    metadata = {name: getattr(sample, name) for name in ("units", "up", "height_units", "crs")}
    arrays = {name: values[:0].copy() for name, values in result.arrays.items()}
    return GroupSettings(
        option_values,
        card,
        grid,
        Cloud(np.zeros((0, 3)), fields=fields, **metadata),
        replace(result, arrays=arrays, timings_ms={}),
    )


def _read_sample(stream: LasStream, options: Any) -> tuple[Cloud, float]:
    """Return the points of a square around a central point, and the fraction of that square's points that they are.

    The square holds `SAMPLE_SIZE` points. If it would be under `SAMPLE_RADIUS_M`, it has that radius and is subsampled.
    """
    rng, anchor, transform = np.random.default_rng(0), None, np.eye(3)
    rows, priorities = np.zeros(0, stream.header.point_format.dtype()), np.zeros(0)
    max_priority = np.inf
    for batch in stream.iter_records():
        cloud = stream.build_cloud(batch, field_names=())
        if anchor is None:
            if not (is_valid := np.isfinite(cloud.xyz).all(axis=1)).any():
                continue
            declared, xyz = resolve_declared_frame(cloud, options.units, options.up), cloud.xyz[is_valid]
            transform = TO_Z_UP[declared.up or "z"] @ declared.compute_transform(centre := estimate_centre(xyz))
            anchor = xyz[np.abs((xyz - centre) @ transform[:2].T).max(axis=1).argmin()]
        indices, distances = _find_near_points(cloud.xyz, anchor, transform / SAMPLE_RADIUS_M, max(max_priority, 1.0))
        batch_priorities = np.where(distances < 1, rng.random(len(indices)), distances)
        is_selected = batch_priorities < max_priority
        rows = np.concatenate([rows, batch.take(indices[is_selected])])
        priorities = np.concatenate([priorities, batch_priorities[is_selected]])
        if len(rows) > SAMPLE_SIZE:
            indices = np.flatnonzero(priorities <= np.partition(priorities, SAMPLE_SIZE - 1)[SAMPLE_SIZE - 1])[
                :SAMPLE_SIZE
            ]
            rows, priorities = rows.take(indices), priorities[indices]
            max_priority = priorities.max()
    if not len(rows):
        raise InvalidInput(f"none of the {stream.header.point_count:,} points has finite coordinates")
    return stream.build_cloud(rows), min(float(max_priority), 1.0)


@jit
def _find_near_points(xyz: Array, anchor: Array, transform: Array, max_distance: float) -> tuple[Array, Array]:
    """Return the indices of the points within `max_distance` along x and y of `transform`, and those distances."""
    indices, distances, count = np.empty(len(xyz), np.int64), np.empty(len(xyz)), 0
    for index in range(len(xyz)):
        x = y = 0.0
        for axis in range(3):
            x += transform[0, axis] * (xyz[index, axis] - anchor[axis])
            y += transform[1, axis] * (xyz[index, axis] - anchor[axis])
        if abs(x) < max_distance and abs(y) < max_distance:
            indices[count], distances[count] = index, max(abs(x), abs(y))
            count += 1
    return indices[:count], distances[:count]


def _estimate_density(xy_m: Array) -> float:
    """Return the points per square metre of the occupied area."""
    cells = np.floor((xy_m - xy_m[0]) / DENSITY_CELL_M)
    return len(cells) / len(np.unique(cells[:, 0] + 1j * cells[:, 1])) / DENSITY_CELL_M**2


def _round_tile_side(side_m: float, min_side_m: float, extent_m: float, step_m: float) -> float:
    """Divide `extent_m` evenly, since a narrow last tile would cost a whole margin."""
    side_m = max(side_m, min_side_m)
    side_m = extent_m / np.ceil(extent_m / side_m) if extent_m > side_m else side_m
    return float(np.ceil(max(side_m, min_side_m) / step_m) * step_m)


def get_min_side_m(margin_m: float) -> float:
    """Return the side at which a tile has four times its core's area. A smaller tile is not worth its margin."""
    return max(2 * margin_m, TILE_SIDE_STEP_M)
