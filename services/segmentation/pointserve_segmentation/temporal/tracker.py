"""Tracks objects from frame to frame, in the fixed frame."""

import secrets
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from pointserve.cloud import Array
from pointserve.formats.writers.label import MAX_INSTANCE_COUNT
from pointserve_segmentation.temporal.displacement import estimate_displacement

MAX_TRACK_COUNT = 1000  # the least recently seen are dropped
MAX_UNSEEN_S, MAX_MOVING_UNSEEN_S = 2.0, 1.0
VOTE_DECAY_TIME_S = 2.0
MIN_BASELINE_S, BASELINE_S = 0.04, 0.45  # between the sightings that give a velocity
MAX_RESIDUAL_RATIO = 0.7  # a displacement is significant if it leaves this fraction of the residual of none
MAX_VELOCITY_CHANGE = 0.5  # relative, between the two estimates that start a movement
CERTAIN_RESIDUAL_RATIO, MIN_CERTAIN_POINT_COUNT = 0.4, 100  # with these, a track's first estimate is enough
STOP_SPEED_RATIO = 0.6  # of `min_speed`, below which a movement ends
GATE_LENGTH_RATIO, MIN_GATE_M, MAX_GATE_M = 0.5, 0.8, 4.0  # a class's gate is this fraction of its length
GATE_GROWTH = 1.0  # m/s, while a track is unseen
POINT_COUNT_COST, CLASS_COST, UNSEEN_COST = 0.2, 0.2, 0.5  # in gates: per factor of e, per mismatch and per second
NEW_TRACK_COST = 1.0  # in gates, divided by a track's sighting count, so that a fragment's track does not take over


class MotionLimits(NamedTuple):
    """For the classes from `min_length_m`. Speeds are in m/s."""

    min_length_m: float
    min_speed: float  # of a moving object
    max_speed: float


# Pedestrians, bicycles, motorcycles, and larger vehicles. Only the last are never matched with the others.
MOTION_LIMITS = (
    MotionLimits(0.0, 0.5, 3.0),
    MotionLimits(1.2, 0.5, 12.0),
    MotionLimits(2.0, 0.5, 30.0),
    MotionLimits(3.0, 1.0, 40.0),
)


class Detection(NamedTuple):
    label: int
    score: float
    point_count: int
    centroid: Array
    points: Array  # (3, N) float64, with N at most `displacement.MAX_POINT_COUNT`


class TrackState(NamedTuple):
    id: int
    label: int
    velocity: Array | None  # None until there are two sightings
    is_moving: bool


@dataclass
class _Track:
    state: TrackState
    votes: Array  # by class
    sightings: deque[tuple[float, Detection]] = field(default_factory=deque)  # with their times, oldest first
    sighting_count: int = 0


class TrackIdAllocator:
    """Counts up from a random start, so that no two streams share an id, even on different gateways."""

    def __init__(self) -> None:
        self._latest_id = secrets.randbelow(2**52)

    def allocate_id(self, live_ids: Collection[int]) -> int:
        """`live_ids` are modulo `MAX_INSTANCE_COUNT`, as a .label file stores them, and stay distinct there."""
        self._latest_id += 1
        while self._latest_id % MAX_INSTANCE_COUNT in live_ids:
            self._latest_id += 1
        return self._latest_id


