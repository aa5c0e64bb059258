"""The up-axis network's inputs: geometric features of sampled points, in one box frame per candidate axis."""

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.sampling import find_nearest_neighbours
from pointserve_partseg.preprocessing.sampling import sample_farthest_indices

DIRECTIONS = ("x", "-x", "y", "-y", "z", "-z")
POINT_COUNT, CENTRE_COUNT, NEIGHBOUR_COUNT = 448, 192, 10
VOXEL_SIZE = 0.04  # in the unit ball
FEATURE_COUNT = 21
YAW_COUNT = 32  # per 90°
_ANGLES = np.arange(2 * YAW_COUNT) * np.pi / 2 / YAW_COUNT
# (axis, yaw, 3): unit vectors perpendicular to each axis.
_HORIZONTAL_DIRECTIONS = np.stack(
    [np.roll([np.cos(_ANGLES), np.sin(_ANGLES), 0 * _ANGLES], axis + 1, axis=0).T for axis in range(3)]
).astype(np.float32)
_AXES = np.arange(3)


def build_inputs(xyz: Array) -> dict[str, Array]:
    """Return `features`, (axis, feature, centre), and `flipped`, which is 1 where a frame reverses its axis."""
    points = xyz[sample_farthest_indices(xyz, min(POINT_COUNT, len(xyz)))]
    frames, box_centres, half_extents = _fit_axis_boxes(points)
    centres = np.resize(points, (CENTRE_COUNT, 3))
    offsets = points[find_nearest_neighbours(centres, points, NEIGHBOUR_COUNT)[0]] - centres[:, None]
    radii = np.linalg.norm(half_extents, axis=1)[:, None, None] + np.float32(1e-6)

    box_xyz = frames @ centres.T - box_centres[..., None]
    # Asymmetry: the distance to the nearest point from each centre's reflection in the box's three mid-planes.
    reflections = centres - 2 * box_xyz[..., None] * frames[:, :, None]
    asymmetry = np.sqrt(find_nearest_neighbours(reflections.reshape(-1, 3), points, 1)[1]).reshape(box_xyz.shape)
    # The neighbours' mean offset indicates an edge, and their covariance the surface's orientation.
    local_offsets = (frames @ offsets.transpose(2, 1, 0).reshape(3, -1)).reshape(3, 3, NEIGHBOUR_COUNT, CENTRE_COUNT)
    local_offsets /= np.sqrt(np.square(offsets).sum(axis=(1, 2)) / NEIGHBOUR_COUNT) + np.float32(1e-6)
    mean_offset = local_offsets.mean(axis=2)
    local_offsets -= mean_offset[:, :, None]
    variance, covariance = (
        np.einsum("aink,aink->aik", local_offsets, other)
        for other in (local_offsets, np.roll(local_offsets, 1, axis=1))
    )
    inset = (half_extents[..., None] - np.abs(box_xyz)) / radii
    features = [2 * box_xyz / radii, box_xyz / (half_extents[..., None] + 0.02 * radii), np.exp(-25 * inset)]
    features += [
        np.tanh(5 * asymmetry / radii),
        2 * mean_offset,
        3 * variance / NEIGHBOUR_COUNT,
        4 * covariance / NEIGHBOUR_COUNT,
    ]
    flipped = frames[_AXES, 2, _AXES] < 0
    return {"features": np.concatenate(features, axis=1, dtype=np.float32), "flipped": flipped.astype(np.float32)}


def _fit_axis_boxes(points: Array) -> tuple[Array, Array, Array]:
    """Return the frame, centre and half extents of the minimum-area box around each axis.

    A frame's rows are the long side, the short side and the axis. Each points towards the centroid, so the frames
    are invariant to permutation and reflection of the input axes.
    """
    projections = _HORIZONTAL_DIRECTIONS @ points.T
    extents = projections.max(axis=2) - projections.min(axis=2)
    widths, depths = extents[:, :YAW_COUNT], extents[:, YAW_COUNT:]
    best_yaw = (widths * depths).argmin(axis=1)
    long_yaw = best_yaw + YAW_COUNT * (depths > widths)[_AXES, best_yaw]
    short_yaw = (long_yaw + YAW_COUNT) % (2 * YAW_COUNT)
    frames = np.stack(
        [
            _HORIZONTAL_DIRECTIONS[_AXES, long_yaw],
            _HORIZONTAL_DIRECTIONS[_AXES, short_yaw],
            np.eye(3, dtype=np.float32),
        ],
        axis=1,
    )
    box_xyz = frames @ points.T
    low, high = box_xyz.min(axis=2), box_xyz.max(axis=2)
    signs = np.where(box_xyz.mean(axis=2) < (low + high) / 2, np.float32(-1), np.float32(1))
    return frames * signs[..., None], signs * (low + high) / 2, (high - low) / 2
