"""Decides whether a cloud that declares no units is in metres or in feet.

Feet that are read as metres make every object 3.3 times too large. Heights raise the suspicion, and the network's
confidence in each unit verifies it. A forest alone cannot verify it, since a smaller forest is as plausible.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput
from pointserve.models.asprs_codes import BUILDING, HIGH_VEGETATION

TALL_CANOPY_M, RARE_CANOPY_M, TALL_ROOF_M = 30.0, 55.0, 7.0
MIN_CLASS_POINTS, MIN_BUILDING_FRACTION = 100, 0.015
# In feet, the mean of 1 - confidence must fall to this fraction of its value in metres, and by this difference.
MAX_UNCERTAINTY_RATIO, MIN_UNCERTAINTY_DIFFERENCE = 0.85, 0.005
SAMPLE_SIZE = 100_000


class Classification(NamedTuple):
    """The values of the labelled points."""

    labels: Array  # indices into the card's classes
    confidence: Array
    heights_m: Array
    is_labelled: Array  # for each point of the cloud


def select_central_points(xyz: Array, centre: Array) -> Array:
    """Return the indices of the `SAMPLE_SIZE` points of a square around `centre`."""
    distances = np.maximum(np.abs(xyz[:, 0] - centre[0]), np.abs(xyz[:, 1] - centre[1]))
    return np.sort(np.argpartition(distances, min(SAMPLE_SIZE, len(xyz) - 1))[:SAMPLE_SIZE])


def estimate_units(
    in_metres: Classification, asprs_codes: Sequence[int], classify_sample: Callable[[str], Classification]
) -> str:
    """Return "m" or "ft". Raise `InvalidInput` if the heights contradict metres and nothing verifies feet."""
    is_tree, is_building = (np.equal(asprs_codes, code) for code in (HIGH_VEGETATION, BUILDING))
    canopy_m = _compute_height_percentile(in_metres, is_tree, 95)
    roof_m = _compute_height_percentile(in_metres, is_building, 50)
    if not (canopy_m > TALL_CANOPY_M if canopy_m else roof_m > TALL_ROOF_M):
        return "m"
    metres, feet = classify_sample("m"), classify_sample("ft")
    is_verified = False
    if len(metres.labels) and len(feet.labels) and is_building[feet.labels].mean() >= MIN_BUILDING_FRACTION:
        uncertainty = 1 - metres.confidence.mean()
        max_uncertainty = min(MAX_UNCERTAINTY_RATIO * uncertainty, uncertainty - MIN_UNCERTAINTY_DIFFERENCE)
        is_verified = bool(1 - feet.confidence.mean() < max_uncertainty)
    if is_verified and canopy_m:
        return "ft"
    if is_verified or canopy_m > RARE_CANOPY_M:
        raise InvalidInput(
            f"the cloud declares no units, and its {'trees' if canopy_m else 'buildings'} are {canopy_m or roof_m:.0f} "
            "units tall, so it may be in feet; pass units=ft or units=m"
        )
    return "m"


def _compute_height_percentile(classification: Classification, class_mask: Array, percentile: float) -> float:
    """Return 0 if the classes have too few points with a height."""
    rows = slice(None, None, len(classification.labels) // SAMPLE_SIZE + 1)
    heights = classification.heights_m[rows][class_mask[classification.labels[rows]]]
    heights = heights[np.isfinite(heights)]
    return float(np.percentile(heights, percentile)) if len(heights) >= MIN_CLASS_POINTS else 0.0
