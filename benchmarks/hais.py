"""Time HAIS: the paper-size U-Net against spconv and the compute-bound minimum, clustering, and large scenes."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tempfile
import time
from typing import Any

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree
from threadpoolctl import threadpool_limits
from torch import nn

from benchmarks.baseline import measure_flop_per_ms
from benchmarks.common import count_flop, create_parser, measure_median_ms, print_report, read_peak_mb
from benchmarks.paper_models import write_hais
from pointserve.cloud import Array, Cloud
from pointserve.engines import EngineConfig, parse_engine_name
from pointserve.formats import list_cloud_files, read_file
from pointserve.geometry.voxel_grid import voxelize
from pointserve.nn.layers import SparseConv
from pointserve.runtime.compute_pool import ComputePool
from pointserve.runtime.malloc import configure_malloc
from pointserve.synthetic.room import generate_cloud
from pointserve.task import RequestContext
from pointserve_instance.hais.checkpoint import RELEASED_CONFIG
from pointserve_instance.hais.clustering import find_connected_components
from pointserve_instance.hais.inputs import build_backbone_inputs, compute_point_features
from pointserve_instance.hais.network import Backbone, ResidualBlock, SkipFusionBlock, UNetLevel
from pointserve_instance.hais.pipeline import HaisPipeline
from pointserve_instance.schemas import InstancesOptions
from tests.support.servers import Server

NETWORK_CONFIG = RELEASED_CONFIG.size


class SpconvBackbone:
    """The backbone on spconv, with the paper's skip concatenations. The input is voxelized by pointserve."""

    def __init__(self, backbone: Backbone) -> None:
        import spconv.pytorch as spconv

        self.backbone, self.spconv, self.layers = backbone, spconv, dict[nn.Module, Any]()

    @torch.no_grad()
    def __call__(self, scene: Cloud) -> torch.Tensor:
        indices, features, _ = compute_point_features(scene.xyz, scene.rgb, NETWORK_CONFIG)
        voxels, extent = voxelize(indices, 1), np.maximum(indices.max(axis=0) + 1, 128).astype(int).tolist()
        coordinates = torch.from_numpy(np.pad(voxels.get_coordinates(), ((0, 0), (1, 0)))).int()
        x = self.spconv.SparseConvTensor(torch.from_numpy(voxels.compute_means(features)), coordinates, extent, 1)
        x = self.backbone.end(self.run_level(self.backbone.unet, self.run_conv(x, "0", self.backbone.stem)).features)
        self.backbone.offset(x)
        return self.backbone.semantic(x)

    def run_conv(
        self, x: Any, key: str, *parts: SparseConv, layer_name: str = "SubMConv3d", **layer_options: int
    ) -> Any:
        if parts[0] not in self.layers:
            weight = torch.cat([part.weight for part in parts], 1)
            side, (inputs, outputs) = round(len(weight) ** (1 / 3)), weight.shape[1:]
            layer = getattr(self.spconv, layer_name)(
                inputs, outputs, side, bias=False, indice_key=key, **layer_options
            ).eval()
            layer.weight.data = weight.reshape(side, side, side, inputs, outputs).movedim(4, 0).contiguous()
            self.layers[parts[0]] = layer
        return self.layers[parts[0]](x)

    def run_level(self, level: UNetLevel, x: Any) -> Any:
        key = str(level.level)
        for block in level.head:
            x = self.run_block(block, x, key)
        if level.is_last:
            return x
        y = self.run_conv(
            x.replace_feature(level.leave(x.features)), "to" + key, level.down, layer_name="SparseConv3d", stride=2
        )
        y = self.run_level(level.inner, y)
        y = self.run_conv(
            y.replace_feature(level.back(y.features)), "to" + key, level.up, layer_name="SparseInverseConv3d"
        )
        x = self.run_skip_fusion(level.join, x, y.features, key)
        for block in level.tail:
            x = self.run_block(block, x, key)
        return x

    def run_block(self, block: ResidualBlock, x: Any, key: str) -> Any:
        y = self.run_conv(x.replace_feature(block.start(x.features)), key, block.first)
        y = self.run_conv(y.replace_feature(block.first.after(y.features).relu()), key, block.second)
        return y.replace_feature(y.features + x.features)

    def run_skip_fusion(self, join: SkipFusionBlock, x: Any, upsampled: torch.Tensor, key: str) -> Any:
        y = self.run_conv(
            x.replace_feature(torch.cat([join.start[0](x.features), join.start[1](upsampled)], 1)), key, *join.first
        )
        y = self.run_conv(y.replace_feature(join.middle(y.features)), key, join.second)
        return y.replace_feature(y.features + join.direct[0](x.features) + join.direct[1](upsampled))


