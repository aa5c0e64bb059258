"""Exports a model's fixed-shape ONNX graphs. Sparse ones are first checked against the CPU engine."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from pointserve.engines import EngineConfig, check_agreement
from pointserve.engines.cpu.engine import CpuEngine
from pointserve.engines.onnx.dense import build_fixed_shape_graphs
from pointserve.engines.onnx.engine import PaddedEngine
from pointserve.engines.onnx.padded import PaddedLowering
from pointserve.models.folder import MAIN_NETWORK, Model
from pointserve.runtime.atomic_write import write_atomically
from pointserve.runtime.compute_pool import ComputePool

CHECK_POINT_COUNT = 8192  # buckets differ only in their shapes, and a small one runs quickly on a CPU


def export_padded_graphs(
    model: Model, output_directory: Path, bucket_point_counts: Iterable[int], use_float16: bool = True
) -> Iterator[Path]:
    """Write one graph per network and bucket, and yield each path.

    `bucket_point_counts` and `use_float16` apply to sparse networks. A dense network's metadata lists its buckets, and
    it stays in float32.
    """
    for network in model.list_networks():
        stem = model.name if network == MAIN_NETWORK else f"{model.name}-{network}"
        if model.get_plan_path(network).exists():
            graphs = _build_sparse_graphs(model, network, bucket_point_counts, use_float16)
        else:
            graphs = (
                ("x".join(map(str, sizes.values())), graph)
                for sizes, graph in build_fixed_shape_graphs(model.get_onnx_path(network))
            )
        for size_label, graph in graphs:
            write_atomically(path := output_directory / f"{stem}-{size_label or 'fixed'}.onnx", graph)
            yield path


def _build_sparse_graphs(
    model: Model, network: str, bucket_point_counts: Iterable[int], use_float16: bool
) -> Iterator[tuple[str, bytes]]:
    operator_graph, weights = model.plan(network), model.load_weights()
    builder = operator_graph.kernel_map_builder
    padded = PaddedEngine("onnx-cpu", model, EngineConfig(), (CHECK_POINT_COUNT,), use_float16, network)
    check_agreement(
        padded, CpuEngine(operator_graph, weights, ComputePool()), builder.generate_sample(operator_graph.feature_count)
    )
    for point_count in bucket_point_counts:
        lowering = PaddedLowering(operator_graph, weights, builder.compute_capacities(point_count), use_float16)
        yield str(point_count), lowering.build_model().SerializeToString()
