"""Fuses labels over frames, in voxels of the fixed frame.

The voxels are a set-associative cache: a new one replaces the least recently seen in its bucket. Memory is therefore
constant, and no frame pays for an eviction pass.
"""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit

VOXEL_SIZE_M = 0.25
DECAY_TIME_S = 1.0  # in which a frame's weight falls to 1/e
MAX_AGE_S = 3.0  # a voxel that was last seen earlier counts as absent
HYSTERESIS = 1.5  # a voxel changes label when another class has this multiple of its label's score
# A point with a countable label of this confidence keeps it, as a person must who steps where a car has just been.
MIN_OVERRIDE_CONFIDENCE = 0.8
MIN_RUNNER_UP_SCORE = 0.03
SLOTS_PER_POINT, MIN_SLOT_COUNT, MAX_SLOT_COUNT = 2, 1 << 16, 1 << 20
BUCKET_SIZE = 8
# The columns of a voxel's row: the scores of its three best classes, those classes, the frames' decayed total weight,
# and the latest frame's point count. The first class is the voxel's label.
_SCORES, _CLASSES, _WEIGHT, _POINT_COUNT, _COLUMN_COUNT = 0, 3, 6, 7, 8
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class LabelFusion:
    """In each method, `xyz` is C-contiguous float32 in metres, and `pose` transforms it to the fixed frame."""

    def __init__(self, is_countable: Array) -> None:
        self._is_countable, self._has_frames = is_countable, False
        self._allocate_slots(MIN_SLOT_COUNT)

    def clear(self) -> None:
        self._keys.fill(-1)
        self._times.fill(-np.inf)

    def add_frame(
        self, xyz: Array, pose: Array, timestamp: float, labels: Array, confidence: Array, runner_ups: Array
    ) -> None:
        """Add a frame that is later than all others, and replace its `labels` and `confidence` by the fused ones."""
        slot_count = min(1 << (SLOTS_PER_POINT * len(xyz) - 1).bit_length(), MAX_SLOT_COUNT)
        if slot_count > len(self._keys) * (2 if self._has_frames else 1):  # growth discards the voxels
            self._allocate_slots(slot_count)
        self._has_frames = True
        slots = _claim_slots(self._keys, self._times, self._rows, _compute_keys(xyz, pose), labels, timestamp)
        _accumulate_scores(self._rows, slots, labels, confidence, runner_ups)
        _read_labels(self._rows, slots, self._is_countable, labels, confidence)

    def read_labels(self, xyz: Array, pose: Array, timestamp: float, labels: Array, confidence: Array) -> None:
        """Like `add_frame`, but add nothing. A point in no voxel keeps its label."""
        slots = _find_slots(self._keys, self._times, _compute_keys(xyz, pose), timestamp - MAX_AGE_S)
        _read_labels(self._rows, slots, self._is_countable, labels, confidence)

    def measure_overlaps(self, xyz: Array, poses: Array, timestamp: float) -> Array:
        """Return, for each of the (P, 4, 4) `poses`, the fraction of `xyz` that is in voxels of earlier frames."""
        return _measure_overlaps(self._keys, self._times, xyz, poses, timestamp - MAX_AGE_S)

    def _allocate_slots(self, slot_count: int) -> None:
        self._keys, self._times = np.full(slot_count, -1, np.int64), np.full(slot_count, -np.inf)
        self._rows = np.empty((slot_count, _COLUMN_COUNT), np.float32)


@jit
def _compute_keys(xyz: Array, pose: Array) -> Array:
    """Pack 21 bits of each voxel coordinate. They wrap around, so a drive may be of any length."""
    keys = np.empty(len(xyz), np.int64)
    for i in range(len(xyz)):
        key = 0
        for axis in range(3):
            position = pose[axis, 0] * xyz[i, 0] + pose[axis, 1] * xyz[i, 1] + pose[axis, 2] * xyz[i, 2] + pose[axis, 3]
            key = key << 21 | int(np.floor(position / VOXEL_SIZE_M) if abs(position) < 1e15 else 0.0) & (1 << 21) - 1
        keys[i] = key
    return keys


@jit
def _get_bucket_start(key: int, slot_count: int) -> int:
    return int(np.int64(np.uint64(key) * _HASH_MULTIPLIER >> np.uint64(40)) & slot_count - BUCKET_SIZE)


@jit
def _find_slots(keys: Array, times: Array, point_keys: Array, min_time: float) -> Array:
    """Return the slot of each of `point_keys`, or -1."""
    slots = np.full(len(point_keys), -1, np.int32)
    for i in range(len(point_keys)):
        start = _get_bucket_start(point_keys[i], len(keys))
        for slot in range(start, start + BUCKET_SIZE):
            if keys[slot] == point_keys[i] and times[slot] >= min_time:
                slots[i] = slot
    return slots


