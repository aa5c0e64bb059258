"""Without a GPU, the kernels run under the Triton language's interpreter. `test_cuda.py` compiles them for sm_90."""

import numpy as np
import pytest

from pointserve.engines import EngineConfig, has_gpu, sampling
from pointserve.engines.cuda import sampler as sampler_module
from pointserve.engines.gpu_paths import VARIABLE
from pointserve.errors import Unavailable
from pointserve.geometry.sampling import find_nearest_neighbours, sample_farthest_points

SAMPLER = sampler_module.CudaSampler("cuda" if has_gpu() else "cpu")
RANDOM_XYZ = np.random.default_rng(0).normal(size=(70, 3))
GRID_XYZ = np.random.default_rng(0).integers(0, 3, (40, 3)).astype(np.float32)  # has ties and duplicates


def test_farthest_points_equal_the_cpu_result(monkeypatch):
    monkeypatch.setattr(sampler_module, "SAMPLING_BLOCK_SIZE", 32)
    clouds, first_indices = [RANDOM_XYZ, GRID_XYZ, RANDOM_XYZ[:3], RANDOM_XYZ[:1]], [69, 5, 1, 0]
    samples = SAMPLER.sample_farthest_points(clouds, 10, first_indices)
    for sample, xyz, first_index in zip(samples, clouds, first_indices, strict=True):
        assert np.array_equal(sample, sample_farthest_points(xyz, 10, first_index))


def test_nearest_neighbours_equal_the_cpu_result():
    searches = [
        (RANDOM_XYZ[:19], RANDOM_XYZ, 12),
        (RANDOM_XYZ[:0], RANDOM_XYZ, 3),
        (GRID_XYZ[:9], GRID_XYZ, 5),
        (RANDOM_XYZ[:4], GRID_XYZ[:2], 3),
    ]
    for search, actual in zip(searches, SAMPLER.find_nearest_neighbours(searches), strict=True):
        for actual_table, expected_table in zip(actual, find_nearest_neighbours(*search), strict=True):
            np.testing.assert_array_equal(actual_table, expected_table, strict=True)
    assert SAMPLER.find_nearest_neighbours([]) == []


def test_sampler_needs_its_path_and_a_gpu_engine(monkeypatch):
    monkeypatch.setattr(sampling, "has_gpu", lambda: True)
    monkeypatch.delenv(VARIABLE, raising=False)
    assert sampling.create_gpu_sampler("onnx-cuda", EngineConfig()) is None
    monkeypatch.setenv(VARIABLE, "sampling")
    assert sampling.create_gpu_sampler("onnx-cpu", EngineConfig()) is None
    with pytest.raises(Unavailable, match="sampling cannot start"):
        sampling.create_gpu_sampler("onnx-cuda", EngineConfig(device=99))
