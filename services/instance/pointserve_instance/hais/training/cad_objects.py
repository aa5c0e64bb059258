"""Converting ModelNet shapes to resemble scanned furniture."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pointserve.cloud import Array
from pointserve.datasets.base import read_dataset_file
from pointserve.errors import InvalidInput
from pointserve.formats import list_cloud_files
from pointserve.geometry.sampling import find_nearest_neighbours
from pointserve.geometry.transforms import compute_bounds, make_yaw_rotation, transform_points
from pointserve.geometry.voxel_grid import voxelize
from pointserve_instance.hais.training.scenes import MID_GREY, LabelledScene, align_to_min_area_box

LENGTH_AXIS, HEIGHT_AXIS = 0, 2
# By ModelNet category: the class name, the axis that sets the scale, and the range of its extent in metres.
MODELNET_CATEGORIES = {
    "bathtub": ("bathtub", LENGTH_AXIS, 1.4, 1.8),
    "bed": ("bed", LENGTH_AXIS, 1.9, 2.3),
    "bookshelf": ("bookshelf", HEIGHT_AXIS, 1.1, 2.1),
    "chair": ("chair", HEIGHT_AXIS, 0.75, 1.05),
    "curtain": ("curtain", HEIGHT_AXIS, 1.8, 2.4),
    "desk": ("desk", HEIGHT_AXIS, 0.72, 0.9),
    "door": ("door", HEIGHT_AXIS, 1.9, 2.2),
    "dresser": ("cabinet", HEIGHT_AXIS, 0.75, 1.3),
    "sofa": ("sofa", HEIGHT_AXIS, 0.7, 0.95),
    "table": ("table", HEIGHT_AXIS, 0.4, 0.8),
    "toilet": ("toilet", HEIGHT_AXIS, 0.7, 0.85),
    "wardrobe": ("cabinet", HEIGHT_AXIS, 1.7, 2.2),
}
MAX_LENGTH_M = 3.0
POINTS_PER_M2 = 1300
PIXEL_SIZE_M = 0.06


def read_cad_objects(directory: Path, classes: list[str], rng: np.random.Generator) -> list[LabelledScene]:
    """Read the z-up clouds in `directory`/train/CATEGORY whose class is in `classes`."""
    if not (cad_objects := list(_iter_cad_objects(directory, classes, rng))):
        categories = ", ".join(MODELNET_CATEGORIES)
        raise InvalidInput(f"{directory / 'train'} has no category that matches a dataset class; expected {categories}")
    return cad_objects


def _iter_cad_objects(directory: Path, classes: list[str], rng: np.random.Generator) -> Iterator[LabelledScene]:
    for category, (name, axis, min_extent_m, max_extent_m) in MODELNET_CATEGORIES.items():
        for path in list_cloud_files(directory / "train" / category) if name in classes else ():
            xyz = rng.permutation(read_dataset_file(path).xyz.astype(np.float32))[:2048]
            xyz = align_to_min_area_box(xyz)
            low, high = compute_bounds(xyz)
            scale = np.float32(rng.uniform(min_extent_m, max_extent_m) / (high - low)[axis])
            xyz = (xyz - low * np.array([0, 0, 1], np.float32)) * scale
            if np.abs(xyz).max() < MAX_LENGTH_M and np.ptp(xyz[:, 0]) < MAX_LENGTH_M:
                xyz = _select_visible(_densify_surface(xyz, rng), rng)
                point_count = len(xyz)
                yield LabelledScene(
                    xyz,
                    np.full_like(xyz, MID_GREY),
                    np.full(point_count, classes.index(name), np.int16),
                    np.zeros(point_count, np.int32),
                )


def _densify_surface(xyz: Array, rng: np.random.Generator) -> Array:
    """Sample random points in the triangles between neighbours."""
    neighbours, squared_distances = find_nearest_neighbours(xyz, xyz, 8)
    point_count = int(POINTS_PER_M2 * np.pi * squared_distances[:, -1].sum() / 8) + 100
    corners = neighbours[rng.integers(len(xyz), size=(point_count, 1)), rng.integers(8, size=(point_count, 3))]
    points: Array = np.einsum("ij,ijk->ik", rng.dirichlet(np.ones(3), point_count), xyz[corners])
    return (points + rng.normal(0, 0.005, points.shape)).astype(np.float32)


def _select_visible(xyz: Array, rng: np.random.Generator) -> Array:
    """Return the points visible from four viewpoints along an arc, which excludes undersides and interiors."""
    is_visible = np.zeros(len(xyz), bool)
    for yaw in rng.uniform(0, 2 * np.pi) + np.linspace(0, rng.uniform(2, 5), 4):
        tilt = rng.uniform(0.3, 0.9)
        view_xyz = transform_points(xyz, make_yaw_rotation(tilt)[[0, 2, 1]][:, [0, 2, 1]] @ make_yaw_rotation(yaw))
        pixels = voxelize(view_xyz * np.array([0, 1, 1], np.float32), PIXEL_SIZE_M)
        depth_buffer = np.full(len(pixels), np.inf, np.float32)
        np.minimum.at(depth_buffer, pixels.inverse_indices, view_xyz[:, 0])
        is_visible |= view_xyz[:, 0] < depth_buffer[pixels.inverse_indices] + PIXEL_SIZE_M
    return xyz[is_visible]
