"""Replays the fused network as CUDA graphs, one for each bucket of point counts."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from pointserve.cloud import Array
from pointserve.engines.base import SparseEngine, VoxelLogits
from pointserve.engines.batching import RequestBatcher
from pointserve.engines.cuda.clustering import find_class_components
from pointserve.engines.cuda.network import FusedNetwork
from pointserve.engines.cuda.ops import RowCount
from pointserve.engines.cuda.scan_batches import MAX_BATCH_SIZE, NetworkInputs, NetworkOutputs
from pointserve.engines.cuda.scans import ScanDevice
from pointserve.engines.gpu_paths import is_gpu_path_enabled
from pointserve.engines.unet import UNetInputs, UNetOutputs
from pointserve.errors import Unavailable
from pointserve.geometry.voxels import get_level_sizes
from pointserve.sparse.operator_graph import OperatorGraph

BUCKET_POINT_COUNTS = (32_768, 131_072, 262_144)  # a larger cloud runs without a CUDA graph
MAX_BATCHED_POINT_COUNT = 131_072  # a larger scan runs alone
BATCH_BUCKET_POINT_COUNTS = tuple(size * MAX_BATCHED_POINT_COUNT for size in range(1, MAX_BATCH_SIZE + 1))
# Serialises graph captures across the process, and replays, since an engine's graphs share one memory pool.
_LAUNCH_LOCK = threading.Lock()


_SelectOutputs = Callable[[NetworkOutputs, slice], list[Tensor]]  # takes the rows of the request's points


class _Request(NamedTuple):
    points: Tensor
    upload_event: torch.cuda.Event | None  # None if `points` needs no synchronisation
    select_outputs: _SelectOutputs


class _Bucket(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: NetworkInputs
    outputs: NetworkOutputs


class CudaEngine(SparseEngine):
    name = "cuda"

    def __init__(self, operator_graph: OperatorGraph, weights: Mapping[str, Array], device: int = 0) -> None:
        self.operator_graph, self.device = operator_graph, torch.device("cuda", device)
        self.network = FusedNetwork(operator_graph, weights, self.device)
        self.builds_unet_tables = is_gpu_path_enabled("kernel-maps")
        self._upload_stream, self._compute_stream = torch.cuda.Stream(self.device), torch.cuda.Stream(self.device)
        self._graph_memory_pool = torch.cuda.graph_pool_handle()
        self._buckets: dict[tuple[int, bool], _Bucket] = {}  # by capacity, and whether the input is a batch
        self.scan_device = (
            ScanDevice(self.device, self._upload_stream, self._predict_uploaded)
            if is_gpu_path_enabled("scans")
            else None
        )
        self._batcher: RequestBatcher[_Request, list[Array]] | None = None
        torch.cuda.synchronize(self.device)
        if self.network.kernel_map_builder and is_gpu_path_enabled("batching"):
            self._batcher = RequestBatcher(self._run_requests, MAX_BATCH_SIZE)
            with _LAUNCH_LOCK, torch.cuda.stream(self._compute_stream):  # a warm-up sends no concurrent requests
                for capacity in reversed(BATCH_BUCKET_POINT_COUNTS):  # smaller graphs reuse the largest one's memory
                    self._buckets[capacity, True] = self._capture_graph(capacity, True)

    def run_network(self, tables: dict[str, Array]) -> list[Array]:
        """Run without a CUDA graph, since tables that were built on the host have exact sizes."""
        row_counts = {level: RowCount(size) for level, size in get_level_sizes(tables).items()}

        def run_on_device() -> list[Array]:
            with _LAUNCH_LOCK, torch.cuda.stream(self._compute_stream):
                uploaded = {name: torch.from_numpy(table).to(self.device) for name, table in tables.items()}
                return [value.float().cpu().numpy() for value in self.network.run_graph(uploaded, row_counts)]

        return _run_with_oom_handling(run_on_device, len(tables["features"]))

    def run_unet_batch(self, batch: Sequence[UNetInputs]) -> list[UNetOutputs]:
        """Implement `VoxelizingEngine`. There is no CUDA graph, since each level's size is read from the device."""

        def run_on_device() -> list[UNetOutputs]:
            with _LAUNCH_LOCK, torch.cuda.stream(self._compute_stream):
                return self.network.run_unet_batch(batch)

        return _run_with_oom_handling(run_on_device, sum(len(inputs.features) for inputs in batch))

    def find_class_components(self, xyz: Array, labels: Array, radius: float) -> Array:
        """Implement HAIS's `ClusteringEngine`."""

        def run_on_device() -> Array:
            with _LAUNCH_LOCK, torch.cuda.stream(self._compute_stream):
                return find_class_components(xyz, labels, radius, self.device)

        return _run_with_oom_handling(run_on_device, len(xyz))

    def predict_labels(self, points: Array) -> Array:
        return self._run_points(points, lambda outputs, rows: [outputs.labels[rows]])[0]

    def predict_logits(self, points: Array) -> VoxelLogits:
        logits, voxel_indices = self._run_points(points, NetworkOutputs.select_logits)
        return VoxelLogits(logits[: voxel_indices.max() + 1], voxel_indices)

    def _predict_uploaded(self, points: Tensor, map_labels: Callable[[Tensor], Tensor]) -> Array:
        return self._submit_request(_Request(points, None, lambda outputs, rows: [map_labels(outputs.labels[rows])]))[0]

    def _run_points(self, points: Array, select_outputs: _SelectOutputs) -> list[Array]:
        def upload_points() -> _Request:
            with torch.cuda.stream(self._upload_stream):  # overlaps the previous request's kernels
                pinned = torch.empty(
                    points.shape, dtype=torch.float32, pin_memory=len(points) <= BUCKET_POINT_COUNTS[-1]
                )
                pinned.numpy()[:] = points
                uploaded = pinned.to(self.device, non_blocking=True)
                return _Request(uploaded, self._upload_stream.record_event(), select_outputs)

        return self._submit_request(_run_with_oom_handling(upload_points, len(points)))

    def _submit_request(self, request: _Request) -> list[Array]:
        if self._batcher and len(request.points) <= MAX_BATCHED_POINT_COUNT:
            return self._batcher(request)
        return self._run_requests([request])[0]

    def _run_requests(self, requests: Sequence[_Request]) -> list[list[Array]]:
        point_count = sum(len(request.points) for request in requests)

        def run_on_device() -> list[list[Array]]:
            results, end, is_pinned = [], 0, len(requests) > 1 or point_count <= BUCKET_POINT_COUNTS[-1]
            with _LAUNCH_LOCK, torch.cuda.stream(self._compute_stream):
                for request in requests:
                    if request.upload_event is not None:
                        self._compute_stream.wait_event(request.upload_event)
                outputs = self._launch_network([request.points for request in requests], point_count)
                for request in requests:
                    start, end = end, end + len(request.points)
                    tensors = request.select_outputs(outputs, slice(start, end))
                    results.append([tensor.to("cpu", non_blocking=is_pinned) for tensor in tensors])
                download_event = self._compute_stream.record_event()
            download_event.synchronize()
            return [[tensor.numpy() for tensor in result] for result in results]

        return _run_with_oom_handling(run_on_device, point_count)

    def _launch_network(self, scans: Sequence[Tensor], point_count: int) -> NetworkOutputs:
        is_batch = len(scans) > 1
        capacities = BATCH_BUCKET_POINT_COUNTS if is_batch else BUCKET_POINT_COUNTS
        capacity = next((capacity for capacity in capacities if point_count <= capacity), None)
        if capacity is None:
            return NetworkOutputs.from_logits(*self.network(scans[0]))
        if (capacity, is_batch) not in self._buckets:
            self._buckets[capacity, is_batch] = self._capture_graph(capacity, is_batch)
        bucket = self._buckets[capacity, is_batch]
        bucket.inputs.write_scans(scans)
        bucket.graph.replay()
        return bucket.outputs

    def _capture_graph(self, capacity: int, is_batch: bool) -> _Bucket:
        inputs = NetworkInputs.allocate_buffers(capacity, is_batch, self.device)
        NetworkOutputs.from_logits(*self.network(*inputs))  # compiles the kernels, which cannot happen during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_memory_pool, self._compute_stream, capture_error_mode="thread_local"):
            outputs = NetworkOutputs.from_logits(*self.network(*inputs))
        return _Bucket(graph, inputs, outputs)


def _run_with_oom_handling[T](run_on_device: Callable[[], T], point_count: int) -> T:
    with suppress(torch.OutOfMemoryError):  # raised below, after the traceback has released the tensors
        return run_on_device()
    with _LAUNCH_LOCK:
        torch.cuda.empty_cache()
    raise Unavailable(f"the GPU is out of memory for {point_count:,} points; retry, or send fewer points")
