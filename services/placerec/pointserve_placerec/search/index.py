"""An in-memory index of a map's descriptors, with a coarse-to-fine search for candidate submaps."""

import math
import mmap
import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput
from pointserve.runtime.jit import jit
from pointserve_placerec.preprocessing.bev import rotate_xy
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.search.correlative_matching import SearchWindow, compute_score_gain, match_keypoints
from pointserve_placerec.search.descriptor import DESCRIPTOR_DTYPE, DESCRIPTOR_RADIUS_M, VECTOR_RANGES

_YAW_QUADRANTS = np.radians(np.arange(-45, 315, 3)).reshape(4, -1)
_VECTOR_OFFSET = DESCRIPTOR_DTYPE["grid"].itemsize
_YAW_OFFSET = DESCRIPTOR_DTYPE.itemsize - DESCRIPTOR_DTYPE["yaw"].itemsize


class CandidateLimits(NamedTuple):
    """The maximum submap count at each stage. Only the initial ranking by vector reads the entire map."""

    coarse: int  # coarse matching, with the query's walls aligned to the submap's
    fine: int  # fine matching, at nearly the same yaws
    all_yaws: int  # matching at every yaw
    verified: int  # registration, of those within MIN_SCORE_RATIO of the best score


# A camera's field of view is narrow, so its vector ranks poorly and more submaps are kept.
CANDIDATE_LIMITS = {"lidar": CandidateLimits(12288, 768, 64, 16), "visual": CandidateLimits(2**17, 4096, 192, 24)}
MIN_CANDIDATE_COUNT = 6
MIN_SCORE_RATIO, MIN_SECOND_YAW_RATIO = 0.6, 0.8  # of the best overall score, and of the submap's best
BYPASS_COUNT = 16  # the top submaps by vector skip to the last stage, in case their wall yaw is wrong
COARSE_WINDOW, FINE_WINDOW, ALL_YAWS_WINDOW = SearchWindow(16, 7, 2), SearchWindow(18, 9), SearchWindow(18, 12)
WIDE_WINDOW = SearchWindow(24, 24)  # replaces ALL_YAWS_WINDOW if the earlier stages were skipped
_YAW_OFFSETS_RAD = np.radians([0, -3, 3])


class Candidate(NamedTuple):
    id: str
    pose: Array  # 4×4
    initial_poses: Array  # (2, 3): the query's yaw, x and y at the best and second-best yaw; the second may be NaN


