"""Software rendering of a result to PNG, with a legend. It needs no display or GPU."""

import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pointserve.cloud import Array, Cloud
from pointserve.formats.writers.colour_map import LegendEntry, build_legend, compute_point_colours, get_instance_colours
from pointserve.geometry.boxes import GravityAlignedBox
from pointserve.geometry.coordinate_frame import resolve_declared_frame
from pointserve.geometry.transforms import TO_Z_UP, compute_finite_mask, make_yaw_rotation, transform_points
from pointserve.models.card import Card
from pointserve.models.palette import NO_INSTANCE_COLOUR, Colour
from pointserve.result import Result

BACKGROUND_COLOUR, TEXT_COLOUR, SECONDARY_TEXT_COLOUR = (22, 24, 29), (235, 235, 240), (150, 153, 162)
LEGEND_WIDTH_PX, LEGEND_ROW_HEIGHT_PX = 280, 26
MAX_POINT_COUNT = 2_000_000
MESH_SAMPLE_COUNT = 600_000
BOX_PATH = [0, 1, 3, 2, 0, 4, 5, 1, 5, 7, 3, 7, 6, 2, 6, 4]  # corner indices, covering all 12 edges
_EMPTY_PIXEL = np.iinfo(np.int64).max


class _ViewPreset(NamedTuple):
    elevation_deg: float  # of the camera
    crop_percent: float  # of the points, that may lie outside each edge
    splat_scale: float  # point size, as a multiple of the point spacing


_OBJECT_VIEW = _ViewPreset(22, 0, 3.4)
_INDOOR_VIEW = _ViewPreset(58, 0.02, 3.4)
_OUTDOOR_VIEW = _ViewPreset(52, 0.7, 1.2)


def render_png(
    result: Result, card: Card, cloud: Cloud, size: tuple[int, int] = (1280, 800), azimuth_deg: float = 35
) -> bytes:
    """Render `result` as a PNG of `size` pixels, viewed from `azimuth_deg` about the up axis that the result used."""
    if "labels" in result.arrays:
        rgb, legend = compute_point_colours(result, card), build_legend(result, card)
    else:
        rgb = np.full((len(cloud), 3), NO_INSTANCE_COLOUR, np.uint8) if cloud.rgb is None else cloud.rgb
        legend = [LegendEntry(None, class_score["class"], f"{class_score['score']:.2f}") for class_score in result.top]
    settings, is_object = result.details.get("settings", {}), card.task in ("classify", "parts")
    extrinsics, up = settings.get("extrinsics"), settings.get("up") or cloud.up or "z"
    to_z_up = np.reshape(extrinsics[:12], (3, 4))[:, :3] if extrinsics else TO_Z_UP[up]
    corners = compute_box_corners([] if is_object else result.details.get("instances", []))
    xyz, rgb, corners = _prepare_points(cloud, rgb, corners, to_z_up)
    if not is_object:
        xyz, rgb = _remove_ceiling(xyz, rgb)
    image = Image.new("RGB", size, BACKGROUND_COLOUR)
    view = _OBJECT_VIEW if is_object else _OUTDOOR_VIEW if "sensor_height" in settings else _INDOOR_VIEW
    scene_size = size[0] - LEGEND_WIDTH_PX, size[1]
    projected_xyz, projected_corners = _project_to_pixels(xyz, corners, scene_size, azimuth_deg, view)
    scene = Image.fromarray(rasterize_points(projected_xyz, rgb, scene_size, view.splat_scale))
    _draw_boxes(scene, projected_corners, get_instance_colours(result))
    image.paste(scene)
    draw_legend(image, result.model, legend)
    image.save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


def compute_box_corners(instances: list[dict[str, Any]]) -> Array:
    """Return eight rows of x, y and z per instance."""
    if not instances:
        return np.empty((0, 3))
    fields = (np.array([instance["box"][name] for instance in instances]) for name in GravityAlignedBox._fields)
    return GravityAlignedBox(*fields).compute_corners().reshape(-1, 3)


