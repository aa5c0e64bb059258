"""Statistics of a cloud's overall shape, from a small sample. None depends on the cloud's units or up axis."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from pointserve.cloud import Array

GRID_SIZE = 12  # cells along each side of the footprint
LEVEL_COUNT = 48  # height bins in the search for a floor and a ceiling


class BoundingPlanes(NamedTuple):
    """The horizontal planes that bound a cloud along one axis. Coverage is a fraction of its footprint."""

    height: float
    floor_coverage: float  # of the better covered of the two
    ceiling_coverage: float


def _sort_points(columns: Array) -> Array:
    """Return the points as rows, in an order that does not depend on the input's."""
    return np.asarray(columns.T[np.lexsort(columns)])


def _compute_quantiles(columns: Array, *fractions: float) -> Array:
    """Return one row for each fraction. Several times faster than `np.quantile` on a small sample."""
    return np.sort(columns, axis=-1)[..., [int(fraction * (columns.shape[-1] - 1)) for fraction in fractions]].T


@dataclass
class ShapeStatistics:
    """Each statistic is computed on first use."""

    points: Array  # (3, N), centred on their median, without far outliers
    centre: Array

    @classmethod
    def from_sample(cls, sample: Array) -> "ShapeStatistics":
        columns = np.ascontiguousarray(sample.T)
        low, centre, high = _compute_quantiles(columns, 0.03, 0.5, 0.97)
        points = columns - centre[:, None]
        return cls(points.compress(np.abs(points).max(axis=0) <= 2 * (high - low).max(), axis=1), centre)

    @cached_property
    def principal_axes(self) -> Array:
        """The axes as rows, in ascending order of variance."""
        return np.linalg.eigh(np.cov(self.points))[1].T

    @cached_property
    def principal_points(self) -> Array:
        return np.asarray(self.principal_axes @ self.points)

    @cached_property
    def extents(self) -> Array:
        """The extents along the principal axes, between the 2nd and 98th percentiles."""
        return np.asarray(np.ptp(_compute_quantiles(self.principal_points, 0.02, 0.98), axis=0))

    @cached_property
    def range_falloff(self) -> float:
        """The 95th percentile of the distance from the centre over its median: 1.4 if even, over 2 around a sensor."""
        median, far = _compute_quantiles(np.square(self.principal_points[1:]).sum(axis=0), 0.5, 0.95)
        return float(np.sqrt(far / max(median, 1e-30)))

    @cached_property
    def bev_points(self) -> Array:
        """The (2, N) bird's-eye view. Up is the axis of least variance if it is clearly flattest, and otherwise z."""
        return self.principal_points[1:] if self.extents[0] < self.extents[1] / 3 else self.points[:2]

    @cached_property
    def evenness(self) -> float:
        """The effective number of BEV cells (the inverse Simpson index) over the number occupied. At most 1."""
        counts = np.bincount(_compute_cells(self.bev_points))
        return float(counts.sum() ** 2 / np.square(counts).sum() / np.count_nonzero(counts))

    @cached_property
    def bev_dimension(self) -> float:
        """The correlation dimension of the BEV: 2 if the points cover an area evenly, 1 if they lie on walls."""
        tree = KDTree(bev_points := _sort_points(self.bev_points))
        radius = np.median(tree.query(bev_points[:: len(bev_points) // 200 + 1], [17])[0]) / 2
        near_count, far_count = tree.count_neighbors(tree, [radius / 2, 4 * radius]) - len(bev_points)
        return float(np.log(max(far_count, 1) / max(near_count, 1)) / np.log(8))

    @cached_property
    def bev_densities(self) -> Array:
        """The 10th, 50th and 90th percentiles of the sample's density in x and y, as a fraction of it per unit area."""
        tree = KDTree(bev_points := _sort_points(self.points[:2]))
        radii = tree.query(bev_points[:: len(bev_points) // 200 + 1], [13])[0][:, 0].clip(1e-9)
        return _compute_quantiles(12 / (np.pi * radii**2 * len(bev_points)), 0.1, 0.5, 0.9)

    @cached_property
    def symmetry(self) -> float:
        """The fraction of points whose mirror image lies on the cloud, for the best of a few planes."""
        tree = KDTree(points := _sort_points(self.points))
        queries = points[:: len(points) // 400 + 1]
        tolerance = np.quantile(tree.query(queries, [2])[0], 0.9)
        fractions = []
        for normal in (*self.principal_axes[1:], *np.eye(3)[np.abs(self.principal_axes[0]) < 0.9]):
            middle = _compute_quantiles(points @ normal, 0.01, 0.99).mean()
            mirrored = queries - 2 * (queries @ normal - middle)[:, None] * normal
            fractions.append(np.mean(tree.query(mirrored, distance_upper_bound=1.3 * tolerance)[0] < np.inf))
        return float(max(fractions))

    @cached_property
    def planes(self) -> BoundingPlanes:
        """The bounding planes along the axis of least variance, or along the coordinate axis nearest to it."""
        nearest_axis = np.eye(3)[np.roll(range(3), -np.abs(self.principal_axes[0]).argmax())]
        return max(_find_planes(self.principal_points), _find_planes(nearest_axis @ self.points), key=lambda p: p[1])


def _find_planes(points: Array) -> BoundingPlanes:
    """Find the floor and ceiling of (3, N) `points`, whose first row is the height."""
    low, high = _compute_quantiles(points, 0.02, 0.98)
    heights = (points[0] - low[0]) / max(high[0] - low[0], 1e-30)
    levels = ((heights + 0.1) * LEVEL_COUNT / 1.2).clip(0, LEVEL_COUNT - 1).astype(int)
    voxels = levels * GRID_SIZE**2 + _compute_cells(points[1:])
    counts = np.bincount(voxels, minlength=LEVEL_COUNT * GRID_SIZE**2).reshape(LEVEL_COUNT, -1)
    totals = counts.sum(axis=0)
    # A slab of two levels covers a cell if it holds a fifth of the cell's points, which a wall or noise does not.
    coverages = np.sum(counts[1:] + counts[:-1] >= (totals / 5).clip(1), axis=1) / np.count_nonzero(totals)
    end_coverages = float(coverages[: LEVEL_COUNT // 4].max()), float(coverages[-LEVEL_COUNT // 4 :].max())
    return BoundingPlanes(float(high[0] - low[0]), max(end_coverages), min(end_coverages))


def _compute_cells(bev_points: Array) -> Array:
    """Return the cell index of each of the (2, N) `bev_points`, in a grid over their footprint."""
    low, high = _compute_quantiles(bev_points, 0.01, 0.99)
    fractions = (bev_points - low[:, None]) / (high - low).clip(1e-30)[:, None]
    rows, columns = (fractions * GRID_SIZE).clip(0, GRID_SIZE - 1).astype(int)
    return np.asarray(rows * GRID_SIZE + columns)
