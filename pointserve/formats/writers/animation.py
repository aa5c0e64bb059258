"""A stream's results as a GIF, from a camera that follows the sensor. Only one frame is in memory at a time."""

from typing import Any, BinaryIO

import numpy as np
from PIL import GifImagePlugin, Image, ImageDraw, ImageFont

from pointserve.cloud import Array, Cloud
from pointserve.formats.writers import png
from pointserve.formats.writers.colour_map import LegendEntry, get_class_colours
from pointserve.geometry.transforms import METRES_PER_UNIT, TO_Z_UP, make_yaw_rotation
from pointserve.models.card import Card
from pointserve.models.palette import UNLABELLED_COLOUR, make_palette
from pointserve.result import Result

SIZE_PX = (1000, 600)
VIEW_WIDTH_M, AZIMUTH_DEG, ELEVATION_DEG = 64.0, 20.0, 50.0
MOVING_COLOUR = (255, 255, 255)
TRACK_COLOUR_COUNT = 24
MIN_DURATION_MS, DEFAULT_DURATION_MS, MAX_DURATION_MS = 20, 100, 1000  # browsers slow down shorter frames


class AnimationWriter:
    """Points have their class's colour, or white if they move. A track has a box and a velocity line."""

    def __init__(self, file: BinaryIO, size: tuple[int, int] = SIZE_PX) -> None:
        self._file, self._size, self.frame_count = file, size, 0
        self._scene_size = size[0] - png.LEGEND_WIDTH_PX, size[1]
        self._pending: tuple[Image.Image, float] | None = None  # its duration is known once the next frame arrives
        self._seen_classes: dict[str, LegendEntry] = {}  # so that the legend's rows do not move

    def add_frame(self, result: Result, card: Card, cloud: Cloud, timestamp: float) -> None:
        image = self._render_frame(result, card, cloud).quantize(128, Image.Quantize.FASTOCTREE)
        if self._pending:
            self._write_image(self._pending[0], 1000 * (timestamp - self._pending[1]))
        else:
            self._file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0})[0])
        self._pending, self.frame_count = (image, timestamp), self.frame_count + 1

    def finish(self) -> None:
        if self._pending:
            self._write_image(self._pending[0], DEFAULT_DURATION_MS)
            self._file.write(b";")

    def _write_image(self, image: Image.Image, duration_ms: float) -> None:
        duration_ms = round(min(max(duration_ms, MIN_DURATION_MS), MAX_DURATION_MS), -1)
        self._file.writelines(GifImagePlugin.getdata(image, duration=duration_ms, include_color_table=True))

    def _render_frame(self, result: Result, card: Card, cloud: Cloud) -> Image.Image:
        colours, is_finite = get_class_colours(result, card), np.isfinite(cloud.xyz).all(axis=1)
        rgb = np.array([*colours, UNLABELLED_COLOUR], np.uint8)[result.labels]
        if "moving" in result.arrays:
            rgb[result.moving] = MOVING_COLOUR
            self._seen_classes.setdefault("", LegendEntry(MOVING_COLOUR, "moving", ""))
        for label in np.unique(result.labels[result.labels >= 0]):
            self._seen_classes.setdefault(name := result.classes[label], LegendEntry(colours[label], name, ""))
        camera = self._compute_camera(result.details.get("settings", {}), cloud.xyz[is_finite])
        pixels = _project_points(cloud.xyz[is_finite], camera)
        scene = Image.fromarray(png.rasterize_points(pixels, rgb[is_finite], self._scene_size, splat_scale=0))
        _draw_tracks(scene, result, camera)
        image = Image.new("RGB", self._size, png.BACKGROUND_COLOUR)
        image.paste(scene)
        png.draw_legend(image, result.model, list(self._seen_classes.values()))
        return image

    def _compute_camera(self, settings: dict[str, Any], xyz: Array) -> Array:
        """Return the 3×4 matrix from the cloud's coordinates to pixel x, y and depth."""
        extrinsics, cos, sin = settings.get("extrinsics"), *(f(np.radians(ELEVATION_DEG)) for f in (np.cos, np.sin))
        to_z_up = np.reshape(extrinsics[:12], (3, 4))[:, :3] if extrinsics else TO_Z_UP[settings.get("up") or "z"]
        to_camera = np.array([[1, 0, 0], [0, -sin, -cos], [0, cos, -sin]]) @ make_yaw_rotation(np.radians(AZIMUTH_DEG))
        matrix = to_camera @ to_z_up * _get_metres_per_unit(settings) * self._scene_size[0] / VIEW_WIDTH_M
        centre = np.median(xyz, axis=0) if settings.get("frame") == "world" else np.zeros(3)
        return np.column_stack([matrix, np.array([*self._scene_size, 0]) / 2 - matrix @ centre])


def _get_metres_per_unit(settings: dict[str, Any]) -> float:
    return METRES_PER_UNIT.get(settings.get("units") or "m", 1.0)


def _project_points(xyz: Array, camera: Array) -> Array:
    pixels: Array = (xyz @ camera[:, :3].T + camera[:, 3]).clip(-1e6, 1e6)
    return pixels


def _draw_tracks(scene: Image.Image, result: Result, camera: Array) -> None:
    instances = result.details.get("instances") or []
    draw, font, palette = ImageDraw.Draw(scene), ImageFont.load_default(13), make_palette(TRACK_COLOUR_COUNT)
    boxes = _project_points(png.compute_box_corners(instances), camera)[:, :2].reshape(-1, 8, 2)
    for instance, corners in zip(instances, boxes, strict=True):
        draw.line(corners[png.BOX_PATH].ravel().tolist(), tuple(palette[instance["id"] % TRACK_COLOUR_COUNT]))
        if instance.get("moving") and (velocity := instance.get("velocity")):
            step = np.array(velocity) / _get_metres_per_unit(result.details.get("settings", {}))
            line = _project_points(instance["box"]["centre"] + np.outer([0, 1], step), camera)[:, :2]
            draw.line(line.ravel().tolist(), png.TEXT_COLOUR, 2)
            position = corners[:, 0].mean(), corners[:, 1].min() - 3
            draw.text(
                position,
                f"{np.linalg.norm(velocity):.1f} m/s",
                png.TEXT_COLOUR,
                font,
                "md",
                stroke_width=2,
                stroke_fill=png.BACKGROUND_COLOUR,
            )
