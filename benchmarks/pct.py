"""Time the paper-size PCT classifier against its reference implementation, and the bundled model's batching."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional

from benchmarks.baseline import measure_flop_per_ms
from benchmarks.common import create_parser, measure_median_ms, print_report
from benchmarks.paper_models import write_pct
from pointserve.cloud import Array, Cloud
from pointserve.engines import EngineConfig, parse_engine_name
from pointserve.formats import list_cloud_files, read_file
from pointserve.geometry.sampling import sample_farthest_points
from pointserve.nn.dense import ChannelsLastBatchNorm, Dense
from pointserve.runtime.malloc import configure_malloc
from pointserve.task import RequestContext
from pointserve_partseg.pct.config import PAPER_CONFIG
from pointserve_partseg.pct.network import PctNetwork
from pointserve_partseg.synthetic import generate_cloud
from pointserve_partseg.task import CLASSIFY
from tests.support.servers import Server

REFERENCE_FLOP = 4.4e9  # per shape, in the reference implementation


def run_reference(network: PctNetwork, points: Array) -> Tensor:
    """Run plain torch as the released code does, gathering each group before its first layer.

    The released sampler has no CPU implementation, so this uses `sample_farthest_points`.
    """

    def apply_batch_norm(x: Tensor, layer: ChannelsLastBatchNorm) -> Tensor:
        flat = functional.batch_norm(x.flatten(0, -2), layer.running_mean, layer.running_var, layer.weight, layer.bias)
        return flat.view_as(x)

    def apply_dense(x: Tensor, layer: Dense) -> Tensor:
        out = functional.linear(x, layer.weight.T, layer.bias)
        return layer.apply_activation(out if layer.norm is None else apply_batch_norm(out, layer.norm))

    xyz = torch.from_numpy(points)
    x = apply_dense(apply_dense(xyz, network.stem[0]), network.stem[1])
    for group_config, group in zip(PAPER_CONFIG.groups, network.groups, strict=True):
        centres = sample_farthest_points(
            xyz.numpy(), group_config.centres, excluded_mask=xyz.square().sum(1).numpy() <= 1e-3
        )
        neighbour_features = x[
            torch.cdist(xyz[centres], xyz).topk(group_config.neighbours, largest=False, sorted=False)[1]
        ]
        centre_features = x[centres, None].expand_as(neighbour_features)
        first = apply_batch_norm(
            torch.cat([neighbour_features - centre_features, centre_features], 2)
            @ torch.cat([group.difference, group.centre]),
            group.norm,
        )
        x, xyz = apply_dense(first.relu(), group.second).amax(1), xyz[centres]
    layers, y = [], apply_dense(apply_dense(x, network.lead[0]), network.lead[1])
    for attention in network.attention:
        weights = ((y @ attention.query) @ (y @ attention.query).T).softmax(1)
        attended = (weights / (1e-9 + weights.sum(0))).T @ apply_dense(y, attention.value)
        layers.append(y := y + apply_dense(y - attended, attention.out))
    pooled = apply_dense(torch.cat([*layers, x], 1), network.fuse).amax(0, keepdim=True)
    return apply_dense(apply_dense(apply_dense(pooled, network.first), network.second), network.classify)[0]


def measure_paper_model(shapes: list[Array], engine: str, directory: Path) -> dict[str, Any]:
    network, model = write_pct(directory / "paper-size")
    pipeline = CLASSIFY.load_model(model, EngineConfig(parse_engine_name(engine))).pipeline

    def predict_top_score(points: Array) -> float:
        return pipeline(Cloud(points), CLASSIFY.options(up="y"), RequestContext()).top[0]["score"]

    if not np.isclose(predict_top_score(shapes[0]), run_reference(network, shapes[0]).softmax(0).max(), rtol=1e-4):
        sys.exit("the top score differs from the baseline's")
    metrics = {
        "CPU compute bound, ms": round(REFERENCE_FLOP / measure_flop_per_ms(), 1),
        "pointserve, ms": measure_median_ms(predict_top_score, shapes),
        "torch, ms": measure_median_ms(partial(run_reference, network), shapes),
    }
    return metrics | (
        {} if engine.endswith("cpu") else {"shapes per second": measure_throughput(predict_top_score, shapes, 64)}
    )


def measure_throughput(function: Any, inputs: list[Array], client_count: int) -> int:
    with ThreadPoolExecutor(client_count) as pool:
        start = time.perf_counter()
        count = len(list(pool.map(function, inputs * 10 * client_count)))
    return round(count / (time.perf_counter() - start))


def measure_batching(shapes: list[Array]) -> dict[str, int]:
    with Server("--tasks", "classify") as server, server.create_client() as client:
        return {
            f"{client_count} clients": measure_throughput(client.classify, shapes, client_count)
            for client_count in (1, 8)
        }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--engine", default="cpu", help="for the paper-size network")
    args = parser.parse_args()
    files = list_cloud_files(args.scans) if args.scans else []
    clouds = [read_file(path) for path in files[:: -(-len(files) // 8)]] if files else [generate_cloud()]
    shapes = [np.random.default_rng(0).permutation(cloud.xyz)[:1024].astype(np.float32) for cloud in clouds]
    shapes = [centred / np.linalg.norm(centred, axis=1).max() for centred in (xyz - xyz.mean(0) for xyz in shapes)]
    configure_malloc()
    torch.set_num_threads(1)
    with threadpool_limits(1), tempfile.TemporaryDirectory() as directory:
        metrics = {"paper size": measure_paper_model(shapes, args.engine, Path(directory))}
    print_report(metrics | {"shapes per second": measure_batching(shapes)}, args.json)


if __name__ == "__main__":
    main()
