"""The voxel grids and index tables of a sparse network on a bounded box, shared by the numba and CUDA builders.

A level is one voxel grid. Voxels are ordered by batch index, then x, y and z. Index tables are int32, with -1 for an
absent voxel. With N points and V voxels:

    features        (N, 10)   float32: x, y, z, intensity; offsets from the level-0 voxel's mean, then its corner
    voxel_L         (N,)      each point's voxel on level L
    neighbours_L    (27, V)   the kernel map: row 9a + 3b + c holds the voxel at (x + a - 1, y + b - 1, z + c - 1)
    children_A_B    (K, Vb)   the level-A voxels that share points with each level-B voxel, in K slots
    counts_A_B      (K, Vb)   the number of points that they share
    parent_A_B      (Va,)     the level-B voxel that contains each level-A voxel
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pointserve.cloud import Array

POINT_LEVEL = -1  # the level with one row per point
POINT_FEATURE_COUNT = 10
SUBMANIFOLD_KERNEL_VOLUME = 27  # 3 x 3 x 3
STRIDED_KERNEL_VOLUME = 8  # 2 x 2 x 2

Vector3 = tuple[float, float, float]
# For each axis, the number of cells across the box. With several counts, the axis is split at all their boundaries.
Grid = tuple[tuple[float, ...], tuple[float, ...], tuple[float, ...]]


def _is_nested(fine: float, coarse: float) -> bool:
    """Whether `fine / coarse` is a power of two. Only then do the cell boundaries agree exactly in floating point."""
    return fine >= coarse and math.frexp(fine / coarse)[0] == 0.5


def make_regular_grid(x: float, y: float, z: float) -> Grid:
    return (x,), (y,), (z,)


def overlay_grids(first: Grid, second: Grid) -> Grid:
    """Return the coarsest grid whose voxels each lie inside one voxel of `first` and one of `second`."""
    x, y, z = (
        tuple(sorted(n for n in counts if not any(_is_nested(other, n) for other in counts - {n})))
        for counts in ({*a, *b} for a, b in zip(first, second, strict=True))
    )
    return x, y, z


def get_table_level(table_name: str) -> int:
    """Return the level whose points or voxels the table has one entry for."""
    prefix, *levels = table_name.split("_")
    return POINT_LEVEL if prefix in ("features", "voxel") else int(levels[0 if prefix == "parent" else -1])


@dataclass(frozen=True)
class GridSpec:
    """Voxel grids over one box. The field names are keys of plan.json.

    With n cells on an axis, a point's cell is trunc(n * (p - low) / (high - low)), in float32 and in that order.
    """

    low: Vector3
    high: Vector3
    grids: tuple[Grid, ...]  # by level
    convolved: tuple[int, ...]  # the levels that have a `neighbours` table
    pools: tuple[tuple[int, int], ...]  # the level pairs that have `children` and `counts` tables
    parents: tuple[tuple[int, int], ...]  # the level pairs that have a `parent` table

    @cached_property
    def box(self) -> Array:
        """(3, 3) float32: `low`, `high - low` and the size of a level-0 voxel."""
        extent = np.subtract(self.high, self.low)
        return np.array([self.low, extent, extent / np.ravel(self.grids[0])], np.float32)

    @cached_property
    def cell_counts(self) -> Array:
        """`grids` as a (levels, 3, counts per axis) array, padded with zeros, which add no cell boundary."""
        max_counts_per_axis = max(len(axis) for grid in self.grids for axis in grid)
        return np.array(
            [[axis + (0,) * (max_counts_per_axis - len(axis)) for axis in grid] for grid in self.grids], np.float32
        )

    @cached_property
    def shapes(self) -> Array:
        """(levels, 3) bitmap shapes, with one cell for a point that rounds up to `high` and an empty border of one."""
        shapes: Array = self.cell_counts.astype(np.int64).sum(axis=2) + 3
        return shapes

    def is_refinement(self, fine_level: int, coarse_level: int) -> bool:
        """Whether each voxel of `fine_level` lies inside one voxel of `coarse_level`."""
        return all(
            any(_is_nested(fine, coarse) for fine in fine_counts)
            for fine_counts, coarse_counts in zip(self.grids[fine_level], self.grids[coarse_level], strict=True)
            for coarse in coarse_counts
        )

    def get_child_spans(self, source_level: int, target_level: int) -> tuple[int, int, int]:
        """Return, per axis, the maximum number of source cells that overlap one target cell.

        A child's slot in the `children` table is its cell modulo these spans.
        """
        x, y, z = (
            int(fine / coarse) + (0 if _is_nested(fine, coarse) else 2)
            for (fine,), (coarse,) in zip(self.grids[source_level], self.grids[target_level], strict=True)
        )
        return x, y, z

    def get_slot_count(self, table_name: str) -> int | None:
        """Return the first dimension of a two-dimensional index table, or None for a one-dimensional one."""
        prefix, *levels = table_name.split("_")
        if prefix in ("children", "counts"):
            return math.prod(self.get_child_spans(int(levels[0]), int(levels[1])))
        return SUBMANIFOLD_KERNEL_VOLUME if prefix == "neighbours" else None