class DescriptorIndex:
    """The descriptors of one map under one descriptor digest. Searches may run concurrently with updates."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: dict[str, int] = {}
        self._ids: list[str] = []
        self._free_rows: list[int] = []
        self._table = _DescriptorTable.allocate_rows(64)

    def __len__(self) -> int:
        return len(self._rows)

    def put_submap(self, submap_id: str, pose: Array, descriptor: bytes) -> None:
        """Add or replace a submap. `pose` is 4×4."""
        content = np.frombuffer(descriptor, np.uint8)
        if len(content) != DESCRIPTOR_DTYPE.itemsize or not math.isfinite(content[_YAW_OFFSET:].view("<f4")[0]):
            raise InvalidInput("a submap's descriptor is damaged; run `pointserve map reindex`")
        with self._lock:
            if (row := self._rows.get(submap_id)) is None:
                row = self._rows[submap_id] = self._free_rows.pop() if self._free_rows else len(self._ids)
                self._ids[row : row + 1] = [submap_id]
            if row == len(self._table.is_live):
                self._table = self._table.double_capacity()
            grids, vectors, yaws, gains, poses, is_live = self._table
            grids[row], vectors[row] = content[:_VECTOR_OFFSET], content[_VECTOR_OFFSET:_YAW_OFFSET].view(np.int8)
            gains[row] = compute_score_gain(grids[row])
            yaws[row], poses[row], is_live[row] = content[_YAW_OFFSET:].view("<f4")[0], pose[:3], True

    def delete_submap(self, submap_id: str) -> None:
        with self._lock:
            if (row := self._rows.pop(submap_id, None)) is not None:
                self._table.is_live[row] = False
                self._free_rows.append(row)

    def get_submap_pose(self, submap_id: str) -> Array | None:
        with self._lock:
            row = self._rows.get(submap_id)
            return None if row is None else np.vstack([self._table.poses[row], (0, 0, 0, 1)])

    def find_submaps_within(self, position: Array, radius_m: float) -> tuple[list[str], Array]:
        """Return the ids and the (N, 3) positions of the submaps within `radius_m` of `position`."""
        with self._lock:
            positions, is_live = self._table.poses[: len(self._ids), :, 3], self._table.is_live[: len(self._ids)]
            offsets = positions - position
            rows = np.flatnonzero(is_live & (np.einsum("ij,ij->i", offsets, offsets) <= radius_m**2))
            return [self._ids[row] for row in rows], positions[rows]

    def rank_by_vector(self, query: Mapping[str, Array], options: LocateOptions, max_count: int) -> list[str]:
        """Return the best submap ids by vector similarity alone, as global descriptors are conventionally evaluated."""
        return [self._ids[row] for row in _rank_rows_by_vector(self._table, len(self._ids), query, options, max_count)]

    def find_candidates(self, query: Mapping[str, Array], options: LocateOptions) -> list[Candidate]:
        """Return candidates, best first.

        A concurrent update can at worst give a candidate wrong initial poses, which verification rejects.
        """
        with self._lock:
            table, count = self._table, len(self._ids)
        limits = CANDIDATE_LIMITS["visual" if query["sparse"][0] else "lidar"]
        keypoints = query["coarse_keypoints"].reshape(-1, 2)
        rows = _rank_rows_by_vector(table, count, query, options, limits.coarse)
        if not len(rows) or not len(keypoints):
            return []
        window = ALL_YAWS_WINDOW if len(rows) > limits.all_yaws else WIDE_WINDOW
        rows = _prune_rows(table, rows, keypoints, query["yaws"], limits)
        # Search each quadrant separately, so that a symmetric location gives a pose for both directions.
        matches = [
            match_keypoints(table.grids, rows, keypoints, query["yaws"][0] + quadrant, window)
            for quadrant in _YAW_QUADRANTS
        ]
        scores, poses = (np.stack(column, axis=1) for column in zip(*matches, strict=True))
        best, candidates = scores.max(axis=1) * table.gains[rows], []
        count = max(
            min(int((best > MIN_SCORE_RATIO * best.max()).sum()), limits.verified), options.top + 1, MIN_CANDIDATE_COUNT
        )
        with self._lock:
            for i in _select_top_k(best, count):
                if self._table.is_live[row := rows[i]]:
                    pose = self._table.poses[row]
                    initial_poses = _compute_initial_poses(scores[i], poses[i], float(table.yaws[row]))
                    candidates.append(Candidate(self._ids[row], np.vstack([pose, (0, 0, 0, 1)]), initial_poses))
        return candidates


class _DescriptorTable(NamedTuple):
    grids: Array
    vectors: Array
    yaws: Array
    gains: Array
    poses: Array
    is_live: Array

    @classmethod
    def allocate_rows(cls, row_count: int) -> "_DescriptorTable":
        """Use anonymous mappings: unwritten pages take no memory, and a replaced table is freed immediately."""
        dtypes = [
            *(DESCRIPTOR_DTYPE[name] for name in ("grid", "vector", "yaw")),
            *map(np.dtype, ("f4", "(3,4)f8", "?")),
        ]
        return cls(
            *(np.frombuffer(mmap.mmap(-1, row_count * dtype.itemsize, mmap.MAP_PRIVATE), dtype) for dtype in dtypes)
        )

    def double_capacity(self) -> "_DescriptorTable":
        larger = self.allocate_rows(2 * len(self.is_live))
        for old, new in zip(self, larger, strict=True):
            new[: len(old)] = old
        return larger


def _rank_rows_by_vector(
    table: _DescriptorTable, count: int, query: Mapping[str, Array], options: LocateOptions, max_count: int
) -> Array:
    is_allowed = table.is_live[:count].copy()
    if options.near:
        offsets = table.poses[:count, : len(options.near), 3] - options.near
        is_allowed = is_allowed & (
            np.einsum("ij,ij->i", offsets, offsets) < (options.radius + 2 * DESCRIPTOR_RADIUS_M) ** 2
        )
    if not len(rows := np.flatnonzero(is_allowed)):
        return rows
    mean_vector = table.vectors[: count : 1 + count // 512].mean(axis=0).round().astype(np.int16)
    centred_vectors = query["vectors"].reshape(-1, len(mean_vector)) - mean_vector
    scores = [
        [
            _compute_cosines(table.vectors, rows, mean_vector, vector, *bounds)
            for bounds in VECTOR_RANGES[options.descriptor]
        ]
        for vector in centred_vectors
    ]
    best: Array = rows[_select_top_k(np.sum(scores, axis=1).max(axis=0), max_count)]
    return best


def _prune_rows(table: _DescriptorTable, rows: Array, keypoints: Array, yaws: Array, limits: CandidateLimits) -> Array:
    """Reduce `rows`, which are ranked by vector, to `limits.all_yaws` by coarse and then fine matching."""
    bypassed, rows = np.split(rows, [BYPASS_COUNT])
    for max_count, stage_keypoints, stage_yaws, window in (
        (limits.fine, keypoints[::2], yaws, COARSE_WINDOW),
        (limits.all_yaws - BYPASS_COUNT, keypoints, (yaws[:, None] + _YAW_OFFSETS_RAD).ravel(), FINE_WINDOW),
    ):
        if len(rows) > max_count:
            rows = np.sort(rows)
            scores = match_keypoints(table.grids, rows, stage_keypoints, stage_yaws, window).scores
            rows = rows[_select_top_k(scores * table.gains[rows], max_count)]
    return np.append(bypassed, rows)


def _compute_initial_poses(scores: Array, poses: Array, wall_yaw: float) -> Array:
    """Return the two best quadrants' poses, rotated from the wall-aligned grid to the ground-aligned submap."""
    first, second = _select_top_k(scores, 2)
    yaws, positions = poses[[first, second], 0] + wall_yaw, rotate_xy(poses[[first, second], 1:], wall_yaw)
    initial_poses = np.column_stack([yaws, positions])
    if scores[second] < MIN_SECOND_YAW_RATIO * scores[first]:
        initial_poses[1] = np.nan
    return initial_poses


def _select_top_k(scores: Array, count: int) -> Array:
    indices = np.argpartition(-scores, count)[:count] if len(scores) > count else np.arange(len(scores))
    return indices[np.argsort(-scores[indices], kind="stable")]


@jit
def _compute_cosines(vectors: Array, rows: Array, mean_vector: Array, query: Array, start: int, stop: int) -> Array:
    """Return cosine similarities after subtracting `mean_vector`, which removes what all streets have in common."""
    cosines = np.empty(len(rows), np.float32)
    query_squared_norm = np.float32(np.square(query[start:stop].astype(np.int32)).sum())
    for i, row in enumerate(rows):
        product, squared_norm = np.int32(0), np.int32(0)
        for j in range(np.uint64(start), np.uint64(stop)):
            value = np.int16(vectors[np.uint64(row), j] - mean_vector[j])
            product, squared_norm = np.int32(product + value * query[j]), np.int32(squared_norm + value * value)
        cosines[i] = product / np.sqrt(squared_norm * query_squared_norm + 1)
    return cosines
