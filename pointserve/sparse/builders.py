"""The two kernel-map builders, as the lowerings see them: the input level, table shapes and padding of each.

The tables themselves are built by `bitmap_kernel_maps` and `sorted_kernel_maps`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from pointserve.cloud import Array
from pointserve.sparse.grid_spec import (
    POINT_LEVEL,
    STRIDED_KERNEL_VOLUME,
    SUBMANIFOLD_KERNEL_VOLUME,
    GridSpec,
    get_table_level,
)

Tables = Mapping[str, Array]
Capacities = Mapping[int, int]  # row counts by level


class KernelMapBuilder(ABC):
    input_level: int  # the level of the `features` input

    @abstractmethod
    def get_slot_count(self, table_name: str) -> int | None:
        """Return the first dimension of a two-dimensional index table, or None for a one-dimensional one."""

    @abstractmethod
    def compute_capacities(self, point_count: int) -> dict[int, int]:
        """Return each level's row count in the fixed-shape graph for up to `point_count` points."""

    @abstractmethod
    def pad_tables(self, tables: Tables, table_names: Sequence[str], capacities: Capacities) -> dict[str, Array]:
        """Return the inputs of a fixed-shape graph that reads `table_names`."""

    @abstractmethod
    def generate_sample(self, feature_count: int) -> Array | dict[str, Array]:
        """Return a random engine input, points or tables, that occupies a few hundred voxels."""


class BitmapKernelMapBuilder(KernelMapBuilder):
    """For points in a bounded box, as in 2DPASS. The engine builds the tables, on the CPU or the GPU."""

    input_level = POINT_LEVEL

    def __init__(self, grid_spec: GridSpec) -> None:
        self.grid_spec = grid_spec

    def get_slot_count(self, table_name: str) -> int | None:
        return self.grid_spec.get_slot_count(table_name)

    def compute_capacities(self, point_count: int) -> dict[int, int]:
        # An empirical fit: about 1.5 times the voxels that a street scan of `point_count` points occupies.
        cell_counts = self.grid_spec.shapes.prod(axis=1)
        row_counts = np.minimum(0.75 * point_count * (cell_counts / cell_counts[0]) ** 0.27, cell_counts)
        return {POINT_LEVEL: point_count} | {level: int(n // 256 + 1) * 256 for level, n in enumerate(row_counts)}

    def pad_tables(self, tables: Tables, table_names: Sequence[str], capacities: Capacities) -> dict[str, Array]:
        # Points are sorted by voxel, so that the per-voxel mean needs no scatter.
        voxel_indices = tables["voxel_0"]
        order, point_counts = np.argsort(voxel_indices, kind="stable"), np.bincount(voxel_indices)
        ends = point_counts.cumsum()
        index_in_voxel = np.arange(len(voxel_indices)) - np.repeat(ends - point_counts, point_counts)
        inputs = {
            "features": _pad_axis(tables["features"][order], capacities[POINT_LEVEL], axis=0),
            "place_in_voxel": _pad_axis(index_in_voxel.astype(np.int32), capacities[POINT_LEVEL]),
            "last_point": _pad_axis((ends - 1).astype(np.int32), capacities[0]),
        }
        for name in table_names:
            if name != "voxel_0":
                fill_value = -1 if name.startswith(("neighbours", "children")) else 0
                inputs[name] = _pad_axis(tables[name], capacities[get_table_level(name)], fill_value)
        return inputs

    def generate_sample(self, feature_count: int) -> Array:
        points = _generate_slab(np.random.default_rng(0))
        low, extent, voxel_size = self.grid_spec.box
        points[:, :3] = low + extent / 2 + points[:, :3] * voxel_size
        return points


class SortedKernelMapBuilder(KernelMapBuilder):
    """For a cloud of any extent, as in HAIS. The pipeline builds the tables and the level-0 features on the CPU."""

    input_level = 0

    def __init__(self, level_count: int) -> None:
        self.level_count = level_count

    def get_slot_count(self, table_name: str) -> int:
        return SUBMANIFOLD_KERNEL_VOLUME if table_name.startswith("neighbours") else STRIDED_KERNEL_VOLUME

    def compute_capacities(self, point_count: int) -> dict[int, int]:
        # Each coarser level keeps a quarter of a dense surface's voxels, and up to half of a sparse scan's.
        return {level: max(point_count >> level, 256) for level in range(self.level_count)}

    def pad_tables(self, tables: Tables, table_names: Sequence[str], capacities: Capacities) -> dict[str, Array]:
        padded = {name: _pad_axis(tables[name], capacities[get_table_level(name)], -1) for name in table_names}
        return {"features": _pad_axis(tables["features"], capacities[0], axis=0), **padded}

    def generate_sample(self, feature_count: int) -> dict[str, Array]:
        # Imported here so that opening a model does not import numba.
        from pointserve.geometry.voxel_grid import voxelize
        from pointserve.sparse.sorted_kernel_maps import build_unet_kernel_maps

        rng = np.random.default_rng(0)
        voxels = voxelize(_generate_slab(rng)[:, :3], 1)
        features = rng.random((len(voxels), feature_count), np.float32)
        return build_unet_kernel_maps(voxels, self.level_count) | {"features": features}


def _pad_axis(values: Array, size: int, fill_value: int = 0, axis: int = -1) -> Array:
    padding = [(0, 0)] * values.ndim
    padding[axis] = 0, size - values.shape[axis]
    return np.pad(values, padding, constant_values=fill_value)


def _generate_slab(rng: np.random.Generator) -> Array:
    """Return (2000, 4) random points whose coordinates span 16 x 16 x 2 unit voxels."""
    points = rng.random((2000, 4), np.float32)
    points[:, :3] *= 16, 16, 2
    return points