def _prepare_points(cloud: Cloud, rgb: Array, corners: Array, to_z_up: Array) -> tuple[Array, Array, Array]:
    """Return finite, centred, z-up points, their colours, and `corners` in that frame.

    For a mesh, add points sampled from its faces.
    """
    finite = compute_finite_mask(cloud.xyz)
    rows = np.flatnonzero(finite)
    rows = rows[:: len(rows) // MAX_POINT_COUNT + 1]
    centre = np.median(cloud.xyz[rows[:: len(rows) // 1000 + 1]].astype(float), axis=0)
    if not (frame := resolve_declared_frame(cloud, None, None)).is_plain_scale(cloud.xyz):
        to_z_up = to_z_up @ frame.compute_transform(centre)
    xyz = np.nan_to_num(transform_points(cloud.xyz, to_z_up, centre)).clip(-1e9, 1e9)
    corners = transform_points(corners, to_z_up, centre)
    if cloud.faces is None or not len(faces := cloud.faces[finite[cloud.faces].all(axis=1)]):
        return xyz[rows], rgb[rows], corners
    a, b, c = (xyz[corner].astype(float) for corner in faces.T)
    cumulative_areas = np.linalg.norm(np.cross(b - a, c - a), axis=1).cumsum()
    sampled_faces = faces[
        np.searchsorted(cumulative_areas, np.linspace(0, cumulative_areas[-1], MESH_SAMPLE_COUNT, endpoint=False))
    ]
    barycentric_weights = np.random.default_rng(0).dirichlet(np.ones(3), MESH_SAMPLE_COUNT).astype(np.float32)
    nearest_vertices = sampled_faces[np.arange(MESH_SAMPLE_COUNT), barycentric_weights.argmax(axis=1)]
    face_xyz = np.einsum("ij,ijk->ik", barycentric_weights, xyz[sampled_faces])
    return np.vstack([xyz[rows], face_xyz]), rgb[np.concatenate([rows, nearest_vertices])], corners


def _remove_ceiling(xyz: Array, rgb: Array) -> tuple[Array, Array]:
    """Remove the top slice if it covers over half of the BEV footprint, since it would hide an indoor scene."""
    low, high = np.percentile(xyz[:: len(xyz) // 50_000 + 1], (0.5, 99.5), axis=0)
    x, y, z = ((xyz - low) / np.maximum(high - low, 1e-9)).clip(0, 0.999).T
    cells, is_top = (x * 32).astype(int) * 32 + (y * 32).astype(int), z > 0.85
    top_cell_count, total_cell_count = (
        np.count_nonzero(np.bincount(indices, minlength=1)) for indices in (cells[is_top], cells)
    )
    return (
        (xyz[~is_top], rgb[~is_top]) if top_cell_count > 0.5 * total_cell_count and is_top.mean() < 0.6 else (xyz, rgb)
    )


def _project_to_pixels(
    xyz: Array, corners: Array, size: tuple[int, int], azimuth_deg: float, view: _ViewPreset
) -> tuple[Array, Array]:
    """Return the pixel x, y and depth of `xyz` and of `corners`, in an orthographic view that fits `xyz`."""
    elevation_deg, crop_percent, _ = view
    (width, height), cos, sin = size, np.cos(np.radians(elevation_deg)), np.sin(np.radians(elevation_deg))
    to_camera = np.array([[1, 0, 0], [0, -sin, -cos], [0, cos, -sin]]) @ make_yaw_rotation(np.radians(azimuth_deg))
    camera_xyz = transform_points(xyz, to_camera)
    low, high = np.percentile(camera_xyz[:: len(camera_xyz) // 200_000 + 1], (crop_percent, 100 - crop_percent), axis=0)
    scale = 0.92 * (np.array(size) / np.maximum(high - low, 1e-9)[:2]).min()
    centre, offset = (low + high) / 2, (width / 2, height / 2, 0)
    return (camera_xyz - centre) * scale + offset, (corners @ to_camera.T - centre) * scale + offset


def rasterize_points(projected_xyz: Array, rgb: Array, size: tuple[int, int], splat_scale: float) -> Array:
    (width, height), (x, y, depth) = size, projected_xyz.T
    rows = np.flatnonzero((x >= 0) & (x < width) & (y >= 0) & (y < height))
    # Depth is in the high bits and the point index in the low bits, so the minimum key is the nearest point.
    keys = (depth[rows] * 16).clip(-(2**30), 2**30).astype(np.int64) << 32 | rows
    z_buffer = np.full(size[::-1], _EMPTY_PIXEL)
    np.minimum.at(z_buffer.reshape(-1), y[rows].astype(int) * width + x[rows].astype(int), keys)
    for _ in range(int(np.clip(np.ceil(splat_scale * _estimate_spacing_px(z_buffer != _EMPTY_PIXEL)), 2, 11)) - 1):
        z_buffer[1:] = np.minimum(z_buffer[1:], z_buffer[:-1])
        z_buffer[:, 1:] = np.minimum(z_buffer[:, 1:], z_buffer[:, :-1])
    is_drawn = z_buffer != _EMPTY_PIXEL
    colours = (
        rgb.take(z_buffer & 0xFFFFFFFF, axis=0, mode="clip")
        * _compute_shading((z_buffer >> 32) / 16, is_drawn)[..., None]
    )
    return np.where(is_drawn[..., None], colours, BACKGROUND_COLOUR).astype(np.uint8)


def _estimate_spacing_px(is_drawn: Array) -> float:
    """Estimate the distance in pixels between neighbouring points."""
    blocks = is_drawn[: len(is_drawn) // 16 * 16, : is_drawn.shape[1] // 16 * 16].reshape(
        len(is_drawn) // 16, 16, -1, 16
    )
    counts = blocks.sum(axis=(1, 3))
    weighted_mean_count = np.square(counts).sum() / max(counts.sum(), 1)
    return float(16 / np.sqrt(max(weighted_mean_count, 1)))


def _compute_shading(depth: Array, is_drawn: Array) -> Array:
    """Return eye-dome lighting factors: pixels behind a depth edge are darker, which shows shape without normals."""
    depth_excess = sum(
        (depth - np.roll(depth, step, axis)).clip(0, 40) * is_drawn for step in (-2, 2) for axis in (0, 1)
    )
    shade: Array = 0.5 + 0.5 * np.exp(-np.asarray(depth_excess) / 25)
    return shade


def _draw_boxes(scene: Image.Image, projected_corners: Array, colours: list[Colour]) -> None:
    """Draw each instance's box in its colour, over the points. Those with higher scores are on top."""
    draw, boxes = ImageDraw.Draw(scene), projected_corners[:, :2].reshape(-1, 8, 2)
    is_visible = ((boxes.max(axis=1) >= 0) & (boxes.min(axis=1) < scene.size)).all(axis=1)
    for i in np.flatnonzero(is_visible)[::-1]:
        draw.line(boxes[i, BOX_PATH].ravel().tolist(), tuple(colours[i]))


def draw_legend(image: Image.Image, title: str, entries: list[LegendEntry]) -> None:
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(16)
    left = image.width - LEGEND_WIDTH_PX + 12
    right = image.width - 20
    max_rows = image.height // LEGEND_ROW_HEIGHT_PX - 3
    if len(entries) > max_rows:
        entries = [*entries[: max_rows - 1], LegendEntry(None, f"and {len(entries) - max_rows + 1:,} more", "")]
    draw.text((left, 20), title[:28], SECONDARY_TEXT_COLOUR, font)
    for row, (colour, name, value) in enumerate(entries, 2):
        if colour:
            draw.rounded_rectangle(
                (left, row * LEGEND_ROW_HEIGHT_PX + 2, left + 15, row * LEGEND_ROW_HEIGHT_PX + 17), 3, tuple(colour)
            )
        draw.text(
            (left + 24 * bool(colour), row * LEGEND_ROW_HEIGHT_PX), " ".join(name.split())[:20], TEXT_COLOUR, font
        )
        draw.text((right, row * LEGEND_ROW_HEIGHT_PX), value, SECONDARY_TEXT_COLOUR, font, "ra")
