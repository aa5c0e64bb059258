"""The kernel of `pointserve.engines.cuda.clustering`."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["point_count", "voxel_count"])
def link_voxels(
    links: tl.tensor,
    xyz: tl.tensor,
    voxel_indices: tl.tensor,
    starts: tl.tensor,
    keys: tl.tensor,
    class_ends: tl.tensor,
    box_minima: tl.tensor,
    box_maxima: tl.tensor,
    key_offsets: tl.tensor,
    squared_radius: tl.tensor,
    point_count: int,
    voxel_count: int,
    OFFSET_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Set `links[offset, voxel]` to the voxel at that key offset, if the two have a pair of points within the radius.

    Each lane tests one point against one neighbouring voxel. `xyz` and the boxes have a row for each axis. Every
    distance has the precision and the order of operations of the CPU's, so both round alike at exactly the radius.
    """
    lanes = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    offset, point = lanes // point_count, lanes % point_count
    is_active = offset < OFFSET_COUNT
    voxel = tl.load(voxel_indices + point)
    key = tl.load(keys + voxel) + tl.load(key_offsets + offset, is_active, 0)

    # Binary search for `key` among the later voxels of the same class.
    class_end = tl.load(class_ends + voxel)
    neighbour, search_end = voxel + 1, class_end
    while tl.max(search_end - neighbour) > 0:
        middle, is_searching = (neighbour + search_end) >> 1, neighbour < search_end
        is_below = is_searching & (tl.load(keys + middle, is_searching, 0) < key)
        neighbour, search_end = tl.where(is_below, middle + 1, neighbour), tl.where(is_below, search_end, middle)
    is_active &= neighbour < class_end
    is_active &= tl.load(keys + neighbour, is_active, 0) == key

    squared_gap, limit = tl.zeros((BLOCK_SIZE,), tl.float64), tl.load(squared_radius)
    for axis in tl.static_range(3):
        position, box = tl.load(xyz + axis * point_count + point), axis * voxel_count + neighbour
        low, high = tl.load(box_minima + box, is_active, 0.0), tl.load(box_maxima + box, is_active, 0.0)
        gap = tl.maximum(tl.maximum(low - position, position - high), 0.0).to(tl.float64)
        squared_gap += gap * gap
    is_active &= squared_gap < limit

    other, other_end = tl.load(starts + neighbour, is_active, 0), tl.load(starts + neighbour + 1, is_active, 0)
    are_singletons = tl.load(starts + voxel + 1) - tl.load(starts + voxel) + other_end - other == 2
    link = links + offset * voxel_count + voxel
    while tl.max(is_active.to(tl.int32)) > 0:
        squared_distance = tl.zeros((BLOCK_SIZE,), tl.float32)
        for axis in tl.static_range(3):
            row = xyz + axis * point_count
            difference = tl.load(row + other, is_active, 0.0) - tl.load(row + point)
            squared_distance += difference * difference
        is_close = is_active & (are_singletons | (squared_distance.to(tl.float64) < limit))
        tl.store(link, neighbour.to(tl.int32), is_close)
        other += 1
        # A lane also stops once another has set the link. All store the same value, so the race changes no result.
        is_active &= ~is_close & (other < other_end) & (tl.load(link, is_active, 0, volatile=True) < 0)
