"""A splat renderer that also reports each point's pixel and visibility. It needs no display and no GPU."""

from typing import NamedTuple

import cv2
import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.transforms import compute_bounds
from pointserve.runtime.jit import jit
from pointserve_partseg.partslip.rendering.surface import Surface

IMAGE_SIZE_PX, OBJECT_SIZE_PX = 448, 422  # the image's side, and the object's longer side in it
CAMERA_DISTANCE = 3.5
# (elevation, azimuth). The set of side views is invariant to 90° rotations of the object.
CAMERA_ANGLES_DEG = (
    *((10, azimuth) for azimuth in (0, 90, 180, 270)),
    *((elevation, azimuth) for elevation in (35, -25) for azimuth in (45, 135, 225, 315)),
    *((70, azimuth) for azimuth in (0, 180)),
)
# In camera axes, towards a light above, behind and to the left of the camera.
LIGHT_DIRECTION = np.array([-0.3, -0.5, -1], np.float32) / np.float32(np.sqrt(1.34))
BACKGROUND_VALUE = 255  # no object pixel reaches it
FAR_DEPTH = 9.0
VISIBILITY_TOLERANCE = 0.012  # a point at most this far behind the depth buffer is visible


class RenderedView(NamedTuple):
    image: Array  # (IMAGE_SIZE_PX, IMAGE_SIZE_PX, 3) uint8
    pixels: Array  # (N, 2) int16: each point's column and row
    is_visible: Array


def compute_splat_radii(surface: Surface) -> Array:
    """Return radii that close the gaps between points, from the local spacing clipped to twice its median."""
    spacing = surface.distances[:, 6]
    median_spacing = float(np.median(spacing[::7]))
    radii: Array = np.clip((spacing.clip(0, 2 * median_spacing) + median_spacing) / 2, 0.004, 0.12)
    return radii


def compute_camera_axes(angles_deg: tuple[int, int]) -> Array:
    """Return the rows right, down and forward for `angles_deg`, (elevation, azimuth)."""
    (sin_elevation, sin_azimuth), (cos_elevation, cos_azimuth) = (
        np.sin(np.radians(angles_deg)),
        np.cos(np.radians(angles_deg)),
    )
    right, forward = (
        np.array([cos_azimuth, sin_azimuth, 0]),
        -np.array([cos_elevation * sin_azimuth, -cos_elevation * cos_azimuth, sin_elevation]),
    )
    return np.array([right, np.cross(forward, right), forward], np.float32)


def render_view(surface: Surface, radii: Array, angles_deg: tuple[int, int]) -> RenderedView:
    axes = compute_camera_axes(angles_deg)
    splats = _project_splats(surface.xyz, surface.normals, radii, axes)
    low, high = compute_bounds(splats[:, :2])
    # The minimum extent limits the zoom on a thin object that is viewed along its length.
    focal_length_px = OBJECT_SIZE_PX / max(float((high - low).max()), 0.55 / CAMERA_DISTANCE)
    depths, point_indices, pixels = _rasterize_splats(splats, focal_length_px, (low + high) / 2)
    image = cv2.medianBlur(_draw_image(depths, point_indices, splats, surface.rgb), 5)  # removes speckle
    nearest_depths = depths.take(pixels[:, 1].astype(np.int32) * IMAGE_SIZE_PX + pixels[:, 0])
    return RenderedView(image, pixels, splats[:, 2] < nearest_depths + VISIBILITY_TOLERANCE)


