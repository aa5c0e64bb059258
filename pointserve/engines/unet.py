"""Runs a sparse U-Net on points: voxelization, the sorted builder's kernel maps, and the network."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, cast

from pointserve.cloud import Array
from pointserve.engines.base import SparseEngine
from pointserve.geometry.voxel_grid import voxelize
from pointserve.runtime.compute_pool import ComputePool
from pointserve.sparse.sorted_kernel_maps import build_unet_kernel_maps
from pointserve.task import RequestContext

MAX_BATCH_SIZE = 8  # clouds in one launch: a voxel key has three bits for their index
MAX_BATCH_POINT_COUNT = 500_000


class UNetInputs(NamedTuple):
    coordinates: Array  # (N, 3) float32: each point's voxel, as non-negative integers
    features: Array  # (N, C) float32; a voxel takes the mean of its points'
    extent: Array | None = None  # as for `build_unet_kernel_maps`


class UNetOutputs(NamedTuple):
    values: list[Array]  # the graph's outputs, with a row for each voxel
    voxel_indices: Array  # (N,) int32


class VoxelizingEngine(Protocol):
    """An engine that builds the kernel maps on its own device."""

    def run_unet_batch(self, batch: Sequence[UNetInputs]) -> list[UNetOutputs]:
        """Run up to `MAX_BATCH_SIZE` clouds in one launch. Either all have an `extent`, or none has."""


def build_unet_tables(inputs: UNetInputs, level_count: int, pool: ComputePool) -> tuple[dict[str, Array], Array]:
    """Return the kernel maps and voxel features, and each point's voxel index."""
    voxels = voxelize(inputs.coordinates, 1)
    wait_for_features = pool.submit_or_defer(lambda: voxels.compute_means(inputs.features))
    kernel_maps = build_unet_kernel_maps(voxels, level_count, inputs.extent, pool)
    return kernel_maps | {"features": wait_for_features()}, voxels.inverse_indices


def run_unet(
    engine: SparseEngine, clouds: Iterable[UNetInputs], level_count: int, pool: ComputePool, context: RequestContext
) -> Iterator[UNetOutputs]:
    """Yield the outputs for each of `clouds`, which are consumed lazily."""
    if getattr(engine, "builds_unet_tables", False):
        for batch in _split_batches(clouds):
            with context.time_stage("network"):
                outputs = cast(VoxelizingEngine, engine).run_unet_batch(batch)
            yield from outputs
        return
    for inputs in clouds:
        with context.time_stage("prepare"):
            tables, voxel_indices = build_unet_tables(inputs, level_count, pool)
        with context.time_stage("network"):
            values = engine.run_network(tables)
        yield UNetOutputs(values, voxel_indices)


def _split_batches(clouds: Iterable[UNetInputs]) -> Iterator[list[UNetInputs]]:
    batch, point_count = list[UNetInputs](), 0
    for inputs in clouds:
        if batch and (len(batch) == MAX_BATCH_SIZE or point_count + len(inputs.features) > MAX_BATCH_POINT_COUNT):
            yield batch
            batch, point_count = [], 0
        batch.append(inputs)
        point_count += len(inputs.features)
    if batch:
        yield batch
