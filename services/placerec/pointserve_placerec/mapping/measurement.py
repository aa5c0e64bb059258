"""Registering a bounded sample of a sequence's neighbouring scans, and comparing poses with the result."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve_placerec.mapping.conventions import Convention, invert_poses
from pointserve_placerec.mapping.scan_alignment import PreparedScan, align_scans

UNIFORM_PAIR_COUNT, MANOEUVRE_PAIR_COUNT, MAX_CANDIDATE_COUNT = 7, 5, 500
BASELINE_M, MAX_BASELINE_M, MAX_STRIDE = 5.0, 12.0, 50  # between the scans of a pair
LEVER_ARM_M = 15.0  # the range at which a rotation error is converted to metres
# Converts an error in each column of a pose to metres.
ELEMENT_WEIGHTS = np.array([LEVER_ARM_M, LEVER_ARM_M, LEVER_ARM_M, 1])
MIN_DENSE_OVERLAP = 0.42  # unrelated street scans reach 0.1 to 0.4, and neighbouring ones 0.6 to 0.9
_PROBE_OFFSETS = LEVER_ARM_M * np.concatenate([np.eye(3)[:2], -np.eye(3)[:2]])

Pair = tuple[int, int]  # file indices: the target, then the source


class Measurements(NamedTuple):
    """One row for each pair that registered."""

    targets: Array
    sources: Array
    poses: Array  # (N, 4, 4), from the source file's frame to the target's
    centres: Array  # (N, 3), of the sources

    def predict_poses(self, convention: Convention) -> Array:
        poses: Array = invert_poses(convention.compute_poses(self.targets)) @ convention.compute_poses(self.sources)
        return poses

    def compute_errors(self, predicted_poses: Array) -> Array:
        """Return each pair's mean displacement from its measured pose, in metres; NaN for a NaN pose."""
        residuals = (predicted_poses - self.poses)[:, :3]
        probes = self.centres[:, None] + _PROBE_OFFSETS
        displacements = probes @ residuals[:, :, :3].transpose(0, 2, 1) + residuals[:, None, :, 3]
        errors: Array = np.linalg.norm(displacements, axis=2).mean(axis=1)
        return errors


def select_pairs(poses: Array) -> list[Pair]:
    """Return pairs spread over the sequence, and those whose relative pose an off-by-one pairing changes most."""
    indices = np.flatnonzero(np.isfinite(poses[:, 0, 0]))
    poses, last = poses[indices], len(indices) - 1
    if not last:
        return []
    starts = np.unique(np.linspace(0, last - 1, MAX_CANDIDATE_COUNT).astype(int))
    ends = np.array([_find_partner(poses[:, :3, 3], start) for start in starts])
    relative = invert_poses(poses[starts]) @ poses[ends]
    shifted = invert_poses(poses[starts + 1]) @ poses[(ends + 1).clip(max=last)]
    changes = np.linalg.norm((shifted - relative) * ELEMENT_WEIGHTS, axis=(1, 2))
    is_near = np.linalg.norm(relative[:, :3, 3], axis=1) <= MAX_BASELINE_M
    eligible = np.flatnonzero(is_near) if is_near.sum() >= len(starts) / 4 else np.arange(len(starts))
    selected = set(eligible[np.linspace(0, len(eligible) - 1, UNIFORM_PAIR_COUNT).astype(int)].tolist())
    for section in np.array_split(eligible[ends[eligible] < last], MANOEUVRE_PAIR_COUNT):
        selected.update(section[np.argsort(-changes[section])[:1]].tolist())
    return [(int(indices[starts[row]]), int(indices[ends[row]])) for row in sorted(selected)]


def _find_partner(positions: Array, start: int) -> int:
    """Return the index of the first scan BASELINE_M after `start`. A long baseline amplifies systematic errors."""
    # The last scan is avoided, since it has no pose under an off-by-one pairing.
    stop = min(start + 1 + MAX_STRIDE, max(len(positions) - 1, start + 2))
    distances = np.linalg.norm(positions[start + 1 : stop] - positions[start], axis=1)
    offset = int(np.argmax(np.append(distances[:-1], np.inf) >= BASELINE_M))
    return start + 1 + offset - bool(offset and distances[offset] > MAX_BASELINE_M)


def measure_pairs(
    pairs: list[Pair], scans: dict[int, PreparedScan], poses: Array, paths: Sequence[Path]
) -> Measurements | None:
    """Return None if no pair registers. Raise ValueError if dense scans at nearby `poses` share no structure."""
    rows, overlaps = [], {}
    for target, source in (pair for pair in pairs if set(pair) <= scans.keys()):
        relative = np.linalg.solve(poses[target], poses[source])
        pose, overlap = align_scans(scans[source], scans[target], relative)
        if pose is not None:
            rows.append((target, source, pose, scans[source].centre))
        if scans[source].is_dense and scans[target].is_dense:
            # Scans that face different ways, or that cover little ground, need not overlap.
            extent_m = np.median(np.linalg.norm(scans[source].keypoints[:, :2], axis=1))
            if np.linalg.norm(relative[:3, 3]) < min(MAX_BASELINE_M, 0.6 * extent_m) and np.trace(relative) > 3.7:
                overlaps[target, source] = overlap if pose is None else 1
    disjoint = [pair for pair, overlap in overlaps.items() if overlap < MIN_DENSE_OVERLAP]
    if len(disjoint) > max(len(overlaps) / 2, 1):
        target, source = disjoint[0]
        raise ValueError(
            f"{len(disjoint)} of {len(overlaps)} sampled pairs of scans at nearby poses do not overlap, such as "
            f"{paths[target].name} and {paths[source].name}; check that poses.txt matches these scans and their order"
        )
    return Measurements(*map(np.array, zip(*rows, strict=True))) if rows else None