@jit
def _project_splats(xyz: Array, normals: Array, radii: Array, axes: Array) -> Array:
    """Return (N, 7) at a focal length of 1: column, row, depth, radius, two depth gradients and brightness."""
    splats, p, n = np.empty((len(xyz), 7), np.float32), np.empty(3, np.float32), np.empty(3, np.float32)
    for i in range(len(xyz)):
        for k in range(3):
            p[k] = axes[k, 0] * xyz[i, 0] + axes[k, 1] * xyz[i, 1] + axes[k, 2] * xyz[i, 2]
            n[k] = axes[k, 0] * normals[i, 0] + axes[k, 1] * normals[i, 1] + axes[k, 2] * normals[i, 2]
        depth = p[2] + CAMERA_DISTANCE
        facing = (n[0] * p[0] + n[1] * p[1]) / depth + n[2]
        sign = -1.0 if facing > 0 else 1.0
        gradient_scale = sign * depth / max(abs(facing), 0.25)
        splats[i, 0], splats[i, 1], splats[i, 2], splats[i, 3] = p[0] / depth, p[1] / depth, depth, radii[i] / depth
        splats[i, 4], splats[i, 5] = n[0] * gradient_scale, n[1] * gradient_scale
        splats[i, 6] = 0.35 + 0.65 * max(
            sign * (n[0] * LIGHT_DIRECTION[0] + n[1] * LIGHT_DIRECTION[1] + n[2] * LIGHT_DIRECTION[2]), 0
        )
    return splats


@jit
def _rasterize_splats(splats: Array, focal_length_px: float, centre: Array) -> tuple[Array, Array, Array]:
    """Return the depth buffer, each pixel's point index or -1, and each point's pixel.

    A splat is a disc in its tangent plane, whose depth grows towards the rim so that the nearest centre wins a pixel.
    Depth and point index are packed in one integer, so that the depth test is a minimum, which vectorizes.
    """
    far_bits, zoom, middle = (
        np.float32(FAR_DEPTH).view(np.int32),
        np.float32(focal_length_px),
        np.float32(IMAGE_SIZE_PX / 2),
    )
    z_buffer, pixels = (
        np.full((IMAGE_SIZE_PX, IMAGE_SIZE_PX), np.int64(far_bits) << 32 | 0xFFFFFFFF),
        np.empty((len(splats), 2), np.int16),
    )
    for i in range(len(splats)):
        x, y = middle + (splats[i, 0] - centre[0]) * zoom, middle + (splats[i, 1] - centre[1]) * zoom
        depth, radius, gradient_x, gradient_y = (
            splats[i, 2],
            splats[i, 3] * zoom,
            splats[i, 4] / zoom,
            splats[i, 5] / zoom,
        )
        scale, radius_squared, pixels[i, 0], pixels[i, 1] = zoom / depth, radius * radius, x, y
        curvature = np.float32(0.25) / (radius * scale)
        left, right = max(int(x - radius + 0.5), 0), min(int(x + radius + 0.5), IMAGE_SIZE_PX)
        for row in range(max(int(y - radius + 0.5), 0), min(int(y + radius + 0.5), IMAGE_SIZE_PX)):
            dy, scanline = np.float32(row + 0.5) - y, z_buffer[row, left:right]
            for k in range(len(scanline)):
                dx = np.float32(left + k) + np.float32(0.5) - x
                dz = gradient_x * dx + gradient_y * dy
                distance_squared = dx * dx + dy * dy + dz * dz * scale * scale
                pixel_depth = np.float32(
                    depth + dz + curvature * distance_squared
                    if distance_squared < radius_squared
                    else np.float32(2 * FAR_DEPTH)
                )
                scanline[k] = min(scanline[k], np.int64(pixel_depth.view(np.int32)) << 32 | i)
    return (z_buffer >> 32).astype(np.int32).view(np.float32), z_buffer.astype(np.int32), pixels


@jit
def _draw_image(depths: Array, point_indices: Array, splats: Array, rgb: Array) -> Array:
    """Shade each pixel, darkening those just behind a depth edge to outline parts of the same colour."""
    image = np.full((IMAGE_SIZE_PX, IMAGE_SIZE_PX, 3), BACKGROUND_VALUE, np.uint8)
    for row in range(3, IMAGE_SIZE_PX - 3):
        for column in range(3, IMAGE_SIZE_PX - 3):
            i = point_indices[row, column]
            if i >= 0:
                horizontal_sum = depths[row, column - 3] + depths[row, column + 3]
                min_sum = min(horizontal_sum, depths[row - 3, column] + depths[row + 3, column])
                light = splats[i, 6] * (1 - min(max(2 * depths[row, column] - min_sum - 0.012, 0) * 8, 0.4))
                for k in range(3):
                    image[row, column, k] = (51 + rgb[i, k] * (260 - 80 * rgb[i, k])) * light  # brightens dark colours
    return image
