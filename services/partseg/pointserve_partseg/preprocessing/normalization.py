"""Normalization of a point cloud or a mesh to the unit ball, without its outliers."""

from dataclasses import replace
from typing import NamedTuple

import numba
import numpy as np

from pointserve.cloud import Array, Cloud, scatter_to_input_order
from pointserve.errors import InvalidInput
from pointserve.geometry.coordinate_frame import estimate_centre, resolve_declared_frame
from pointserve.geometry.transforms import compute_finite_mask, transform_points
from pointserve.geometry.voxel_grid import voxelize
from pointserve.runtime.jit import jit_with_signatures, make_strided_array_type
from pointserve_partseg.preprocessing.outliers import (
    FAR_OUTLIER_RATIO,
    find_inliers_by_density,
    find_inliers_by_distance,
    find_inliers_by_radial_gap,
)

MIN_DISTINCT_POINT_COUNT = 64
GAP_SEARCH_RADIUS_RATIO = 2.2  # of maximum to mean radius, above which a radial gap is searched for


class NormalizedShape(NamedTuple):
    xyz: Array  # float32, on the input's axes: the valid input points, then a mesh's surface samples
    rgb: Array | None
    is_valid: Array  # per input point: finite, and not an outlier
    valid_count: int

    @property
    def surface_xyz(self) -> Array:
        """The surface points, in the unit ball. A mesh's vertices are excluded: a flat side may have only four."""
        return self.xyz[self.valid_count :] if self.is_mesh else self.xyz

    @property
    def is_mesh(self) -> bool:
        return len(self.xyz) > self.valid_count

    def scatter_to_input_order(self, values: Array) -> Array:
        return values if self.valid_count == len(self.is_valid) else scatter_to_input_order(values, self.is_valid)


class LocalFrame(NamedTuple):
    """A cloud with one scale on all three axes. Its points are `matrix @ (input_point - origin)`."""

    cloud: Cloud
    matrix: Array
    origin: Array


def convert_to_local_frame(cloud: Cloud, units: str | None = None) -> LocalFrame:
    """Convert a cloud with a CRS, in degrees or in mixed units to metres. Any other is already undistorted."""
    declared = resolve_declared_frame(cloud, units, None)
    if not declared.crs and not declared.height_units:
        return LocalFrame(replace(cloud, units=declared.units, height_units=None, crs=None), np.eye(3), np.zeros(3))
    matrix = declared.compute_transform(origin := estimate_centre(cloud.xyz))
    xyz = transform_points(cloud.xyz, matrix, origin)
    return LocalFrame(replace(cloud, xyz=xyz, units="m", height_units=None, crs=None, up=declared.up), matrix, origin)


def normalize_shape(cloud: Cloud, mesh_sample_count: int = 8192) -> NormalizedShape:
    """Centre and scale `cloud` to the unit ball. A point cloud loses its outliers; a mesh gains surface samples."""
    cloud = convert_to_local_frame(cloud).cloud
    faces = cloud.faces if cloud.faces is not None and len(cloud.faces) else None
    is_valid = np.ones(len(cloud), bool)
    xyz, radius_ratio = _normalize_to_unit_ball(cloud.xyz, is_valid)
    if faces is None:
        if not radius_ratio <= FAR_OUTLIER_RATIO:
            is_valid[is_valid] = find_inliers_by_distance(cloud.xyz[is_valid].astype(float))
            xyz, radius_ratio = _normalize_to_unit_ball(cloud.xyz, is_valid)
        if 0 < radius_ratio < np.inf and not (is_inlier := find_inliers_by_density(xyz, 1 / radius_ratio)).all():
            is_valid[is_valid] = is_inlier
            xyz, radius_ratio = _normalize_to_unit_ball(cloud.xyz, is_valid)
        if GAP_SEARCH_RADIUS_RATIO < radius_ratio < np.inf and not (is_inlier := find_inliers_by_radial_gap(xyz)).all():
            is_valid[is_valid] = is_inlier
            xyz, radius_ratio = _normalize_to_unit_ball(cloud.xyz, is_valid)
    if not np.isfinite(radius_ratio):
        raise InvalidInput("the object's extent overflows float32; the file may have been decoded in the wrong format")
    rgb = cloud.rgb if cloud.rgb is None or len(xyz) == len(cloud) else cloud.rgb[is_valid]
    shape = NormalizedShape(xyz, rgb, is_valid, len(xyz))
    if faces is not None:
        valid_faces = (np.cumsum(is_valid) - 1)[faces[is_valid[faces].all(axis=1)]]
        shape = _append_surface_samples(shape, valid_faces, mesh_sample_count)
    _check_distinct_point_count(shape.surface_xyz)
    return shape


