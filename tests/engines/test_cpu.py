import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pointserve.engines import EngineConfig, check_agreement, create_sparse_engine, has_gpu
from pointserve.engines.cpu.engine import CpuEngine
from pointserve.errors import Unavailable
from pointserve.runtime.compute_pool import ComputePool
from tests.support.networks import compute_torch_logits, generate_points, predict_point_logits
from tests.support.servers import ROOT, make_clean_environment


@pytest.mark.parametrize("point_count", [1, 2, 7, 5000])
@pytest.mark.parametrize("name", ["cpu-float32", "onnx-cpu"])
def test_cpu_engines_match_torch_for_any_point_count(network, model, name, point_count):
    points = generate_points(point_count)
    engine = create_sparse_engine(model, EngineConfig(name, ComputePool(2)), generate_points(50))
    assert engine.name == name
    assert np.allclose(
        predict_point_logits(engine, points), compute_torch_logits(network, points), atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("name", ["cpu", "cpu-float32"])
def test_logits_are_bit_identical_with_threads_and_concurrent_callers(model, name):
    single_threaded, multi_threaded = (
        CpuEngine(model.plan(), model.load_weights(), ComputePool(size), name) for size in (1, 3)
    )
    clouds = [generate_points(30_000, seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as executor:
        for points, logits in zip(
            clouds, executor.map(lambda cloud: predict_point_logits(multi_threaded, cloud), clouds), strict=True
        ):
            assert np.array_equal(logits, predict_point_logits(single_threaded, points))


def test_kernels_compiled_without_avx_match_torch(model, network, tmp_path):
    script = (
        "import sys, pathlib, numpy; from pointserve.engines import *; from pointserve.runtime.simd import LANES;"
        "points = numpy.load('points.npy'); assert LANES == 16;"
        "engine = create_sparse_engine(Model.open(pathlib.Path(sys.argv[1])), EngineConfig('cpu'), points);"
        "logits, voxel_indices = engine.predict_logits(points);"
        "numpy.save('logits.npy', logits[voxel_indices])"
    )
    np.save(tmp_path / "points.npy", points := generate_points(900))
    environment = make_clean_environment(
        NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path.parent / "generic"), PYTHONPATH=str(ROOT)
    )
    subprocess.run([sys.executable, "-c", script, model.path], cwd=tmp_path, env=environment, check=True)
    assert np.allclose(np.load(tmp_path / "logits.npy"), compute_torch_logits(network, points), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("weight_scale", [1.2, np.nan])
def test_agreement_check_rejects_wrong_logits(model, weight_scale):
    weights = model.load_weights()
    corrupted = weights | {"classify.weight": weights["classify.weight"] * weight_scale}
    with pytest.raises(Unavailable, match="differ from the CPU's"):
        check_agreement(
            *(CpuEngine(model.plan(), item, ComputePool()) for item in (corrupted, weights)), generate_points(100)
        )


@pytest.mark.parametrize("name", ["cuda", "onnx-cuda", "onnx-tensorrt"])
def test_explicit_gpu_engine_starts_or_raises_without_fallback(model, name, tmp_path):
    try:
        assert (
            create_sparse_engine(model, EngineConfig(name, data_directory=tmp_path), generate_points(100)).name == name
        )
        assert has_gpu()
    except Unavailable as error:
        assert name in str(error)
