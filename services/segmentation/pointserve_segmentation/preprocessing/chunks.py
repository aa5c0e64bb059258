"""Splits the points within a model's bounds into overlapping chunks, so that each network call has bounded cost.

The limits set both a request's peak memory and its cancellation latency. Points keep their coordinates.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.voxel_grid import voxelize
from pointserve.task import RequestContext
from pointserve_segmentation.preprocessing import ground, kernels

MAX_POINTS = 750_000  # per network call, including interpolated points
MAX_VOXELS = 200_000  # per network call
VOXEL_SIZE_M = 0.125
MAX_SPARSE_POINTS = 100_000  # per ground interpolation
MAX_DOWNSAMPLE_POINTS = 2_000_000  # per voxel downsampling, unless they span less than `MIN_SIDE_M`
DOWNSAMPLE_VOXEL_SIZE_M = 0.03
MIN_SIDE_M = 1.0  # a smaller chunk is not split
MAX_MARGIN_M = 4.0  # of context around a chunk; also at most a quarter of its longest side

Predictions = dict[str, Array]
PredictFunction = Callable[[Array, Array], Predictions]  # has the signature of `ChunkedPredictor.predict_points`


@dataclass(frozen=True)
class ChunkedPredictor:
    """Downsamples, normalizes the ground and runs the network, splitting the input wherever a step needs it."""

    run_network: Callable[[Array], Predictions]
    training_spacing_m: float | None
    is_merged: bool
    context: RequestContext

    def predict_points(self, points: Array, bounds: Array) -> Predictions:
        """Return values for all `points`. Those outside `bounds` (2, 3) are context, with undefined values."""
        if len(points) > MAX_DOWNSAMPLE_POINTS and np.ptp(bounds, axis=0).max() > MIN_SIDE_M:
            return self._predict_chunks(points, bounds, self.predict_points, MAX_DOWNSAMPLE_POINTS)
        if len(points) <= MAX_POINTS:
            return self._predict_downsampled(points, bounds)
        with self.context.time_stage("prepare"):
            voxels = voxelize(points[:, :3], DOWNSAMPLE_VOXEL_SIZE_M)
        with self.context.time_stage("prepare"):
            means = voxels.compute_means(points)
        # A point inside `bounds` can share a voxel with a mean that is just outside.
        predictions = self._predict_downsampled(means, bounds + DOWNSAMPLE_VOXEL_SIZE_M * np.array([[-1], [1]]))
        return {name: values[voxels.inverse_indices] for name, values in predictions.items()}

    def _predict_downsampled(self, points: Array, bounds: Array) -> Predictions:
        if len(points) > MAX_POINTS:
            return self._predict_chunks(points, bounds, self._predict_downsampled, MAX_POINTS)
        with self.context.time_stage("prepare"):
            is_sparse = ground.is_sparse(points, self.training_spacing_m)
        if is_sparse and len(points) > MAX_SPARSE_POINTS and np.ptp(bounds, axis=0).max() > MIN_SIDE_M:
            return self._predict_chunks(points, bounds, self._predict_downsampled, MAX_SPARSE_POINTS)
        with self.context.time_stage("prepare"):
            normalized = ground.normalize_ground(points, is_sparse, self.is_merged)
        return {name: values[: len(points)] for name, values in self._predict_normalized(normalized, bounds).items()}

    def _predict_normalized(self, points: Array, bounds: Array) -> Predictions:
        if len(points) > MAX_VOXELS and np.ptp(bounds, axis=0).max() > MIN_SIDE_M:
            with self.context.time_stage("prepare"):
                is_too_large = len(points) > MAX_POINTS or len(voxelize(points[:, :3], VOXEL_SIZE_M)) > MAX_VOXELS
            if is_too_large:
                return self._predict_chunks(points, bounds, self._predict_normalized, MAX_POINTS)
        return self.run_network(points)

    def _predict_chunks(self, points: Array, bounds: Array, predict: PredictFunction, max_count: int) -> Predictions:
        """Bisect `bounds` until each chunk and its margin hold at most `max_count` points, and predict each chunk."""
        predictions: Predictions = {}
        pending = _bisect_bounds(bounds)
        while pending:
            chunk_bounds = pending.pop()
            side_m = np.ptp(chunk_bounds, axis=0).max()
            margin_m = min(MAX_MARGIN_M, side_m / 4)
            with self.context.time_stage("prepare"):
                indices = kernels.find_indices_in_bounds(points, chunk_bounds[0] - margin_m, chunk_bounds[1] + margin_m)
            if len(indices) > max_count and side_m > MIN_SIDE_M:
                pending += _bisect_bounds(chunk_bounds)
                continue
            with self.context.time_stage("prepare"):
                chunk = points.take(indices, axis=0)
                core_indices = kernels.find_indices_in_bounds(chunk, chunk_bounds[0], chunk_bounds[1])
            if len(core_indices):
                for name, values in predict(chunk, chunk_bounds).items():
                    if name not in predictions:
                        predictions[name] = np.zeros(len(points), values.dtype)
                    predictions[name][indices[core_indices]] = values[core_indices]
        return predictions


def _bisect_bounds(bounds: Array) -> list[Array]:
    """Split `bounds` (2, 3) in half along the longest axis."""
    axis, lower, upper = np.ptp(bounds, axis=0).argmax(), bounds.copy(), bounds.copy()
    lower[1, axis] = upper[0, axis] = bounds[:, axis].mean()
    return [lower, upper]
