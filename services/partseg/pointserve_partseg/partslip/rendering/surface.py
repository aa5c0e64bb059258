"""The input to rendering and superpoints: downsampled points in the unit ball, with neighbours and normals."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.kd_tree import KdTree
from pointserve.geometry.transforms import compute_bounds, transform_points
from pointserve.geometry.voxel_grid import voxelize
from pointserve.runtime.compute_pool import ComputePool
from pointserve.runtime.jit import jit
from pointserve_partseg.preprocessing.normalization import NormalizedShape

MAX_POINT_COUNT = 120_000  # about one per pixel that an object covers
NEIGHBOUR_COUNT = 10
DEFAULT_GREY = 0.75  # for a cloud without colour
CHUNK_SIZE = 8192


class Surface(NamedTuple):
    xyz: Array  # z up
    rgb: Array  # 0 to 1
    normals: Array  # unoriented
    neighbours: Array  # (N, NEIGHBOUR_COUNT), nearest first
    distances: Array
    inverse_indices: Array  # for each valid input point or mesh vertex, its index in `xyz`


def build_surface(shape: NormalizedShape, rotation: Array, pool: ComputePool) -> Surface:
    all_xyz = transform_points(shape.xyz, rotation)
    # A mesh's samples follow its vertices. Only samples set the bounds, since a vertex may be unused and far away.
    vertex_count = len(shape.xyz) - len(shape.surface_xyz)
    low, high = compute_bounds(all_xyz[vertex_count:])
    all_xyz -= (low + high) / 2
    all_xyz /= np.sqrt(np.einsum("ij,ij->i", all_xyz[vertex_count:], all_xyz[vertex_count:]).max()) or 1
    xyz, rgb = all_xyz[vertex_count:], None if shape.rgb is None else shape.rgb[vertex_count:]
    # Voxelize even a small cloud: it merges duplicates, and sorts the points for memory locality.
    voxel_size = 0.001
    while len(voxels := voxelize(xyz, voxel_size)) > MAX_POINT_COUNT:
        voxel_size *= max(1.15, np.sqrt(len(voxels) / MAX_POINT_COUNT))
    xyz = voxels.compute_means(xyz)
    colours = voxels.compute_means(rgb) / 255 if rgb is not None and rgb.any() else np.full_like(xyz, DEFAULT_GREY)
    tree = KdTree.from_points(xyz)
    ranks = np.minimum(np.arange(2, NEIGHBOUR_COUNT + 2), len(xyz))  # the first is the point itself

    def process_chunk(start: int) -> tuple[Array, Array, Array]:
        indices, distances = (
            values.take(ranks - 1, axis=1)
            for values in tree.find_neighbours(xyz[start : start + CHUNK_SIZE], ranks[-1])
        )
        return _estimate_normals(xyz, indices), indices, distances

    normals, neighbours, distances = map(
        np.concatenate, zip(*pool.map(process_chunk, range(0, len(xyz), CHUNK_SIZE)), strict=True)
    )
    inverse_indices = (
        tree.find_neighbours(all_xyz[:vertex_count], 1)[0][:, 0] if vertex_count else voxels.inverse_indices
    )
    return Surface(xyz, colours, _smooth_normals(normals, neighbours), neighbours, distances, inverse_indices)


@jit
def _estimate_normals(xyz: Array, neighbours: Array) -> Array:
    """Return each neighbourhood's least-variance direction, by power iteration on its covariance's adjugate."""
    normals, count = np.empty((len(neighbours), 3), np.float32), neighbours.shape[1]
    for i in range(len(neighbours)):
        x = y = z = xx = xy = xz = yy = yz = zz = 0.0
        for j in neighbours[i]:
            p, q, r = np.float64(xyz[j, 0]), np.float64(xyz[j, 1]), np.float64(xyz[j, 2])
            x, y, z = x + p, y + q, z + r
            xx, xy, xz, yy, yz, zz = xx + p * p, xy + p * q, xz + p * r, yy + q * q, yz + q * r, zz + r * r
        xx, yy, zz = xx - x * x / count + 1e-9, yy - y * y / count + 1e-9, zz - z * z / count + 1e-9
        xy, xz, yz = xy - x * y / count, xz - x * z / count, yz - y * z / count
        a, b, c = yy * zz - yz * yz, xz * yz - xy * zz, xy * yz - xz * yy
        d, e, f = xx * zz - xz * xz, xy * xz - xx * yz, xx * yy - xy * xy
        x, y, z = (a, b, c) if a >= max(d, f) else (b, d, e) if d >= f else (c, e, f)
        for _ in range(3):
            x, y, z = a * x + b * y + c * z, b * x + d * y + e * z, c * x + e * y + f * z
        length = np.sqrt(x * x + y * y + z * z)
        x, y, z = (x / length, y / length, z / length) if length > 0 else (0.0, 0.0, 1.0)
        normals[i, 0], normals[i, 1], normals[i, 2] = x, y, z
    return normals


@jit
def _smooth_normals(normals: Array, neighbours: Array) -> Array:
    """Average each normal with its neighbours', weighted by cosine³. This widens the support and keeps creases."""
    out = np.empty_like(normals)
    for i in range(len(normals)):
        x, y, z = normals[i, 0], normals[i, 1], normals[i, 2]
        for j in neighbours[i]:
            cosine = normals[i, 0] * normals[j, 0] + normals[i, 1] * normals[j, 1] + normals[i, 2] * normals[j, 2]
            weight = cosine**3
            x, y, z = x + weight * normals[j, 0], y + weight * normals[j, 1], z + weight * normals[j, 2]
        length = np.sqrt(x * x + y * y + z * z)
        out[i, 0], out[i, 1], out[i, 2] = x / length, y / length, z / length
    return out
