"""The interface of the engines for sparse networks."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.voxels import build_tables
from pointserve.runtime.compute_pool import ComputePool
from pointserve.sparse.operator_graph import OperatorGraph


class VoxelLogits(NamedTuple):
    """Per-voxel logits. The logits of point i are `logits[voxel_indices[i]]`."""

    logits: Array
    voxel_indices: Array


class SparseEngine(ABC):
    """Runs one sparse network. Thread-safe."""

    name: str
    operator_graph: OperatorGraph
    pool: ComputePool

    @abstractmethod
    def run_network(self, tables: dict[str, Array]) -> list[Array]:
        """Return the graph's outputs. May remove entries from `tables`, to free their memory early."""

    def predict_logits(self, points: Array) -> VoxelLogits:
        """Run the network on (N, 4) float32 `points` strictly inside the box of the graph's grid spec."""
        with self.pool.reserve_thread():
            tables = build_tables(self.operator_graph.layout, points, pool=self.pool)
            return VoxelLogits(self.run_network(tables)[0], tables[f"voxel_{self.operator_graph.output.level}"])

    def predict_labels(self, points: Array) -> Array:
        """Return the (N,) int16 class index of each of `points`, which are as for `predict_logits`."""
        logits, voxel_indices = self.predict_logits(points)
        labels: Array = logits.argmax(axis=1).astype(np.int16).take(voxel_indices)
        return labels
