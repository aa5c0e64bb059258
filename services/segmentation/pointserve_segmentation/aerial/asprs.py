"""The airborne model's output classes: the network's, with vegetation banded by height, and low and high noise."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pointserve.cloud import Array
from pointserve.models.asprs_codes import (
    GROUND,
    HIGH_NOISE,
    HIGH_VEGETATION,
    LOW_NOISE,
    LOW_VEGETATION,
    MEDIUM_VEGETATION,
    UNCLASSIFIED,
    get_standard_code,
    select_asprs_codes,
)
from pointserve.models.palette import make_distinct_colour
from pointserve_segmentation.aerial.ground_surface import compute_height_above_ground

__all__ = ["classify_points", "compute_height_above_ground", "get_card_fields", "map_to_dataset_classes"]

LOW_VEGETATION_LIMIT_M, MEDIUM_VEGETATION_LIMIT_M = 0.5, 1.5  # the bands of IGN's LiDAR HD
VEGETATION_BANDS = {
    LOW_VEGETATION: "low_vegetation",
    MEDIUM_VEGETATION: "medium_vegetation",
    HIGH_VEGETATION: "high_vegetation",
}
NOISE_CLASSES = {LOW_NOISE: "low_noise", HIGH_NOISE: "high_noise"}
SURFACE_CODES = (GROUND, 8, 11)  # ground, model key point and road surface
_COLOURS_BY_CODE = {
    UNCLASSIFIED: (170, 170, 180),
    GROUND: (175, 135, 90),
    LOW_VEGETATION: (190, 230, 120),
    MEDIUM_VEGETATION: (110, 195, 85),
    HIGH_VEGETATION: (35, 135, 65),
    6: (230, 90, 65),
    LOW_NOISE: (255, 70, 220),
    9: (66, 135, 245),
    HIGH_NOISE: (150, 80, 255),
}


def get_card_fields(network_classes: Sequence[str], class_values: Sequence[Sequence[int]] = ()) -> dict[str, Any]:
    """Return the card's `classes`, `colours` and `asprs_codes`. The network's classes keep their indices.

    A class named vegetation is banded, unless its `class_values` lack a band's code or another class is a band.
    """
    classes = list(network_classes)
    listed_codes = select_asprs_codes(classes, class_values)
    codes = listed_codes or [get_standard_code(name) for name in classes]
    added_classes = dict(NOISE_CLASSES)
    bands = [i for i, name in enumerate(classes) if codes[i] in VEGETATION_BANDS or name in VEGETATION_BANDS.values()]
    if (
        len(bands) == 1
        and classes[bands[0]].lower() == "vegetation"
        and (not listed_codes or set(class_values[bands[0]]) >= VEGETATION_BANDS.keys())
    ):
        classes[bands[0]], added_classes = VEGETATION_BANDS[HIGH_VEGETATION], VEGETATION_BANDS | NOISE_CLASSES
    for code, name in added_classes.items():
        if code not in codes:
            classes.append(f"{name}_{code}" if name in classes else name)
            codes.append(code)
    colours = [
        _COLOURS_BY_CODE[code] if code in _COLOURS_BY_CODE and codes.index(code) == i else make_distinct_colour(i)
        for i, code in enumerate(codes)
    ]
    return {"classes": classes, "colours": colours, "asprs_codes": codes}


def classify_points(
    xyz: Array,
    labels: Array,
    is_noise: Array,
    asprs_codes: Sequence[int],
    network_class_count: int,
    needs_heights: bool = True,
) -> tuple[Array, Array]:
    """Return each point's index into the card's classes, and its height above the ground in metres.

    `xyz` is finite and in metres, with z up. `labels` index the network's classes, and are ignored where `is_noise`.
    Heights are NaN if there is no ground, or if neither `needs_heights` nor any class needs them.
    """
    codes, labels = list(asprs_codes), np.where(is_noise, np.int16(-1), labels).astype(np.int16, copy=False)
    is_banded, noise_indices = LOW_VEGETATION in codes[network_class_count:], np.flatnonzero(is_noise)
    is_surface = np.isin([*codes, UNCLASSIFIED], SURFACE_CODES) & (needs_heights or is_banded or len(noise_indices) > 0)
    heights = compute_height_above_ground(xyz, is_surface.take(labels))
    if is_banded:
        is_short = (labels == codes.index(HIGH_VEGETATION)) & (heights < MEDIUM_VEGETATION_LIMIT_M)
        is_low = heights[is_short] < LOW_VEGETATION_LIMIT_M
        labels[is_short] = np.where(is_low, codes.index(LOW_VEGETATION), codes.index(MEDIUM_VEGETATION))
    if len(noise_indices):
        noise_heights = heights[noise_indices]
        if (is_unknown := np.isnan(noise_heights)).any():
            noise_heights[is_unknown] = xyz[noise_indices[is_unknown], 2] - np.median(xyz[:, 2])
        labels[noise_indices] = np.where(noise_heights < 0, codes.index(LOW_NOISE), codes.index(HIGH_NOISE))
    return labels, heights


def map_to_dataset_classes(classes: Sequence[str], dataset_classes: Sequence[str]) -> Array:
    """Return each output class's index in `dataset_classes`, or -1. Bands and noise merge if the data merges them."""
    indices = {name.lower(): index for index, name in enumerate(dataset_classes)}
    merged_names = dict.fromkeys(VEGETATION_BANDS.values(), "vegetation")
    merged_names |= dict.fromkeys(NOISE_CLASSES.values(), "noise")
    return np.array(
        [indices.get(name.lower(), indices.get(merged_names.get(name, ""), -1)) for name in classes], np.int16
    )
