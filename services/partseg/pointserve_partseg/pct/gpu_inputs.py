"""The GPU path `sampling`: the inputs of `inputs.py` for a whole batch, in two kernel launches. Not for `as_given`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from pointserve.cloud import Array
from pointserve.engines.batching import DynamicBatcher
from pointserve.geometry.sampling import convert_to_idw_weights
from pointserve_partseg.pct.config import NetworkConfig
from pointserve_partseg.preprocessing.batching import stack_inputs
from pointserve_partseg.preprocessing.sampling import find_outermost_index

if TYPE_CHECKING:
    from pointserve.engines.cuda.sampler import CudaSampler


@dataclass(frozen=True)
class GpuInputBuilder:
    sampler: "CudaSampler"
    config: NetworkConfig
    is_per_point: bool

    def sample_farthest_indices(self, clouds: Sequence[Array], first_indices: Sequence[int]) -> list[Array]:
        """Return `config.points` indices for each of `clouds`, which repeat if it has too few points."""
        samples = self.sampler.sample_farthest_points(clouds, self.config.points, first_indices)
        return [np.resize(sample[: len(xyz)], self.config.points) for sample, xyz in zip(samples, clouds, strict=True)]

    def build_inputs(
        self, batch: Sequence[Array], interpolations: Sequence[tuple[Array, Array]] = ()
    ) -> tuple[list[dict[str, Array]], list[tuple[Array, Array]]]:
        """Return the inputs for each point array in `batch`, and `compute_idw_weights` of each of `interpolations`."""
        groups = self.config.groups
        level_sizes = list(pairwise([self.config.points, *(group.centres for group in groups)]))
        searches = [(queries, xyz, 3) for queries, xyz in interpolations]
        for points in batch:
            for group, (point_count, centre_count) in zip(groups, level_sizes, strict=True):
                xyz, centres = points[:point_count, :3], points[:centre_count, :3]
                searches.append((centres, xyz, group.neighbours))
                if self.is_per_point:
                    searches.append((xyz, centres, 3))
        results = iter(self.sampler.find_nearest_neighbours(searches))

        def read_idw_weights() -> tuple[Array, Array]:
            indices, squared_distances = next(results)
            return indices, convert_to_idw_weights(squared_distances)

        idw_weights = [read_idw_weights() for _ in interpolations]
        batch_inputs: list[dict[str, Array]] = [{"points": points.astype(np.float32)} for points in batch]
        for inputs in batch_inputs:
            for level, group in enumerate(groups):
                inputs[f"centres_{level}"] = np.arange(group.centres, dtype=np.int32)
                inputs[f"neighbours_{level}"] = next(results)[0]
                if self.is_per_point:
                    inputs[f"sources_{level}"], inputs[f"shares_{level}"] = read_idw_weights()
        return batch_inputs, idw_weights


class BatchedShapeSampler:
    """Samples a shape and builds its inputs, in one dynamic batch with the shapes of concurrent requests."""

    def __init__(self, builder: GpuInputBuilder, max_batch_size: int) -> None:
        self._builder, self._batcher = builder, DynamicBatcher(self._build_batch, max_batch_size)

    def __call__(self, xyz: Array) -> dict[str, Array]:
        wrapped_xyz = np.empty((), object)  # so that the batcher can stack clouds of different sizes
        wrapped_xyz[()] = xyz
        return dict(self._batcher({"xyz": wrapped_xyz, "first_index": np.array(find_outermost_index(xyz))})[0])

    def _build_batch(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        clouds = list(batch["xyz"])
        samples = self._builder.sample_farthest_indices(clouds, list(batch["first_index"]))
        inputs, _ = self._builder.build_inputs([xyz[sample] for xyz, sample in zip(clouds, samples, strict=True)])
        return stack_inputs(inputs)
