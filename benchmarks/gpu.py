"""Time the CUDA engine from host points to host labels, against the same network on spconv-triton.

Runs from a bare checkout, given torch with CUDA, numba, scipy, pydantic, safetensors and spconv-triton.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(path) for path in (ROOT, *ROOT.glob("services/*"))]

import copy
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from triton.testing import do_bench

from benchmarks.baseline import PAPER_BOUNDS, SpconvNetwork, create_paper_network, get_weights
from benchmarks.common import count_flop, create_parser, load_scans, measure_median_ms, print_report
from pointserve.cloud import Array, Cloud
from pointserve.engines import check_agreement
from pointserve.engines.cpu.engine import CpuEngine
from pointserve.engines.cuda.engine import BUCKET_POINT_COUNTS, CudaEngine
from pointserve.models.folder import Model
from pointserve.models.repository import ModelRepository
from pointserve.nn.trace import trace_network
from pointserve.runtime.compute_pool import ComputePool, get_cpu_limit
from pointserve.runtime.malloc import configure_malloc
from pointserve.task import RequestContext
from pointserve_segmentation.pipeline import SegmentationPipeline, is_inside
from pointserve_segmentation.preprocessing.preprocessor import ScanPreprocessor
from pointserve_segmentation.schemas import SegmentOptions

CLIENT_COUNT = 8  # as many as the gateway admits on a GPU


def compute_label_agreement(model: Model, scans: list[Array]) -> float:
    """Return the percentage of labels that are equal between this GPU and float32 on the CPU."""
    operator_graph, weights = model.plan(), model.load_weights()
    bounds = np.array([operator_graph.layout.low, operator_graph.layout.high], np.float32)
    gpu, cpu = CudaEngine(operator_graph, weights), CpuEngine(operator_graph, weights, ComputePool(4))
    inputs = [scan[is_inside(scan, bounds)] for scan in scans]
    return round(
        100
        * float(np.concatenate([gpu.predict_labels(points) == cpu.predict_labels(points) for points in inputs]).mean()),
        3,
    )


def measure_throughput(function: Callable[[Any], object], inputs: list[Any]) -> int:
    queue = inputs * (1500 // len(inputs))
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        start = time.perf_counter()
        for _ in executor.map(function, queue):
            pass
    return round(len(queue) / (time.perf_counter() - start))


def measure_cuda_graph_ms(function: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return round(float(do_bench(graph.replay, return_mode="median")), 3)


def measure_device_stages(engine: CudaEngine, points: Array) -> dict[str, float]:
    capacity = next(size for size in BUCKET_POINT_COUNTS if len(points) <= size)
    padded = torch.tensor(np.pad(points, ((0, capacity - len(points)), (0, 0))), device="cuda")
    count = torch.tensor([len(points)], dtype=torch.int32, device="cuda")
    builder = engine.network.kernel_map_builder
    assert builder
    tables = builder.build_tables(padded, count=count)
    return {
        "kernel maps": measure_cuda_graph_ms(lambda: builder.build_tables(padded, count=count)),
        "network": measure_cuda_graph_ms(lambda: engine.network.run_graph(*tables)),
    }


def measure_baseline_ms(network: Any, engine: CudaEngine, inputs: list[Array]) -> float | None:
    if not find_spec("spconv_triton"):
        print("spconv-triton is not installed, so there is no baseline", file=sys.stderr)
        return None
    import spconv_triton.pytorch as spconv

    baseline = SpconvNetwork(copy.deepcopy(network), spconv).cuda().half().eval()

    def predict_labels(points: Array) -> Array:
        return np.asarray(baseline(torch.from_numpy(points).cuda()).argmax(1).cpu())

    if (agreement := np.mean(predict_labels(inputs[0]) == engine.predict_labels(inputs[0]))) < 0.97:
        sys.exit(f"label agreement with the baseline is {agreement:.1%}, below 97%")
    return measure_median_ms(predict_labels, inputs, 5)


def measure_2dpass(scans: list[Array], trained_models: list[Model]) -> dict[str, Any]:
    network = create_paper_network()
    operator_graph, weights = trace_network(network, network.layout), get_weights(network)
    inputs, clouds = [scan[is_inside(scan, PAPER_BOUNDS)] for scan in scans], [Cloud.from_array(scan) for scan in scans]
    engine = CudaEngine(operator_graph, weights)
    check_agreement(engine, CpuEngine(operator_graph, weights, ComputePool(4)), inputs[0])
    preprocessor = ScanPreprocessor.from_card(trained_models[0].card, PAPER_BOUNDS, ComputePool(get_cpu_limit()))
    pipeline, options = SegmentationPipeline(trained_models[0], engine, preprocessor), SegmentOptions()

    def run_pipeline(cloud: Cloud) -> dict[str, float]:
        return pipeline(cloud, options, RequestContext()).timings_ms

    metrics: dict[str, Any] = {
        "ms": measure_median_ms(engine.predict_labels, inputs, 20),
        "pipeline_ms": measure_median_ms(run_pipeline, clouds, 20),
    }
    metrics |= {
        "scans_per_second": measure_throughput(engine.predict_labels, inputs),
        "pipeline_scans_per_second": measure_throughput(run_pipeline, clouds),
    }
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    metrics["gpu_memory_mb"] = {
        "process": (total_bytes - free_bytes) >> 20,
        "tensors": torch.cuda.memory_reserved() >> 20,
    }
    timings = [run_pipeline(cloud) for cloud in clouds * 5]
    metrics["pipeline_stages_ms"] = {
        name: round(float(np.median([timing[name] for timing in timings])), 3) for name in timings[0]
    }
    metrics["device_stages_ms"] = measure_device_stages(engine, inputs[0])

    matrix = torch.randn(8192, 8192, dtype=torch.float16, device="cuda")
    flop_per_ms = 2 * 8192**3 / do_bench(lambda: matrix @ matrix, return_mode="median")
    metrics["compute_bound_ms"] = round(
        float(np.median([count_flop(operator_graph, points) for points in inputs]) / flop_per_ms), 3
    )
    metrics["baseline_ms"] = measure_baseline_ms(network, engine, inputs)
    metrics["equal_labels_percent"] = {model.name: compute_label_agreement(model, scans) for model in trained_models}
    return metrics


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "--models", type=Path, action="append", default=[], help="more trained models to check parity on"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs an NVIDIA GPU, and a build of torch for CUDA")
    configure_malloc()
    trained_models = list(ModelRepository(args.models, tasks=["segment"]).models.values())
    metadata = {"gpu": torch.cuda.get_device_name(), "scans": "real" if args.scans else "generated"}
    metrics = {"2dpass": measure_2dpass(load_scans(args.scans), trained_models) | metadata}
    print_report(metrics, args.json)


if __name__ == "__main__":
    main()
