"""Print each bundled model's memory use as JSON. Run it with `python -m tests.deploy.measure_memory`.

tracemalloc counts the allocations of NumPy and numba exactly, so the result does not depend on the machine's load.
It does not see those of ONNX Runtime, whose inputs are sampled to a bounded size.
"""

import json
import tracemalloc
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.models.repository import ModelRepository
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_gateway.registry import TASKS
from pointserve_placerec.maps.in_memory import InMemoryMap


class NoiseInput(NamedTuple):
    """A box of uniform noise. That is the worst case, since almost no two points share a voxel."""

    size_m: tuple[float, float, float]
    point_count: int
    is_tiled: bool = False  # if so, the box grows along x with the count, so that each tile's memory is constant

    def generate_cloud(self, scale):
        rng, point_count = np.random.default_rng(0), int(scale * self.point_count)
        size_m = np.multiply(self.size_m, (scale if self.is_tiled else 1, 1, 1))
        xyz = (rng.uniform(-0.5, 0.5, (point_count, 3)) * size_m).astype(np.float32)
        return Cloud(xyz, rng.random(point_count, np.float32), units="m", up="z")


NOISE_INPUTS = {
    "2dpass-starter": NoiseInput((480, 2, 2), 150_000, is_tiled=True),
    "aerial-starter": NoiseInput((1100, 12, 6), 40_000, is_tiled=True),
    "pct-indoor": NoiseInput((2, 2, 2), 200_000),
    "hais-starter": NoiseInput((64, 2, 2), 25_000, is_tiled=True),
    "pct-classify": NoiseInput((1, 1, 1), 200_000),
    "pct-parts": NoiseInput((1, 1, 1), 200_000),
    "voloc-starter": NoiseInput((40, 40, 4), 200_000),
}


def measure_model(model):
    """Return one request's peak bytes, their growth per added point, and the admission estimate per point."""
    task, noise = TASKS[model.card.task], NOISE_INPUTS[model.name]
    loaded_model = task.load_model(model, EngineConfig("cpu", ComputePool(1)))
    raw_options = {"frame": "world"} if model.card.architecture == "2dpass" else {}
    options = task.options(**raw_options, **dict.fromkeys(task.path_parameters, "noise"))

    def run_request(cloud):
        if task.name == "locate":
            memory_map = InMemoryMap(model, loaded_model)
            memory_map.add_submap("noise", np.eye(4), cloud)
            memory_map.locate(cloud)
        else:
            loaded_model.pipeline(cloud, options, RequestContext())

    def measure_peak_bytes(cloud):
        tracemalloc.start()
        run_request(cloud)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    run_request(noise.generate_cloud(0.2))  # loads the kernels, which would be traced otherwise
    large_cloud, small_cloud = noise.generate_cloud(2), noise.generate_cloud(1)
    peak_bytes = measure_peak_bytes(large_cloud)
    return {
        "peak_bytes": peak_bytes,
        "bytes_per_point": (peak_bytes - measure_peak_bytes(small_cloud)) / (len(large_cloud) - len(small_cloud)),
        "estimate_per_point": task.estimate_work(large_cloud, options, model.card).memory / len(large_cloud),
    }


if __name__ == "__main__":
    print(json.dumps({name: measure_model(model) for name, model in ModelRepository().models.items()}))