def resample_scene(scene: Cloud, point_count: int) -> Cloud:
    """Resample `scene` to `point_count` points, with 5 mm of Gaussian noise."""
    rng = np.random.default_rng(0)
    indices = np.resize(rng.permutation(len(scene)), point_count)
    return Cloud(scene.xyz[indices] + rng.standard_normal((point_count, 3), np.float32) * 0.005, rgb=scene.rgb[indices])


def measure_paper_model(scenes: list[Cloud], engine: str, directory: Path) -> dict[str, Any]:
    """Seeded weights detect no instances, so the pipeline's time excludes the refiner."""
    network, model = write_hais(directory / "paper-size")
    pipeline = HaisPipeline(model, EngineConfig(parse_engine_name(engine)))
    backbone = pipeline.backbone.engine

    def build_inputs(scene: Cloud) -> dict[str, Array]:
        return build_backbone_inputs(scene.xyz, scene.rgb, NETWORK_CONFIG, ComputePool())[0]

    flop = float(np.median([count_flop(backbone.operator_graph, build_inputs(scene)) for scene in scenes]))
    ms = {
        "CPU compute bound": round(flop / measure_flop_per_ms(), 1),
        backbone.name: measure_median_ms(lambda scene: backbone.run_network(build_inputs(scene)), scenes, 2),
        "whole pipeline": measure_median_ms(
            lambda scene: pipeline(scene, InstancesOptions(), RequestContext()), scenes, 1
        ),
    }
    if backbone.name == "cpu":
        baseline = SpconvBackbone(network.backbone)
        if not np.allclose(baseline(scenes[0]), backbone.run_network(build_inputs(scenes[0]))[0], atol=1e-3):
            sys.exit("the logits differ from the baseline's by more than 1e-3")
        ms["spconv"] = measure_median_ms(baseline, scenes, 1)
    return {"gflop": round(flop / 1e9, 1), "ms": ms}


def measure_clustering() -> dict[str, dict[str, float]]:
    """Cluster 150,000 points around 50 centres. At 1 cm, SciPy's neighbour lists would not fit in memory."""
    rng, metrics = np.random.default_rng(0), {}
    for sigma_m in (0.01, 0.05, 0.2):
        xyz = (rng.uniform(0, 6, (50, 3)).repeat(3000, axis=0) + rng.normal(0, sigma_m, (150_000, 3))).astype(
            np.float32
        )
        metrics[f"{sigma_m * 100:g} cm"] = {
            "pointserve": measure_median_ms(lambda xyz: find_connected_components(xyz, NETWORK_CONFIG.radius), [xyz], 9)
        }
        if sigma_m > 0.01:
            start, tree = time.perf_counter(), cKDTree(xyz)
            connected_components(tree.sparse_distance_matrix(tree, NETWORK_CONFIG.radius, output_type="coo_matrix"))
            metrics[f"{sigma_m * 100:g} cm"]["scipy"] = round(1000 * (time.perf_counter() - start))
    return metrics


def measure_storey(scenes: list[Cloud], side: int) -> dict[str, Any]:
    """Time one cloud made of `side` × `side` scenes of 156,250 points each."""
    scenes = [resample_scene(scene, 156_250) for scene in scenes]
    scenes = [
        Cloud(scene.xyz - np.percentile(scene.xyz, 1, axis=0).astype(np.float32), rgb=scene.rgb) for scene in scenes
    ]
    step, tiled_scenes = (
        np.max([scene.xyz.max(axis=0) for scene in scenes], axis=0),
        [scenes[i % len(scenes)] for i in range(side**2)],
    )
    xyz = np.concatenate([scene.xyz + step * np.float32([*divmod(i, side), 0]) for i, scene in enumerate(tiled_scenes)])
    with Server("--tasks", "instances") as server, server.create_client(timeout=300) as client:
        start = time.perf_counter()
        instances = client.instances(xyz, rgb=np.concatenate([scene.rgb for scene in tiled_scenes])).instances
        return {
            "seconds": round(time.perf_counter() - start, 1),
            "peak MB": read_peak_mb(server),
            "instances": len(instances),
        }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--engine", default="cpu", help="for the paper-size network")
    args = parser.parse_args()
    scenes = [read_file(path) for path in list_cloud_files(args.scans)[:4]] if args.scans else [generate_cloud()]
    configure_malloc()
    torch.set_num_threads(1)
    with threadpool_limits(1), tempfile.TemporaryDirectory() as directory:
        metrics = {
            "paper size": measure_paper_model(scenes, args.engine, Path(directory)),
            "clustering, ms": measure_clustering(),
        }
    storeys = {f"storey of {156_250 * side**2:,} points": measure_storey(scenes, side) for side in (4, 8)}
    print_report(metrics | storeys, args.json)


if __name__ == "__main__":
    main()
