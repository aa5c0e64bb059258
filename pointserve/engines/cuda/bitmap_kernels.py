"""The GPU version of `pointserve.sparse.bitmap_kernel_maps`, with all levels in one bitmap.

A row of `levels` holds a level's shape (x, y, z) and the index of its first bitmap block. A key is a bit index.
`word_ranks` counts the set bits before each word within its block, and `block_ranks` those before each block.
"""

import triton
import triton.language as tl

from pointserve.engines.cuda.kernels import get_block_rows

WORDS_PER_BLOCK = tl.constexpr(2048)  # of 32 bits


@triton.jit
def _count_set_bits(word: tl.tensor) -> tl.tensor:
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return (((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def _get_rank(
    key: tl.tensor, mask: tl.tensor, bitmap: tl.tensor, word_ranks: tl.tensor, block_ranks: tl.tensor, first_block: int
) -> tl.tensor:
    """Return the index of the voxel at `key` within its level, or -1 if the cell is empty."""
    word, bit = tl.load(bitmap + (key >> 5), mask, 0), (key & 31).to(tl.int32)
    present = ((word >> bit) & 1) != 0
    rank = tl.load(block_ranks + (key >> 5) // WORDS_PER_BLOCK, present, 0) + tl.load(
        word_ranks + (key >> 5), present, 0
    )
    return tl.where(present, rank + _count_set_bits(word & ~(-1 << bit)) - tl.load(block_ranks + first_block), -1)


@triton.jit
def _get_cell(p: tl.tensor, n: float, box: tl.tensor, axis: tl.tensor) -> tl.tensor:
    return tl.div_rn(n * (p - tl.load(box + axis)), tl.load(box + 3 + axis)).to(tl.int32)


@triton.jit(do_not_specialize=["capacity"])
def mark_cells(
    point_keys: tl.tensor,
    bitmap: tl.tensor,
    points: tl.tensor,
    batch_indices: tl.tensor,
    box: tl.tensor,
    cell_counts: tl.tensor,
    levels: tl.tensor,
    count: tl.tensor,
    capacity: int,
    COUNTS_PER_AXIS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    rows, valid, _ = get_block_rows(count, capacity, BLOCK_ROWS)
    level = tl.program_id(1)
    key = (
        tl.zeros((BLOCK_ROWS,), tl.int64)
        if batch_indices is None
        else tl.load(batch_indices + rows, valid, 0).to(tl.int64)
    )
    for axis in tl.static_range(3):
        p = tl.load(points + rows * 4 + axis, valid, 0.0)
        key = key * tl.load(levels + level * 4 + axis) + 1
        for count_index in tl.static_range(COUNTS_PER_AXIS):
            key += _get_cell(p, tl.load(cell_counts + (level * 3 + axis) * COUNTS_PER_AXIS + count_index), box, axis)
    key += tl.load(levels + level * 4 + 3) * WORDS_PER_BLOCK * 32
    tl.store(point_keys + level * capacity + rows, key, valid)
    tl.atomic_or(bitmap + (key >> 5), 1 << (key & 31).to(tl.int32), valid, sem="relaxed")


@triton.jit
def count_bits(word_ranks: tl.tensor, block_totals: tl.tensor, bitmap: tl.tensor) -> None:
    words = tl.program_id(0).to(tl.int64) * WORDS_PER_BLOCK + tl.arange(0, WORDS_PER_BLOCK)
    counts = _count_set_bits(tl.load(bitmap + words))
    total = tl.sum(counts)
    tl.store(block_totals + tl.program_id(0) + 1, total)
    if total > 0:
        tl.store(word_ranks + words, tl.cumsum(counts) - counts, counts > 0)


@triton.jit(do_not_specialize=["capacity"])
def index_voxels(
    voxel_indices: tl.tensor,
    keys: tl.tensor,
    level_sizes: tl.tensor,
    point_keys: tl.tensor,
    bitmap: tl.tensor,
    word_ranks: tl.tensor,
    block_ranks: tl.tensor,
    levels: tl.tensor,
    count: tl.tensor,
    capacity: int,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    rows, valid, _ = get_block_rows(count, capacity, BLOCK_ROWS)
    level = tl.program_id(1)
    first_block, end_block = tl.load(levels + level * 4 + 3), tl.load(levels + level * 4 + 7)
    key = tl.load(point_keys + level * capacity + rows, valid, 0)
    rank = _get_rank(key, valid, bitmap, word_ranks, block_ranks, first_block)
    tl.store(voxel_indices + level * capacity + rows, tl.maximum(rank, 0), rows < capacity)
    tl.store(keys + level * capacity + rank, key, valid)
    if tl.program_id(0) == 0:
        tl.store(level_sizes + level * 4, tl.load(block_ranks + end_block) - tl.load(block_ranks + first_block))


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["keys"])
def find_neighbours(
    table: tl.tensor,
    keys: tl.tensor,
    bitmap: tl.tensor,
    word_ranks: tl.tensor,
    block_ranks: tl.tensor,
    level: tl.tensor,
    count: tl.tensor,
    capacity: int,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    rows, valid, any_valid = get_block_rows(count, capacity, BLOCK_ROWS)
    if any_valid:
        column, voxel_key = tl.program_id(1), tl.load(keys + rows, valid, 0)
        key = voxel_key + ((column // 3 - 1) * tl.load(level + 1) + column % 3 - 1) * tl.load(level + 2) - 1
        for c in tl.static_range(3):
            rank = _get_rank(key + c, valid, bitmap, word_ranks, block_ranks, tl.load(level + 3))
            tl.store(table + (column * 3 + c) * capacity + rows, rank, valid)


@triton.jit(
    do_not_specialize=["capacity", "stride", "span_x", "span_y", "span_z"],
    do_not_specialize_on_alignment=["source", "target", "point_keys"],
)
def link_levels(
    children: tl.tensor,
    counts: tl.tensor,
    parents: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    point_keys: tl.tensor,
    level: tl.tensor,
    count: tl.tensor,
    capacity: int,
    stride: int,
    span_x: int,
    span_y: int,
    span_z: int,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    rows, valid, _ = get_block_rows(count, capacity, BLOCK_ROWS)
    child, parent = tl.load(source + rows, valid, 0), tl.load(target + rows, valid, 0)
    if parents is not None:
        tl.store(parents + child, parent, valid)
    if children is not None:
        key = tl.load(point_keys + rows, valid, 0) - tl.load(level + 3) * WORDS_PER_BLOCK * 32
        column, z = key // tl.load(level + 2), key % tl.load(level + 2)
        x, y = column // tl.load(level + 1) % tl.load(level), column % tl.load(level + 1)
        offset = ((x % span_x * span_y + y % span_y) * span_z + z % span_z) * stride + parent
        tl.store(children + offset, child, valid)
        tl.atomic_add(counts + offset, 1, valid, sem="relaxed")


@triton.jit(do_not_specialize=["capacity"])
def compute_point_features(
    out: tl.tensor,
    points: tl.tensor,
    means: tl.tensor,
    voxel_indices: tl.tensor,
    box: tl.tensor,
    cell_counts: tl.tensor,
    count: tl.tensor,
    capacity: int,
    COUNTS_PER_AXIS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    rows, valid, _ = get_block_rows(count, capacity, BLOCK_ROWS)
    voxel_index = tl.load(voxel_indices + rows, valid, 0)
    tl.store(out + rows * 10 + 3, tl.load(points + rows * 4 + 3, valid, 0.0), valid)
    for axis in tl.static_range(3):
        p = tl.load(points + rows * 4 + axis, valid, 0.0)
        cell = _get_cell(p, tl.load(cell_counts + axis * COUNTS_PER_AXIS), box, axis).to(tl.float32)
        tl.store(out + rows * 10 + axis, p, valid)
        tl.store(out + rows * 10 + 4 + axis, p - tl.load(means + voxel_index * 4 + axis, valid, 0.0), valid)
        tl.store(out + rows * 10 + 7 + axis, p - (cell * tl.load(box + 6 + axis) + tl.load(box + axis)), valid)
