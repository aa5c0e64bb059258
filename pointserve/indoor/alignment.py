"""Estimating an indoor scan's units, up axis and floor, and the transform to gravity-aligned metres."""

from dataclasses import dataclass

import numpy as np

from pointserve.cloud import Array, Cloud, scatter_to_input_order, select_rows
from pointserve.errors import InvalidInput
from pointserve.geometry.boxes import GravityAlignedBox
from pointserve.geometry.coordinate_frame import resolve_declared_frame
from pointserve.geometry.outliers import Inliers, estimate_spacing, find_inliers
from pointserve.geometry.sampling import sample_indices_by_hash
from pointserve.geometry.transforms import (
    TO_Z_UP,
    compute_bounds,
    compute_finite_mask,
    make_yaw_rotation,
    transform_points,
)
from pointserve.geometry.voxel_grid import pillarize, voxel_downsample
from pointserve.indoor.floor import check_single_storey, estimate_up_axis, fit_floor_plane, has_vertical_walls
from pointserve.indoor.kernels import compute_inside_mask, compute_masked_mean, find_nearest_to_origin
from pointserve.indoor.units import check_not_feet, estimate_units
from pointserve.indoor.wall_yaw import estimate_wall_yaw
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext

SAMPLE_SIZE = 4000  # points from which the bounds, the units and the point spacing are estimated
PATCH_RADIUS_M = 7.0  # around a point near the centre; the floor is estimated within it
PATCH_VOXEL_SIZE_M = 0.08
TILT_TOLERANCE_DEG = 3.0  # a smaller tilt is not corrected
MAX_DEPTH_M = 0.2  # below the floor; a detached cluster that is deeper is a floater
MAX_EXTENT_M = 2000.0
MAX_COORDINATE = 1e15  # in any unit
DENSITY_PILLAR_SIZE_M = 2  # of the grid on which the floor area is measured
MIN_POINTS_PER_M2 = 20  # of floor area; a scanner gives thousands


@dataclass(frozen=True)
class SceneAlignment:
    units: str | None  # None if only the CRS can express them
    up: str
    valid_mask: Array  # the input points that are finite and not floaters
    origin: Array  # the centroid of the valid points on the room's structure
    matrix: Array  # from offsets relative to `origin`, to gravity-aligned metres with z up
    floor_z_m: float  # the floor's z after `matrix`
    warnings: tuple[str, ...]

    def align_points(self, cloud: Cloud) -> Array:
        """Return the valid points in metres, centred on `origin` in x and y, with the floor at z = 0."""
        return transform_points(
            self.select_valid(cloud.xyz), np.column_stack([self.matrix, [0, 0, -self.floor_z_m]]), self.origin
        )

    def select_valid(self, values: Array) -> Array:
        return select_rows(values, self.valid_mask)

    def transform_box_to_input(self, box: GravityAlignedBox) -> GravityAlignedBox:
        """Transform a box from the frame of `align_points` to the input cloud's frame and units."""
        box = box._replace(centre=box.centre + np.array([0, 0, self.floor_z_m]))
        return box.transform_to_input(self.matrix, self.origin)

    def scatter_to_input(self, values: Array) -> Array:
        return scatter_to_input_order(values, self.valid_mask)

    def collect_warnings(self, cloud: Cloud) -> list[str]:
        warnings = [*cloud.warnings, *self.warnings]
        if cloud.rgb is None:
            warnings.append("the cloud has no colour, so the prediction uses geometry only")
        if invalid_count := len(self.valid_mask) - np.count_nonzero(self.valid_mask):
            warnings.append(f"{invalid_count:,} points are not finite or are outliers, and have no label")
        return warnings

    def get_settings(self) -> dict[str, str | None]:
        return {"units": self.units, "up": self.up}


