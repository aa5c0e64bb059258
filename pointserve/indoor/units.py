"""Estimating an indoor scan's units from its size, and verifying the estimate against its furniture heights."""

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput
from pointserve.geometry.transforms import METRES_PER_UNIT
from pointserve.geometry.voxel_grid import pillarize

PILLAR_SIZE_M = 0.12
MIN_ROOM_HEIGHT_M, MAX_ROOM_HEIGHT_M = 0.5, 7
MAX_BUILDING_HEIGHT_M = 30
HALL_HEIGHT_M = 3.5
MIN_PILLAR_COUNT = 50  # added to the count at furniture height, so that a few points cannot trigger a rejection


def estimate_units(sample: Array) -> str:
    """Return the unit that gives `sample` a room's height or, if none does, a bare floor's width.

    Raises `InvalidInput` unless exactly one of m, cm and mm matches.
    """
    thinnest_axis = np.linalg.eigh(np.cov(sample.T, bias=True))[1][:, 0]
    extents = np.ptp(np.percentile([*sample.T, sample @ thinnest_axis], [0.5, 99.5], axis=1), axis=0)
    height, width = extents.min(), extents.max()
    sizes_m = {name: (height * unit_m, width * unit_m) for name, unit_m in METRES_PER_UNIT.items() if name != "ft"}
    room_units = [name for name, (h, w) in sizes_m.items() if MIN_ROOM_HEIGHT_M <= h <= MAX_ROOM_HEIGHT_M and w >= 1]
    candidates = room_units or [name for name, (h, w) in sizes_m.items() if h < MIN_ROOM_HEIGHT_M and 1 <= w <= 60]
    if len(candidates) != 1:
        likely_units = " or ".join(candidates) or ("ft" if MAX_ROOM_HEIGHT_M < height < 25 else "none of m, cm and mm")
        extent_text = " × ".join(f"{extent:.3g}" for extent in extents[:3])
        raise InvalidInput(f"the cloud's extent {extent_text} matches an indoor scene in {likely_units}; pass `units`")
    return candidates[0]


def guess_unit_length_m(height: float) -> float:
    """Return the likeliest unit of a scan that is `height` high. Unlike `estimate_units`, this never rejects."""
    if height < MAX_BUILDING_HEIGHT_M:
        return METRES_PER_UNIT["m"]
    return METRES_PER_UNIT["cm" if height < 100 * MAX_ROOM_HEIGHT_M else "mm"]


def check_not_feet(xyz: Array) -> None:
    """Reject a scan that was assumed to be in metres but has the height profile of one in feet. Its floor is at z = 0.

    A scan in feet that ends below the ceiling resembles a roofless hall, with its seats and tables at head height.
    """
    heights = xyz[:, 2]

    def count_pillars(low_m: float, high_m: float) -> int:
        return len(pillarize(xyz[(heights > low_m) & (heights < high_m)], PILLAR_SIZE_M))

    furniture_count, head_count = count_pillars(0.3, 1.1) + MIN_PILLAR_COUNT, count_pillars(1.15, 1.95)
    if np.mean(heights > HALL_HEIGHT_M) > 0.01:
        has_roof = count_pillars(HALL_HEIGHT_M - 0.3, np.inf) > 0.5 * count_pillars(-np.inf, np.inf)
        may_be_feet = not has_roof and max(head_count, count_pillars(2, 2.8)) > 0.45 * furniture_count
    else:
        may_be_feet = head_count > 1.5 * furniture_count
    if may_be_feet:
        raise InvalidInput(f"the scan has height {heights.max():.2g} and may be in either m or ft; pass `units`")
