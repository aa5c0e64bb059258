"""Decoding a clip's images to greyscale frames of a working size, and validating its intrinsics."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from pointserve.cloud import Array
from pointserve.errors import InvalidInput, TooLarge
from pointserve.runtime.compute_pool import ComputePool
from pointserve_placerec.visual_odometry.limits import MAX_IMAGE_PIXELS, check_frame_count, check_frame_size

IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP")
WORKING_PIXELS = 600_000
FIELD_OF_VIEW_RANGE_DEG = (10, 150)  # across the longer side


class PinholeCamera(NamedTuple):
    """Rays have x to the right, y down and z = 1."""

    focal: Array
    centre: Array

    def unproject_pixels(self, pixels: Array) -> Array:
        return np.column_stack([(pixels - self.centre) / self.focal, np.ones(len(pixels))])

    def project_rays(self, rays: Array) -> Array:
        return np.asarray(rays[:, :2] / rays[:, 2:] * self.focal + self.centre)

    @property
    def pixel_angle(self) -> float:
        """The angular size of one pixel, in radians."""
        return float(1 / self.focal.mean())


def read_frames(
    images: Sequence[bytes], intrinsics: Sequence[float], pool: ComputePool
) -> tuple[list[Array], PinholeCamera]:
    """Return the frames and their rescaled camera. Every header is validated before any pixel is decoded."""
    check_frame_count(len(images))
    sizes = [_read_image_size(image, image_number) for image_number, image in enumerate(images, 1)]
    width, height = sizes[0]
    for image_number, size in enumerate(sizes, 1):
        if size != sizes[0]:
            raise InvalidInput(
                f"image {image_number} is {size[0]}×{size[1]} pixels and the first is {width}×{height}; "
                "send frames of one size, from one camera"
            )
    check_frame_size(width, height, len(images))
    camera = _make_camera(intrinsics, width, height)
    scale = min(1.0, math.sqrt(WORKING_PIXELS / (width * height)))
    working_size = round(width * scale), round(height * scale)
    frames = pool.map(lambda i: _decode_image(images[i], i + 1, working_size), range(len(images)))
    if any(frame.dtype != np.uint8 for frame in frames):
        # The range may be 10, 12 or 16 bits, or 0 to 1. One gain per clip keeps brightness constant for KLT.
        gain = 255 / (float(np.percentile([frame[::8, ::8] for frame in frames], 99.9)) or 1)
        frames = [cv2.convertScaleAbs(frame, alpha=gain) for frame in frames]
    # Without local contrast equalization, corners concentrate in the sunlit regions.
    frames = pool.map(lambda frame: cv2.createCLAHE(3, (8, 3)).apply(frame), frames)
    ratio = np.divide(working_size, (width, height))
    return frames, PinholeCamera(camera.focal * ratio, (camera.centre + 0.5) * ratio - 0.5)


def _make_camera(intrinsics: Sequence[float], width: int, height: int) -> PinholeCamera:
    values = np.array(intrinsics, float)
    fx, fy, cx, cy = values
    field_of_view_deg = math.degrees(2 * math.atan2(max(width, height) / 2, fx))
    min_deg, max_deg = FIELD_OF_VIEW_RANGE_DEG
    if not min_deg <= field_of_view_deg <= max_deg:
        reason = f"a field of view of {field_of_view_deg:.0f}°, outside {min_deg}° to {max_deg}°"
    elif not fx / 2 <= fy <= fx * 2:
        reason = "focal lengths that differ more than twofold"
    elif not (0.15 * width < cx < 0.85 * width and 0 < cy < height):
        reason = "a principal point far from the image centre"
    else:
        return PinholeCamera(values[:2], values[2:])
    raise InvalidInput(
        f"intrinsics {fx:g},{fy:g},{cx:g},{cy:g} give {reason}; "
        f"send fx,fy,cx,cy in pixels of these {width}×{height} images"
    )


def _make_unreadable_error(image_number: int, reason: str) -> InvalidInput:
    return InvalidInput(
        f"image {image_number} is unreadable: {reason}; send complete JPEG, PNG, BMP, PGM, TIFF or WebP files"
    )


def _read_image_size(image: bytes, image_number: int) -> tuple[int, int]:
    try:
        return Image.open(io.BytesIO(image), formats=IMAGE_FORMATS).size
    except Image.DecompressionBombError:
        raise TooLarge(
            f"image {image_number} has more than {MAX_IMAGE_PIXELS:,} pixels, the limit; scale it down"
        ) from None
    except Exception:  # Pillow's parsers raise many exception types
        raise _make_unreadable_error(image_number, "its header is not recognised") from None


def _decode_image(image: bytes, image_number: int, size: tuple[int, int]) -> Array:
    try:
        file = Image.open(io.BytesIO(image), formats=IMAGE_FORMATS)
        file.draft("L", size)  # lets a JPEG decode in greyscale and at a reduced size
        grey = np.asarray(file if file.mode[0] in "IF" else file.convert("L"))
    except Exception:
        raise _make_unreadable_error(image_number, "it is truncated or damaged") from None
    if grey.dtype != np.uint8:
        grey = np.nan_to_num(grey.astype(np.float32), posinf=0, neginf=0)
    return cv2.resize(grey, size, interpolation=cv2.INTER_AREA)