def estimate_alignment(
    cloud: Cloud,
    units: str | None = None,
    up: str | None = None,
    align_walls: bool = False,
    context: RequestContext | None = None,
    pool: ComputePool | None = None,
) -> SceneAlignment:
    """Estimate the floor, and `units` and `up` unless they are declared.

    An ambiguous estimate raises `InvalidInput`, naming the option that resolves it. With `align_walls`, the scan is
    also rotated about z so that its walls lie along x and y.
    """
    context, pool, warnings = context or RequestContext(), pool or ComputePool(), []
    with context.time_stage("prepare"):
        valid_mask, sample = _remove_far_outliers(cloud.xyz)
    with context.time_stage("prepare"):
        frame = resolve_declared_frame(cloud, units, up)
        centre, sampled_fraction = np.median(sample, axis=0), len(sample) / np.count_nonzero(valid_mask)
        units = frame.units or estimate_units(_remove_floaters(sample, centre))
        if not frame.units and units != "m":
            warnings.append(f"the units were estimated as {units} from the scan's size; `units` overrides this")
        metric_transform = frame.compute_transform(centre, units)
        spacing_m = estimate_spacing(transform_points(sample, metric_transform, centre)) * np.sqrt(sampled_fraction)
    valid_mask, is_structure = _find_room_inliers(cloud, valid_mask, metric_transform, spacing_m, context)
    with context.time_stage("prepare"):
        origin = compute_masked_mean(cloud.xyz, is_structure)
        xyz = select_rows(transform_points(cloud.xyz, metric_transform, origin), is_structure)
    with context.time_stage("prepare"):
        extents_m = np.ptp(compute_bounds(xyz), axis=0)
        if extents_m.max() > MAX_EXTENT_M:
            raise InvalidInput(f"cloud extent {extents_m.max():.4g} m exceeds {MAX_EXTENT_M:g} m; check `units`")
        patch = _extract_patch(xyz)
    with context.time_stage("prepare"):
        up, up_warnings = (frame.up, []) if frame.up else estimate_up_axis(patch, pool)
        warnings += up_warnings
    with context.time_stage("prepare"):
        _check_density(xyz, extents_m, up)
    with context.time_stage("prepare"):
        rotation, ground = TO_Z_UP[up], fit_floor_plane(patch, up)
        if (
            ground
            and ground.tilt_deg > TILT_TOLERANCE_DEG
            and (ground.inlier_fraction > 0.4 or has_vertical_walls(patch @ rotation.T, ground))
        ):
            rotation = ground.compute_levelling_rotation() @ rotation
            warnings.append(f"the floor is tilted by {ground.tilt_deg:.0f}°, so the room was levelled")
        floor_z_m = float(np.percentile(patch @ rotation[2], 2))
        check_single_storey(aligned_patch := patch @ rotation.T - [0, 0, floor_z_m])
        if not frame.units and units == "m":
            check_not_feet(aligned_patch)
        detached_indices = np.flatnonzero(valid_mask & ~is_structure)
        detached_z_m = (cloud.xyz[detached_indices] - origin) @ (rotation @ metric_transform)[2]
        valid_mask[detached_indices] = detached_z_m > floor_z_m - MAX_DEPTH_M
        if align_walls:
            rotation = make_yaw_rotation(-estimate_wall_yaw(patch @ rotation.T)) @ rotation
    return SceneAlignment(
        frame.repeatable_units if frame.units else units,
        up,
        valid_mask,
        origin,
        rotation @ metric_transform,
        floor_z_m,
        tuple(warnings),
    )


def sample_yaw_augmentation(rng: np.random.Generator) -> Array:
    """Return a random yaw rotation for a wall-aligned training scene.

    It is a multiple of 90° plus noise, whose standard deviation is 0.03 rad, or 1 rad in 10% of the calls.
    """
    return make_yaw_rotation(np.pi / 2 * rng.integers(4) + rng.normal(0, 0.03 if rng.random() < 0.9 else 1))