def format_outlier_warnings(invalid_count: int) -> list[str]:
    if not invalid_count:
        return []
    return [f"{invalid_count:,} points are not finite or lie far from the object, and were left out"]


def _check_distinct_point_count(xyz: Array) -> None:
    if len(voxelize(xyz[: 8 * MIN_DISTINCT_POINT_COUNT], 1e-5)) >= MIN_DISTINCT_POINT_COUNT:
        return  # a short prefix is enough for most objects
    if (count := len(voxelize(xyz, 1e-5))) < MIN_DISTINCT_POINT_COUNT:
        raise InvalidInput(f"the object has {count} distinct points, and the minimum is {MIN_DISTINCT_POINT_COUNT}")


def _normalize_to_unit_ball(xyz: Array, is_valid: Array) -> tuple[Array, float]:
    """Return the valid points, centred and scaled, and the ratio of their maximum radius to their mean radius.

    Clears `is_valid` in place for non-finite points.
    """
    centred = np.empty((len(xyz), 3), np.float32)
    count, max_radius, radius_sum = _subtract_centroid(xyz, is_valid, centred)
    if not count:
        compute_finite_mask(xyz)  # raises InvalidInput
    with np.errstate(over="ignore", invalid="ignore"):
        centred[:count] /= np.float32(max_radius) or 1
        return centred[:count], float(np.float32(max_radius)) * count / (radius_sum or 1)


def _append_surface_samples(mesh: NormalizedShape, faces: Array, sample_count: int) -> NormalizedShape:
    """Sample `faces` uniformly by area, with a fixed seed, and renormalize so that the samples fill the unit ball."""
    a, b, c = (mesh.xyz[corner] for corner in faces.T)
    cumulative_areas = np.linalg.norm(np.cross(b - a, c - a), axis=1).cumsum(dtype=float)
    if not len(cumulative_areas) or not cumulative_areas[-1]:
        return mesh
    quantiles = (np.arange(sample_count) + 0.5) * cumulative_areas[-1] / sample_count
    sampled_faces = faces[np.searchsorted(cumulative_areas, quantiles)]
    barycentric = np.random.default_rng(0).dirichlet(np.ones(3), sample_count).astype(np.float32)

    def append_samples(values: Array) -> Array:
        samples = np.einsum("ij,ijk->ik", barycentric, values[sampled_faces])
        return np.concatenate([values, samples.astype(values.dtype)])

    xyz = append_samples(mesh.xyz)
    xyz -= xyz[mesh.valid_count :].mean(axis=0, dtype=float)
    xyz /= np.linalg.norm(xyz[mesh.valid_count :], axis=1).max() or 1
    return mesh._replace(xyz=xyz, rgb=None if mesh.rgb is None else append_samples(mesh.rgb))


@jit_with_signatures(
    *(
        (make_strided_array_type(dtype, 2), numba.boolean[::1], numba.float32[:, ::1])
        for dtype in (numba.float32, numba.float64)
    )
)
def _subtract_centroid(xyz: Array, is_valid: Array, out: Array) -> tuple[int, float, float]:
    """Write the valid points minus their centroid to `out`. Returns their count, maximum radius and sum of radii."""
    cx = cy = cz = max_radius = radius_sum = 0.0
    count = 0
    for i in range(len(xyz)):
        x, y, z = xyz[i, 0], xyz[i, 1], xyz[i, 2]
        if is_valid[i] and (x - x) + (y - y) + (z - z) == 0:  # finite
            cx, cy, cz, count = cx + x, cy + y, cz + z, count + 1
        else:
            is_valid[i] = False
    cx, cy, cz, count = cx / count, cy / count, cz / count, 0
    for i in range(len(xyz)):
        if is_valid[i]:
            dx, dy, dz = np.float32(xyz[i, 0] - cx), np.float32(xyz[i, 1] - cy), np.float32(xyz[i, 2] - cz)
            out[count, 0], out[count, 1], out[count, 2] = dx, dy, dz
            radius = np.sqrt(dx * dx + dy * dy + dz * dz)
            max_radius, radius_sum, count = max(max_radius, radius), radius_sum + radius, count + 1
    return count, max_radius, radius_sum
