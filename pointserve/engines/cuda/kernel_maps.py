"""Builds the index tables of a grid spec on the GPU."""

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from pointserve.engines.cuda import bitmap_kernels, ops
from pointserve.engines.cuda.ops import RowCount
from pointserve.sparse.grid_spec import POINT_FEATURE_COUNT, POINT_LEVEL, SUBMANIFOLD_KERNEL_VOLUME, GridSpec

BLOCK_ROWS = 256
WORDS_PER_BLOCK = bitmap_kernels.WORDS_PER_BLOCK.value


class CudaKernelMapBuilder:
    """The GPU version of `pointserve.geometry.voxels.build_tables`, for up to `batch_size` scans at a time."""

    def __init__(self, grid_spec: GridSpec, device: torch.device, batch_size: int = 1) -> None:
        self.grid_spec = grid_spec
        self.bit_counts = grid_spec.shapes.prod(axis=1) * batch_size
        first_blocks = np.cumsum([0, *(self.bit_counts // (32 * WORDS_PER_BLOCK) + 1)])
        self.bitmap_block_count = int(first_blocks[-1])
        levels = np.column_stack([np.pad(grid_spec.shapes, ((0, 1), (0, 0))), first_blocks])
        self.levels, self.box, self.cell_counts = (
            torch.tensor(a, device=device) for a in (levels, grid_spec.box, grid_spec.cell_counts)
        )

    def build_tables(
        self, points: Tensor, batch_indices: Tensor | None = None, count: Tensor | None = None
    ) -> tuple[dict[str, Tensor], dict[int, RowCount]]:
        """Return the tables and each level's row count.

        If `count`, the number of valid points, is given on the device, this never synchronises with the GPU: each level
        has capacity for one voxel per point, which cannot overflow. Without it, the tables have exact sizes.
        """
        grid_spec, capacity, level_count = self.grid_spec, len(points), len(self.grid_spec.grids)
        point_block_count, counts_per_axis = cdiv(capacity, BLOCK_ROWS), grid_spec.cell_counts.shape[2]

        def allocate_int32(*shape: int) -> Tensor:
            return points.new_empty(shape, dtype=torch.int32)

        bitmap = allocate_int32(self.bitmap_block_count * WORDS_PER_BLOCK).zero_()
        word_ranks = allocate_int32(self.bitmap_block_count * WORDS_PER_BLOCK)
        block_totals = allocate_int32(self.bitmap_block_count + 1)
        point_keys, keys = (points.new_empty(level_count, capacity, dtype=torch.int64) for _ in range(2))
        voxel_indices = allocate_int32(level_count, capacity)
        level_sizes = allocate_int32(level_count, 4)  # a stride of 4 keeps each size 16-byte aligned
        bitmap_kernels.mark_cells[point_block_count, level_count](
            point_keys,
            bitmap,
            points,
            batch_indices,
            self.box,
            self.cell_counts,
            self.levels,
            count,
            capacity,
            counts_per_axis,
            BLOCK_ROWS,
        )
        bitmap_kernels.count_bits[(self.bitmap_block_count,)](word_ranks, block_totals.zero_(), bitmap)
        rank_index = bitmap, word_ranks, block_totals.cumsum(0, dtype=torch.int32)
        bitmap_kernels.index_voxels[point_block_count, level_count](
            voxel_indices, keys, level_sizes, point_keys, *rank_index, self.levels, count, capacity, BLOCK_ROWS
        )

        if count is None:
            row_counts = {level: RowCount(size) for level, size in enumerate(level_sizes[:, 0].tolist())}
        else:
            row_counts = {
                level: RowCount(min(capacity, int(n)), level_sizes[level]) for level, n in enumerate(self.bit_counts)
            }
        row_counts[POINT_LEVEL] = RowCount(capacity, count)
        tables = {f"voxel_{level}": voxel_indices[level] for level in range(level_count)}

        for level in grid_spec.convolved:
            level_capacity, valid_count = row_counts[level]
            table = tables[f"neighbours_{level}"] = allocate_int32(SUBMANIFOLD_KERNEL_VOLUME, level_capacity)
            bitmap_kernels.find_neighbours[cdiv(level_capacity, BLOCK_ROWS), 9](
                table, keys[level], *rank_index, self.levels[level], valid_count, level_capacity, BLOCK_ROWS
            )

        for a, b in sorted({*grid_spec.pools, *grid_spec.parents}):
            children = counts = parents = None
            spans = 1, 1, 1
            if (a, b) in grid_spec.pools:
                spans = grid_spec.get_child_spans(a, b)
                children = tables[f"children_{a}_{b}"] = allocate_int32(
                    int(np.prod(spans)), row_counts[b].capacity
                ).fill_(-1)
                counts = tables[f"counts_{a}_{b}"] = torch.zeros_like(children)
            if (a, b) in grid_spec.parents:
                parents = tables[f"parent_{a}_{b}"] = allocate_int32(row_counts[a].capacity)
            sources = voxel_indices[a], voxel_indices[b], point_keys[a], self.levels[a]
            bitmap_kernels.link_levels[(point_block_count,)](
                children, counts, parents, *sources, count, capacity, row_counts[b].capacity, *spans, BLOCK_ROWS
            )

        means = ops.run_scatter_mean(points, voxel_indices[0], row_counts[POINT_LEVEL], row_counts[0])
        features = tables["features"] = points.new_empty(capacity, POINT_FEATURE_COUNT)
        bitmap_kernels.compute_point_features[(point_block_count,)](
            features,
            points,
            means,
            voxel_indices[0],
            self.box,
            self.cell_counts,
            count,
            capacity,
            counts_per_axis,
            BLOCK_ROWS,
        )
        return tables, row_counts
