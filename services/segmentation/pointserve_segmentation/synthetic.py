"""A synthetic street, scanned by a 64-beam sensor 1.73 m above the road. For warm-up and demos, not for accuracy."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.runtime.jit import jit

ROAD_Z_M, KERB_Z_M = -1.73, -1.60
BOX, CYLINDER, ELLIPSOID = 0, 1, 2

# The type, the centre (3 values), the half-extents (3), the reflectance and the roughness.
Primitive = tuple[float, ...]


def _generate_primitives(rng: np.random.Generator) -> Iterator[Primitive]:
    yield BOX, 0, 0, ROAD_Z_M - 1, 200, 4, 1, 0.26, 0.005
    for side in (-1, 1):
        yield BOX, 0, side * 5.25, KERB_Z_M - 1, 200, 1.25, 1, 0.32, 0.006
        yield BOX, 0, side * 106.5, KERB_Z_M - 0.95, 200, 100, 1, 0.40, 0.08
        for x in np.arange(-70, 70, 17.0) + rng.uniform(0, 8):
            yield BOX, x, side * rng.uniform(16, 18), 2, rng.uniform(5, 7), 5, 5, 0.28, 0.01
            trunk = x + 7, side * rng.uniform(7.5, 9)
            yield CYLINDER, *trunk, 0, 0.2, 0.2, 1.7, 0.33, 0.02
            yield ELLIPSOID, *trunk, 2.4, 2.3, 2.3, 2.0, 0.33, 0.7
            yield ELLIPSOID, x - 2, side * 9.5, -1.1, rng.uniform(1.5, 3), 1.0, 1.1, 0.36, 0.3
            yield CYLINDER, x + 2, side * 6.2, 1, 0.07, 0.07, 2.8, 0.30, 0.005
        for x in np.arange(-42, 42, 13.0) + rng.uniform(0, 6):
            y = side * 3.05
            yield BOX, x, y, ROAD_Z_M + 0.55, 2.1, 0.85, 0.33, 0.10, 0.03
            yield ELLIPSOID, x - 0.2, y, ROAD_Z_M + 0.85, 1.7, 0.82, 0.62, 0.02, 0.03
            for axle_x in (-1.3, 1.3):
                yield BOX, x + axle_x, y, ROAD_Z_M + 0.25, 0.28, 0.83, 0.25, 0.05, 0.01


@lru_cache(4)
def generate_street_scan(size_fraction: float = 1.0, sensor_x_m: float = 0.0) -> Array:
    """Return about 120,000 × `size_fraction` read-only (N, 4) float32 points, for a sensor at x = `sensor_x_m`."""
    rng = np.random.default_rng(7)
    pitch = np.radians(np.concatenate([np.linspace(2, -8.3, 32), np.linspace(-8.8, -24.3, 32)]))[:, None]
    yaw = np.linspace(-np.pi, np.pi, max(1, round(1900 * size_fraction)), endpoint=False) + 1e-4
    rays = np.stack(np.broadcast_arrays(np.cos(pitch) * np.cos(yaw), np.cos(pitch) * np.sin(yaw), np.sin(pitch)), -1)
    rays = rays.reshape(-1, 3)
    primitives = np.array(list(_generate_primitives(rng)))
    primitives[:, 1] -= sensor_x_m
    distances, hit_indices = _cast_rays(rays, primitives)
    distances += rng.normal(0, 0.012, len(rays)) + primitives[hit_indices, 8] * rng.exponential(1, len(rays))
    intensity = np.clip(primitives[hit_indices, 7] + rng.normal(0, 0.06, len(rays)), 0, 1).round(2)
    scan: Array = np.column_stack([rays * distances[:, None], intensity])[distances < 80].astype(np.float32)
    scan.flags.writeable = False
    return scan


def generate_cloud(size_fraction: float) -> Cloud:
    return Cloud.from_array(generate_street_scan(size_fraction))


@jit
def _cast_rays(rays: Array, primitives: Array) -> tuple[Array, Array]:
    """Return each ray's distance to the first primitive that it hits, and that primitive's index."""
    distances, hit_indices = np.full(len(rays), 1e3), np.zeros(len(rays), np.int64)
    for primitive_index, primitive in enumerate(primitives):
        curved_axis_count = 3 if primitive[0] == ELLIPSOID else 2 if primitive[0] == CYLINDER else 0
        for i in range(len(rays)):
            t_enter, t_exit, a, b, c = 0.0, distances[i], 0.0, 0.0, -1.0
            for axis in range(3):  # in units of the primitive's half-extents
                direction, centre = rays[i, axis] / primitive[4 + axis], primitive[1 + axis] / primitive[4 + axis]
                if axis < curved_axis_count:
                    a, b, c = a + direction * direction, b + direction * centre, c + centre * centre
                else:
                    t_low, t_high = (centre - 1) / direction, (centre + 1) / direction
                    t_enter, t_exit = max(t_enter, min(t_low, t_high)), min(t_exit, max(t_low, t_high))
            if curved_axis_count:
                if b * b <= a * c:
                    continue
                discriminant_root = np.sqrt(b * b - a * c)
                t_enter, t_exit = max(t_enter, (b - discriminant_root) / a), min(t_exit, (b + discriminant_root) / a)
            if 0 < t_enter < t_exit:
                distances[i], hit_indices[i] = t_enter, primitive_index
    return distances, hit_indices
