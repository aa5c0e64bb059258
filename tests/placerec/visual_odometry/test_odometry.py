import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.spatial import cKDTree

from pointserve.errors import Cancelled, InvalidInput, TooLarge
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation, transform_points
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_placerec.mapping.sequences import open_sequence
from pointserve_placerec.visual_odometry import synthetic
from pointserve_placerec.visual_odometry.odometry import reconstruct_clip


@pytest.fixture(scope="module")
def clip():
    return synthetic.generate_clip()


def run_odometry(clip, poses=None, thread_count=1, **overrides):
    clip = clip._replace(**overrides)
    return reconstruct_clip(
        clip.images, clip.intrinsics, clip.camera_height, poses, RequestContext(), ComputePool(thread_count)
    )


def decode_frames(clip):
    return [np.asarray(Image.open(io.BytesIO(image))) for image in clip.images]


def encode_image(array, image_format):
    file = io.BytesIO()
    Image.fromarray(array).save(file, image_format)
    return file.getvalue()


def assert_poses_match(result, poses, tolerance_m=0.15):
    expected = np.linalg.inv(poses[-1]) @ poses
    np.testing.assert_allclose(result.poses[:, :3, 3], expected[:, :3, 3], atol=tolerance_m)
    np.testing.assert_allclose(result.poses[:, :3, :3], expected[:, :3, :3], atol=0.01)


def test_reconstruction_matches_scene_and_trajectory(clip):
    result = run_odometry(clip)
    assert_poses_match(result, clip.poses)
    distances, _ = cKDTree(synthetic.generate_scene()).query(transform_points(result.points, clip.poses[-1]))
    assert len(distances) > 1000 and np.mean(distances < 0.4) > 0.9
    assert result.warnings == ()


def test_reconstruction_is_independent_of_thread_count(clip):
    np.testing.assert_array_equal(run_odometry(clip).points, run_odometry(clip, thread_count=2).points)


def test_poses_in_any_frame_override_camera_height(clip):
    world_poses = make_rigid_transform(make_yaw_rotation(2)[[2, 0, 1]], np.array([5e5, 5e6, 100])) @ clip.poses
    assert_poses_match(run_odometry(clip, world_poses, camera_height=3.0), clip.poses, 0.05)


@pytest.mark.parametrize(("yaw", "step"), [(np.pi / 2, 0.5), (np.pi, 0.5), (0, -0.5), (0, 0.1)])
def test_odometry_handles_any_direction_and_slow_motion(yaw, step):
    clip = synthetic.render_clip(
        np.array([make_rigid_transform(make_yaw_rotation(yaw), np.array([10 + i * step, 0, 0.8])) for i in range(10)])
    )
    assert_poses_match(run_odometry(clip), clip.poses)


def test_repeated_frames_get_same_pose(clip):
    order = [0, 0, 1, 2, 3, 4, 4, 4, 4, 5, 6, 7, 8, 9, 9, 9]
    assert_poses_match(run_odometry(clip, images=[clip.images[i] for i in order]), clip.poses[order])


def test_pure_rotation_preserves_scale():
    waypoints = [(0, 0), (1, 0), (2, 0), (3, 0), (3, 0.1), (3, 0.2), (4, 0.2), (5, 0.2), (6, 0.2)]
    clip = synthetic.render_clip(
        np.array([make_rigid_transform(make_yaw_rotation(yaw), np.array([x, 0, 1.6])) for x, yaw in waypoints])
    )
    assert_poses_match(run_odometry(clip, clip.poses), clip.poses)


def test_odometry_handles_trailing_pure_rotation():
    waypoints = [
        *((x, 0) for x in range(6)),
        *((5, 0.09 * i * sign) for sign in (1, -1) * 2 for i in (1, 2, 3, 2, 1, 0)),
    ]
    clip = synthetic.render_clip(
        np.array([make_rigid_transform(make_yaw_rotation(yaw), np.array([x, 0, 1.6])) for x, yaw in waypoints])
    )
    assert_poses_match(run_odometry(clip), clip.poses)


def test_frames_before_rotation_that_loses_all_tracks_are_dropped():
    waypoints = [
        *((0.3 * i, 0) for i in range(4)),
        *((0.9, i / 10) for i in range(1, 32)),
        *((-i, 3.1) for i in range(6)),
    ]
    clip = synthetic.render_clip(
        np.array([make_rigid_transform(make_yaw_rotation(yaw), np.array([x, 0, 1.6])) for x, yaw in waypoints])
    )
    result = run_odometry(clip)
    assert_poses_match(result, clip.poses[3:])
    assert "images 3 and 4" in result.warnings[0]


def test_frames_before_tracking_loss_are_dropped_with_warning(clip):
    result = run_odometry(clip, images=[*synthetic.generate_clip(3, seed=1).images, *clip.images])
    assert_poses_match(result, clip.poses)
    assert "images 3 and 4" in result.warnings[0]


@pytest.mark.parametrize(
    "convert",
    [
        lambda grey: encode_image(np.dstack([grey] * 3), "PPM"),
        lambda grey: encode_image(grey / np.float32(255), "TIFF"),
        lambda grey: encode_image(grey.astype(np.uint16) * 16, "PNG"),
        lambda grey: encode_image(np.dstack([grey] * 4), "PNG"),
    ],
    ids=["colour", "floats", "12 bits", "alpha"],
)
def test_odometry_accepts_pixel_formats(clip, convert):
    assert_poses_match(run_odometry(clip, images=[convert(grey) for grey in decode_frames(clip)]), clip.poses)


