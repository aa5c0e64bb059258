"""The limits on a clip's frame count and image size."""

from pointserve.cloud import check_image_count
from pointserve.errors import InvalidInput, TooLarge

MIN_FRAMES = 5
MIN_SIDE_PX = 96
MAX_IMAGE_PIXELS = 50_000_000
MAX_CLIP_PIXELS = 1_000_000_000  # 120 frames of 4K


def check_frame_count(frame_count: int) -> None:
    if frame_count < MIN_FRAMES:
        raise InvalidInput(f"too few frames: got {frame_count}; send at least {MIN_FRAMES}, and preferably about 20")
    check_image_count(frame_count)


def check_frame_size(width: int, height: int, frame_count: int) -> None:
    if min(width, height) < MIN_SIDE_PX:
        raise InvalidInput(f"the images are {width}×{height} pixels; send at least {MIN_SIDE_PX} on each side")
    if width * height > MAX_IMAGE_PIXELS or width * height * frame_count > MAX_CLIP_PIXELS:
        raise TooLarge(
            f"the clip has {frame_count} images of {width:,}×{height:,} pixels, and the limits are "
            f"{MAX_IMAGE_PIXELS:,} pixels an image and {MAX_CLIP_PIXELS:,} a clip; "
            "scale them down, with their intrinsics"
        )