class Tracker:
    def __init__(self, class_lengths_m: Array, id_allocator: TrackIdAllocator) -> None:
        self._id_allocator = id_allocator
        self._tracks: list[_Track] = []
        limits = np.array(MOTION_LIMITS)
        groups = np.searchsorted(limits[:, 0], class_lengths_m, "right") - 1
        self._min_speeds, self._max_speeds = limits[groups, 1:].T
        self._is_vehicle = groups == len(limits) - 1
        self._gates_m = (GATE_LENGTH_RATIO * class_lengths_m).clip(MIN_GATE_M, MAX_GATE_M)

    def add_frame(self, detections: Sequence[Detection], timestamp: float, up: Array) -> list[TrackState]:
        """Return the track of each of `detections`. `timestamp` is later than every other frame's."""
        tracks, states = self._match_tracks(detections, timestamp), []
        live_ids = self._get_live_ids()
        for detection, track in zip(detections, tracks, strict=True):
            if track is None:
                track = _Track(self._create_state(detection, live_ids), np.zeros(len(self._gates_m)))
                self._tracks.append(track)
            self._update_track(track, detection, timestamp, up)
            states.append(track.state)
        live_tracks = [
            track
            for track in self._tracks
            if timestamp - track.sightings[-1][0] <= (MAX_MOVING_UNSEEN_S if track.state.is_moving else MAX_UNSEEN_S)
        ]
        self._tracks = sorted(live_tracks, key=lambda track: -track.sightings[-1][0])[:MAX_TRACK_COUNT]
        return states

    def read_tracks(self, detections: Sequence[Detection], timestamp: float) -> list[TrackState]:
        """Like `add_frame`, but for any time, and no track changes. An unmatched detection gets a new id."""
        live_ids = self._get_live_ids()
        return [
            track.state if track else self._create_state(detection, live_ids)
            for detection, track in zip(detections, self._match_tracks(detections, timestamp), strict=True)
        ]

    def discard_points(self) -> None:
        """Keep the tracks, but measure no velocity from the sightings so far."""
        for track in self._tracks:
            timestamp, detection = track.sightings[-1]
            track.sightings = deque([(timestamp, detection._replace(points=np.empty((3, 0))))])

    def _get_live_ids(self) -> set[int]:
        return {track.state.id % MAX_INSTANCE_COUNT for track in self._tracks}

    def _create_state(self, detection: Detection, live_ids: set[int]) -> TrackState:
        return TrackState(self._id_allocator.allocate_id(live_ids), detection.label, None, False)

    def _match_tracks(self, detections: Sequence[Detection], timestamp: float) -> list[_Track | None]:
        """Match pairs greedily, by ascending cost."""
        matches: list[_Track | None] = [None] * len(detections)
        if not detections or not self._tracks:
            return matches
        costs, is_matched = self._compute_costs(detections, timestamp), [False] * len(self._tracks)
        rows, columns = np.nonzero(np.isfinite(costs))
        order = np.argsort(costs[rows, columns], kind="stable")
        for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
            if matches[row] is None and not is_matched[column]:
                matches[row], is_matched[column] = self._tracks[column], True
        return matches

    def _compute_costs(self, detections: Sequence[Detection], timestamp: float) -> Array:
        """Return the (detections, tracks) costs, which are infinite outside a track's gate."""
        states, latest = [track.state for track in self._tracks], [track.sightings[-1][1] for track in self._tracks]
        time_steps = timestamp - np.array([track.sightings[-1][0] for track in self._tracks])
        velocities = np.array([(0, 0, 0) if state.velocity is None else state.velocity for state in states])
        predictions = np.array([sighting.centroid for sighting in latest]) + velocities * time_steps[:, None]
        distances = cdist([detection.centroid for detection in detections], predictions)
        labels, track_labels = (np.array([entry.label for entry in entries]) for entries in (detections, states))
        durations, gates = np.abs(time_steps), self._gates_m[track_labels]
        # A track with no velocity may have any, but most of those that are missed twice were noise.
        has_no_velocity = np.array([state.velocity is None for state in states])
        reaches = has_no_velocity * self._max_speeds[track_labels] * np.minimum(durations, 2 * durations.min())
        is_allowed = distances <= np.maximum(gates + GATE_GROWTH * durations, reaches)
        is_allowed &= self._is_vehicle[labels, None] == self._is_vehicle[track_labels]
        counts, track_counts = (np.log([entry.point_count for entry in entries]) for entries in (detections, latest))
        costs = distances / gates + POINT_COUNT_COST * np.abs(counts[:, None] - track_counts) + UNSEEN_COST * durations
        costs += NEW_TRACK_COST / np.array([track.sighting_count for track in self._tracks])
        return np.where(is_allowed, costs + CLASS_COST * (labels[:, None] != track_labels), np.inf)

    def _update_track(self, track: _Track, detection: Detection, timestamp: float, up: Array) -> None:
        sightings, state = track.sightings, track.state
        if sightings:
            track.votes *= np.exp((sightings[-1][0] - timestamp) / VOTE_DECAY_TIME_S)
        track.votes[detection.label] += detection.score * detection.point_count**0.5
        state = state._replace(label=int(track.votes.argmax()))
        while len(sightings) > 1 and (timestamp - sightings[1][0] >= BASELINE_S or not sightings[0][1].points.size):
            sightings.popleft()
        if sightings and sightings[0][1].points.size and (baseline_s := timestamp - sightings[0][0]) >= MIN_BASELINE_S:
            state = self._estimate_motion(state, sightings[0][1], detection, baseline_s, up)
        if len(sightings) > 1 and timestamp - sightings[-2][0] < MIN_BASELINE_S:
            sightings.pop()  # bounds their number at any frame rate
        sightings.append((timestamp, detection))
        track.state, track.sighting_count = state, track.sighting_count + 1

    def _estimate_motion(
        self, state: TrackState, earlier: Detection, later: Detection, baseline_s: float, up: Array
    ) -> TrackState:
        guesses = [(0.0, 0.0, 0.0), later.centroid - earlier.centroid]
        if state.is_moving and state.velocity is not None:
            guesses.append(state.velocity * baseline_s)
        displacement, residual_ratio = estimate_displacement(earlier.points, later.points, np.array(guesses), up)
        velocity, min_speed = displacement / baseline_s, self._min_speeds[state.label]
        speed = float(velocity @ velocity) ** 0.5
        if state.is_moving:
            return state._replace(velocity=velocity, is_moving=bool(speed > STOP_SPEED_RATIO * min_speed))
        if residual_ratio > MAX_RESIDUAL_RATIO:
            return state._replace(velocity=np.zeros(3))
        if state.velocity is None:
            is_steady = residual_ratio < CERTAIN_RESIDUAL_RATIO and later.point_count >= MIN_CERTAIN_POINT_COUNT
        else:
            is_steady = bool(np.linalg.norm(velocity - state.velocity) < MAX_VELOCITY_CHANGE * speed)
        return state._replace(velocity=velocity, is_moving=bool(is_steady and speed > min_speed))
