"""Time paper-size 2DPASS on one thread, against the same network on spconv and the float32 compute bound."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tempfile
import time
from collections import defaultdict
from typing import Any

import numpy as np
import spconv.pytorch as spconv
import torch
from threadpoolctl import threadpool_limits

from benchmarks.baseline import PAPER_BOUNDS, SpconvNetwork, create_paper_network, measure_flop_per_ms
from benchmarks.common import count_flop, create_parser, load_scans, measure_median_ms, print_report
from pointserve.cloud import Array, Cloud
from pointserve.engines import EngineConfig
from pointserve.engines.cpu import ops
from pointserve.engines.cpu.engine import CpuEngine
from pointserve.engines.onnx.engine import OnnxEngine
from pointserve.geometry.voxels import build_tables
from pointserve.models.folder import MAIN_NETWORK, Model
from pointserve.models.repository import ModelRepository
from pointserve.nn.export import SparseExportSpec, write_model
from pointserve.runtime.compute_pool import ComputePool
from pointserve.runtime.malloc import configure_malloc
from pointserve.sparse.operator_graph import Op, OperatorGraph
from pointserve.task import RequestContext
from pointserve_segmentation.pipeline import generate_network_input, is_inside
from pointserve_segmentation.task import SEGMENT


def measure_stages(model: Model, inputs: list[Array]) -> dict[str, float]:
    """Return each stage's mean milliseconds per scan."""
    stage_ms: dict[str, float] = defaultdict(float)

    def run_timed(name: str, function: Any, *arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        stage_ms[name] += 1000 * (time.perf_counter() - start) / len(inputs)
        return result

    class TimedGraph(OperatorGraph):
        def evaluate_nodes(self, features: Any, evaluate_node: Any) -> Any:
            stage_names = {
                Op.CONV: "linear layers",
                Op.AVERAGE_POOL: "pooling",
                Op.GATHER: "pooling",
                Op.SCATTER_MEAN: "point layer",
            }

            def evaluate_timed(node: Any, *values: Any) -> Any:
                return run_timed(
                    "convolutions" if node.op == Op.CONV and node.table else stage_names[node.op],
                    evaluate_node,
                    node,
                    *values,
                )

            return super().evaluate_nodes(features, evaluate_timed)

    graph = model.plan()
    engine = CpuEngine(TimedGraph(graph.layout, graph.nodes), model.load_weights(), ComputePool(), "cpu")
    for points in inputs:
        tables = run_timed("voxelization and neighbour tables", build_tables, graph.layout, points)
        for level in graph.layout.convolved:
            run_timed("kernel maps", ops.KernelMap.from_table, tables[f"neighbours_{level}"])
        engine.run_network(tables)
    return {name: round(ms, 1) for name, ms in stage_ms.items()}


def run_benchmark(scans: list[Array], directory: Path) -> dict[str, Any]:
    network, card = create_paper_network(), ModelRepository().select_model("segment").card
    card = card.model_copy(
        update={"classes": list(map(str, range(20))), "colours": [(0, 0, 0)] * 20, "label_ids": None}
    )
    export_spec = SparseExportSpec(
        network, build_tables(network.layout, generate_network_input(PAPER_BOUNDS, 1)), network.layout
    )
    model = write_model(network, {MAIN_NETWORK: export_spec}, card, directory / "paper-size")
    inputs, baseline = [scan[is_inside(scan, PAPER_BOUNDS)] for scan in scans], SpconvNetwork(network, spconv).eval()
    engine = CpuEngine(model.plan(), model.load_weights(), ComputePool(), "cpu")
    float32_engine = CpuEngine(model.plan(), model.load_weights(), ComputePool(), "cpu-float32")
    baseline_labels = baseline(torch.from_numpy(inputs[0])).argmax(1).numpy()
    if (agreement := np.mean(baseline_labels == float32_engine.predict_labels(inputs[0]))) < 0.999:
        sys.exit(f"label agreement with the baseline is {agreement:.1%}, below 99.9%")

    pipeline = SEGMENT.load_model(model, EngineConfig(engine="cpu")).pipeline
    flop_per_ms, flop = (
        measure_flop_per_ms(),
        float(np.median([count_flop(engine.operator_graph, points) for points in inputs])),
    )
    ms = {
        "compute bound": round(flop / flop_per_ms, 1),
        "pointserve": measure_median_ms(engine.predict_labels, inputs),
        "pointserve, cpu-float32 engine": measure_median_ms(float32_engine.predict_labels, inputs),
        "pointserve, whole pipeline": measure_median_ms(
            lambda scan: pipeline(Cloud.from_array(scan), SEGMENT.options(), RequestContext()), scans
        ),
        "pointserve, onnx-cpu engine": measure_median_ms(OnnxEngine(model, ComputePool()).predict_labels, inputs, 1),
        "spconv": measure_median_ms(lambda points: baseline(torch.from_numpy(points)).argmax(1), inputs, 1),
    }
    return {
        "gflop": round(flop / 1e9, 1),
        "gflop_per_second": round(flop_per_ms / 1e6),
        "ms": ms,
        "ratio_to_compute_bound": {name: round(value / ms["compute bound"], 2) for name, value in ms.items()},
        "stages_ms": measure_stages(model, inputs),
    }


def main() -> None:
    args = create_parser(__doc__).parse_args()
    configure_malloc()
    torch.set_num_threads(1)
    with threadpool_limits(1), tempfile.TemporaryDirectory() as directory:
        print_report({"2dpass": run_benchmark(load_scans(args.scans, 7), Path(directory))}, args.json)


if __name__ == "__main__":
    main()