@jit
def _measure_overlaps(keys: Array, times: Array, xyz: Array, poses: Array, min_time: float) -> Array:
    overlaps = np.zeros(len(poses))
    for i in range(len(poses)):
        for slot in _find_slots(keys, times, _compute_keys(xyz, poses[i]), min_time):
            overlaps[i] += (slot >= 0) / len(xyz)
    return overlaps


@jit
def _claim_slots(keys: Array, times: Array, rows: Array, point_keys: Array, labels: Array, timestamp: float) -> Array:
    """Find or create each labelled point's voxel, and decay it. Return the slots; -1 if this frame fills a bucket."""
    slots, previous_key, slot = np.full(len(point_keys), -1, np.int32), -1, -1
    for i in range(len(point_keys)):
        if labels[i] < 0:
            continue
        key = point_keys[i]
        if key != previous_key:  # consecutive points often share a voxel
            start, slot, previous_key = _get_bucket_start(key, len(keys)), -1, key
            for candidate in range(start, start + BUCKET_SIZE):
                slot = candidate if keys[candidate] == key else slot
            if slot < 0:
                oldest = start
                for candidate in range(start + 1, start + BUCKET_SIZE):
                    oldest = candidate if times[candidate] < times[oldest] else oldest
                if times[oldest] < timestamp:
                    slot, keys[oldest], times[oldest] = oldest, key, -np.inf
            if slot >= 0 and times[slot] < timestamp:
                age = timestamp - times[slot]
                if age > MAX_AGE_S:
                    for column in range(_COLUMN_COUNT):
                        rows[slot, column] = -1 if _CLASSES <= column < _WEIGHT else 0
                else:
                    decay = np.exp(np.float32(-age / DECAY_TIME_S))
                    for column in (_SCORES, _SCORES + 1, _SCORES + 2, _WEIGHT):
                        rows[slot, column] *= decay
                times[slot], rows[slot, _WEIGHT], rows[slot, _POINT_COUNT] = timestamp, rows[slot, _WEIGHT] + 1, 0
        if slot >= 0:
            slots[i] = slot
            rows[slot, _POINT_COUNT] += 1
    return slots


@jit
def _accumulate_scores(rows: Array, slots: Array, labels: Array, confidence: Array, runner_ups: Array) -> None:
    """Add each voxel's mean confidence by class, and then update its label."""
    for i in range(len(slots)):
        slot = slots[i]
        if slot < 0:
            continue
        # The runner-up has nearly all of the remaining probability.
        runner_up_score = min(confidence[i], np.float32(1) - confidence[i])
        for choice in range(2 if runner_ups[i] >= 0 and runner_up_score >= MIN_RUNNER_UP_SCORE else 1):
            label, rank = runner_ups[i] if choice else labels[i], 0
            score = (runner_up_score if choice else confidence[i]) / rows[slot, _POINT_COUNT]
            while rank < 3 and rows[slot, _CLASSES + rank] != label and rows[slot, _CLASSES + rank] >= 0:
                rank += 1
            if rank == 3:
                rank = 1 if rows[slot, _SCORES + 1] < rows[slot, _SCORES + 2] else 2
                if choice and rows[slot, _SCORES + rank] > score:
                    break
                rows[slot, _SCORES + rank] = 0
            rows[slot, _CLASSES + rank] = label
            rows[slot, _SCORES + rank] += score
    for slot in slots:
        if slot >= 0 and rows[slot, _CLASSES + 1] >= 0:
            rank = 1 if rows[slot, _SCORES + 1] >= rows[slot, _SCORES + 2] else 2
            if rows[slot, _SCORES + rank] > rows[slot, _SCORES] * (HYSTERESIS if rows[slot, _WEIGHT] > 1 else 1.0):
                for column in (_SCORES, _CLASSES):
                    rows[slot, column], rows[slot, column + rank] = rows[slot, column + rank], rows[slot, column]


@jit
def _read_labels(rows: Array, slots: Array, is_countable: Array, labels: Array, confidence: Array) -> None:
    for i in range(len(slots)):
        slot = slots[i]
        if slot >= 0 and labels[i] >= 0:
            is_override = is_countable[labels[i]] and confidence[i] >= MIN_OVERRIDE_CONFIDENCE
            if rows[slot, _CLASSES] == labels[i] or not is_override:
                labels[i], confidence[i] = rows[slot, _CLASSES], min(rows[slot, _SCORES] / rows[slot, _WEIGHT], 1.0)
