"""The settings of an aerial model, which its card stores under `network`."""

from pydantic import BaseModel

HEAD_NETWORK = "head"
RETURN_FIELDS = ("return_number", "number_of_returns")  # optional inputs
VOXEL_SIZE_M = 0.75
# A multiple of every voxel and raster cell size. Local origins are multiples of it, so no grid depends on the tiling.
GRID_PERIOD_M = 96
TERRAIN_CONTEXT_M = 64  # the radius of the widest terrain filter
CELL_SIZE_M = 12  # blocks and their margins consist of whole cells
# A block's size is its point count, plus this for each square metre, since rasters and coarse levels grow with area.
POINTS_PER_M2_OF_AREA, MAX_BLOCK_SIZE = 3, 1_400_000
MAX_FIXED_SHAPE_BLOCK_SIZE = 450_000  # a larger block of forest would overflow the largest fixed-shape graph


class NetworkConfig(BaseModel):
    classes: list[str]  # of the logits, before the last one, which is noise
    widths: tuple[int, ...] = (16, 32, 48, 64, 64)  # of the U-Net's levels
    head_width: int = 32
    context_m: float = TERRAIN_CONTEXT_M  # the margin that a tile of a survey needs