def _remove_far_outliers(xyz: Array) -> tuple[Array, Array]:
    """Return the mask of the points within twice the cloud's extent of its bounds, and a float64 sample of them."""
    valid_mask = compute_finite_mask(xyz)
    indices = (
        sample_indices_by_hash(xyz, SAMPLE_SIZE)
        if valid_mask.all()
        else np.flatnonzero(valid_mask)[sample_indices_by_hash(xyz[valid_mask], SAMPLE_SIZE)]
    )
    low, high = np.percentile(np.ascontiguousarray(xyz[indices].T, float), [1, 99], axis=1, method="nearest")
    if (max_coordinate := np.abs([low, high]).max()) > MAX_COORDINATE:
        raise InvalidInput(f"coordinate {max_coordinate:.3g} exceeds {MAX_COORDINATE:g}; check the file's format")
    margin = 2 * (high - low).max()
    valid_mask = compute_inside_mask(xyz, low - margin, high + margin)
    if not valid_mask[indices].any():
        raise InvalidInput("every sampled point is an outlier; check the file's format")
    return valid_mask, xyz[indices[valid_mask[indices]]].astype(float)


def _remove_floaters(sample: Array, centre: Array) -> Array:
    """Return the structure points of `sample`, whose units need not be known."""
    offsets = transform_points(sample, np.eye(3), centre)
    return sample.compress(find_inliers(offsets, estimate_spacing(offsets), RequestContext()).is_structure, axis=0)


def _find_room_inliers(
    cloud: Cloud, is_candidate: Array, metric_transform: Array, spacing_m: float, context: RequestContext
) -> Inliers:
    """Return masks over all input points. The vertices of a mesh's faces are valid however sparse they are."""
    with context.time_stage("prepare"):
        xyz = transform_points(cloud.xyz, metric_transform, compute_masked_mean(cloud.xyz, is_candidate))
        xyz = select_rows(xyz, is_candidate)
    # A power of two times `PATCH_VOXEL_SIZE_M`, so that the sampling noise in `spacing_m` rarely changes the grid.
    cell_size_m = PATCH_VOXEL_SIZE_M * 2 ** round(np.log2(max(spacing_m / PATCH_VOXEL_SIZE_M, 1)))
    inliers = find_inliers(xyz, cell_size_m, context)
    is_valid, is_structure = (scatter_to_input_order(mask, is_candidate) for mask in inliers)
    if cloud.faces is not None:
        is_valid[cloud.faces] = True
    return Inliers(is_valid & is_candidate, is_structure)


def _check_density(xyz: Array, extents_m: Array, up: str) -> None:
    """Reject a sparse cloud over a wide area. Inference time grows with area, and the labels would be meaningless."""
    max_area_m2 = np.prod(np.abs(TO_Z_UP[up][:2] @ extents_m) + 2 * DENSITY_PILLAR_SIZE_M)
    if len(xyz) >= MIN_POINTS_PER_M2 * max_area_m2:
        return
    area_m2 = len(pillarize(transform_points(xyz, TO_Z_UP[up]), DENSITY_PILLAR_SIZE_M)) * DENSITY_PILLAR_SIZE_M**2
    if area_m2 > 200 and len(xyz) < MIN_POINTS_PER_M2 * area_m2:
        raise InvalidInput(
            f"{len(xyz):,} points over {area_m2:,} square metres are too few for a room: the minimum is "
            f"{MIN_POINTS_PER_M2} per square metre; check `units`, and that this is an indoor scan"
        )


def _extract_patch(xyz: Array) -> Array:
    """Crop and downsample around the origin or, if that region is empty as in a courtyard, around the nearest point."""
    centre = xyz[find_nearest_to_origin(xyz)].astype(float)
    centre = np.zeros(3) if np.abs(centre).max() < PATCH_RADIUS_M / 2 else centre
    is_inside = compute_inside_mask(xyz, centre - PATCH_RADIUS_M, centre + PATCH_RADIUS_M)
    return voxel_downsample(select_rows(xyz, is_inside), PATCH_VOXEL_SIZE_M)
