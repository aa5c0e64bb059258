"""The compressor's configuration. Its field names are stored in model cards and in every map."""

import math
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, model_validator

INPUT_VOXEL_M = 0.1  # the encoder's input is downsampled to this

Length = Annotated[float, Field(ge=0.05, le=10)]
NeighbourLimit = Annotated[int, Field(ge=1, le=70)]
ChildCount = Annotated[int, Field(ge=1, le=6)]
SubcellCount = Annotated[int, Field(ge=1, le=16)]


class CompressorConfig(BaseModel):
    """Lengths are in metres. Every field is bounded, since an imported map supplies its own configuration."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    cells: tuple[Length, Length, Length] = (0.3125, 0.625, 1.25)  # each encoder block's voxel size
    radii: tuple[Length, Length, Length] = (0.32, 0.65, 1.15)  # each encoder block's KPConv radius
    caps: tuple[NeighbourLimit, NeighbourLimit, NeighbourLimit] = (24, 16, 20)  # maximum neighbour counts
    # Position quantization steps per cell, on each axis.
    subcells: tuple[SubcellCount, SubcellCount, SubcellCount] = (4, 4, 8)
    features: int = Field(4, ge=1, le=32)  # per code
    levels: int = Field(4, ge=0, le=127)  # features are quantized to ±levels; 0 means DEPOCO's float16
    hidden: int = Field(64, ge=1, le=256)  # the decoder's hidden width
    children: tuple[ChildCount, ChildCount, ChildCount, ChildCount] = (4, 3, 4, 6)  # upsampling factors
    steps: tuple[Length, Length, Length, Length] = (0.9, 0.5, 0.35, 0.25)  # each decoder block's maximum offset
    unit: float = Field(1, ge=0.1, le=100)  # metres per network unit

    @model_validator(mode="after")
    def _check_kernel_size(self) -> "CompressorConfig":
        """Reject wide kernels, except for DEPOCO (levels=0), which subsamples its input."""
        radius_ratios = [
            radius / spacing for radius, spacing in zip(self.radii, (INPUT_VOXEL_M, *self.cells), strict=False)
        ]
        if self.levels and (max(radius_ratios) > 6 or max(self.caps) > 32):
            raise ValueError("a KPConv radius exceeds 6 input voxels, or a value of caps exceeds 32")
        return self

    @property
    def coarse_points_per_code(self) -> int:
        """The point count after two of the four decoder blocks, which is enough for registration."""
        return math.prod(self.children[:2])

    @property
    def points_per_code(self) -> int:
        return math.prod(self.children)


def _make_depoco_config(
    cells: tuple[float, ...], radii: tuple[float, ...], children: int, step: float
) -> CompressorConfig:
    return CompressorConfig.model_validate(
        {"cells": cells, "radii": radii, "caps": (70, 50, 25), "features": 3, "levels": 0, "hidden": 128}
        | {"children": [children] * 4, "steps": [40 * step] * 4, "unit": 40}
    )


DEPOCO_CONFIGS = {
    "e0": _make_depoco_config((0.3, 1.5, 3), (1.5, 1.5, 3), 6, 0.05),
    "e1": _make_depoco_config((0.2, 1, 2), (1.5, 1.5, 2), 5, 0.05),
    "e2": _make_depoco_config((0.12, 0.6, 1.2), (1.2, 1.2, 1.2), 4, 0.03),
    "e3": _make_depoco_config((0.1, 0.5, 1), (1.2, 1.2, 1.2), 4, 0.05),
}