def test_large_images_are_scaled_down_with_their_intrinsics(clip):
    images = [encode_image(cv2.resize(grey, None, fx=5, fy=5), "JPEG") for grey in decode_frames(clip)]
    intrinsics = np.multiply(clip.intrinsics, 5) + np.array([0, 0, 2, 2])
    assert_poses_match(run_odometry(clip, images=images, intrinsics=intrinsics), clip.poses)


def make_png_header(width, height):
    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return (
        b"\x89PNG\r\n\x1a\n"
        + encode_chunk(b"IHDR" + struct.pack(">II5B", width, height, 8, 0, 0, 0, 0))
        + encode_chunk(b"IDAT")
    )


def render_pure_rotation():
    return synthetic.render_clip(
        np.array([make_rigid_transform(make_yaw_rotation(i / 20), np.array([0, 0, 1.6])) for i in range(6)])
    ).images


def mask_road(clip):
    return [encode_image(np.vstack([grey[:150], np.zeros_like(grey[150:])]), "PPM") for grey in decode_frames(clip)]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("images", "error_type", "message"),
    [
        (lambda c: [], InvalidInput, "too few frames: got 0"),
        (lambda c: c.images[:4], InvalidInput, "too few frames: got 4"),
        (lambda c: [b""] * 201, TooLarge, "too many frames: got 201"),
        (lambda c: c.images[:1] * 8, InvalidInput, "no motion"),
        (lambda c: render_pure_rotation(), InvalidInput, "only rotates"),
        (lambda c: [*c.images, b"not an image"], InvalidInput, "image 11 is unreadable"),
        (lambda c: [b"", *c.images], InvalidInput, "image 1 is unreadable"),
        (lambda c: [*c.images, c.images[0][:-2000]], InvalidInput, "image 11 .* truncated"),
        (
            lambda c: [*c.images, encode_image(decode_frames(c)[0], "PNG")[:-2000]],
            InvalidInput,
            "image 11 .* truncated",
        ),
        (lambda c: [*c.images, encode_image(decode_frames(c)[0][:200], "PPM")], InvalidInput, "image 11 is 640×200"),
        (lambda c: [encode_image(np.zeros((20, 20), np.uint8), "PPM")] * 5, InvalidInput, "20×20"),
        (lambda c: [encode_image(np.zeros((256, 640), np.uint8), "PPM")] * 5, InvalidInput, "texture"),
        (lambda c: [encode_image(np.full((256, 640), np.nan, np.float32), "TIFF")] * 5, InvalidInput, "texture"),
        (lambda c: [make_png_header(10_000, 10_000)] * 5, TooLarge, "10,000×10,000"),
        (lambda c: [make_png_header(60_000, 60_000)] * 5, TooLarge, "pixels"),
        (lambda c: [make_png_header(4000, 3000)] * 100, TooLarge, "100 images"),
        (mask_road, InvalidInput, "road"),
    ],
)
def test_invalid_images_are_rejected_with_cause(clip, images, error_type, message):
    with pytest.raises(error_type, match=message):
        run_odometry(clip, images=images(clip))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"intrinsics": (0, 0, 320, 128)}, "field of view"),
        ({"intrinsics": (-400, -400, 320, 128)}, "field of view"),
        ({"intrinsics": (0.6, 1.5, 0.5, 0.5)}, "field of view"),
        ({"intrinsics": (400, 4, 320, 128)}, "focal lengths"),
        ({"intrinsics": (1200, 1200, 960, 384)}, "principal point"),
        ({"camera_height": None}, "has no scale"),
        ({"camera_height": 165}, "metres"),
        ({"camera_height": -1}, "metres"),
        ({"poses": np.tile(np.eye(4), (9, 1, 1))}, "for 10 images"),
        ({"poses": np.tile(np.eye(4), (10, 1, 1))}, "poses show no motion"),
        ({"poses": np.random.default_rng(0).random((10, 3, 4))}, "inconsistent with the images"),
    ],
)
def test_implausible_options_are_rejected_with_cause(clip, overrides, message):
    with pytest.raises(InvalidInput, match=message):
        run_odometry(clip, **overrides)


def test_cancellation_stops_tracking(clip):
    context = RequestContext()
    context.is_cancelled = lambda: "track" in context.timings_ms
    with pytest.raises(Cancelled):
        reconstruct_clip(clip.images, clip.intrinsics, clip.camera_height, None, context, ComputePool())
    assert "adjust" not in context.timings_ms


@pytest.mark.parametrize(("name", "first_frame"), [("kitti00", 30), ("kitti00", 90), ("kitti01", 30), ("kitti04", 15)])
def test_road_plane_recovers_scale_of_real_clips(unpacked_set, name, first_frame):
    sequence = open_sequence(unpacked_set("drives") / name)
    frames = sequence.frames[first_frame : first_frame + 20]
    result = reconstruct_clip(
        [frame.path.read_bytes() for frame in frames], sequence.intrinsics, 1.65, None, RequestContext(), ComputePool(2)
    )
    poses = np.array([frame.pose for frame in frames])
    assert_poses_match(result, poses, 0.02 * np.linalg.norm(poses[0, :3, 3] - poses[-1, :3, 3]))
