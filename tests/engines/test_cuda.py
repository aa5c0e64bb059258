"""Without a GPU, the kernels run under the Triton language's interpreter, and are also compiled for an H100."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from pointserve.engines import EngineConfig, create_sparse_engine
from pointserve.engines.cuda import bitmap_kernels, clustering_kernels, kernels, sampling_kernels, scan_kernels
from pointserve.engines.cuda.kernel_maps import CudaKernelMapBuilder
from pointserve.engines.cuda.network import FusedNetwork
from pointserve.errors import Unavailable
from pointserve.geometry.voxels import build_tables
from tests.support.networks import compute_torch_logits, generate_points, predict_point_logits
from tests.support.servers import make_clean_environment

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def test_cuda_builder_matches_cpu_tables(network):
    points, batch_indices = generate_points(600, spread=2), np.arange(600, dtype=np.int32) % 2
    expected = build_tables(network.layout, points, batch_indices)
    tables, _ = CudaKernelMapBuilder(network.layout, DEVICE, 2).build_tables(
        *(torch.tensor(a, device=DEVICE) for a in (points, batch_indices))
    )
    assert tables.keys() == expected.keys()
    for name, table in tables.items():
        assert np.allclose(table.cpu(), expected[name], rtol=0, atol=1e-6), name


def test_partly_filled_bucket_matches_torch(network, model):
    padded_points = torch.tensor(generate_points(300, spread=1), device=DEVICE)  # the last 100 are stale rows
    count = torch.tensor([200], dtype=torch.int32, device=DEVICE)
    logits, voxel_indices = FusedNetwork(model.plan(), model.load_weights(), DEVICE)(padded_points, count)
    expected = compute_torch_logits(network, padded_points[:200].cpu().numpy())
    assert np.abs(logits[voxel_indices[:200]].cpu().numpy() - expected).max() < 5e-3 * np.abs(expected).max()


def test_every_kernel_compiles_for_sm_90(tmp_path):
    environment = make_clean_environment(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    script = Path(__file__).with_name("compile_for_hopper.py")
    process = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    jitted = {
        name
        for module in (kernels, bitmap_kernels, clustering_kernels, sampling_kernels, scan_kernels)
        for name, value in vars(module).items()
        if hasattr(value, "fn")
    }
    assert set(process.stdout.split()) == {name for name in jitted if not name.startswith("_")} - {"get_block_rows"}


@pytest.mark.gpu
def test_every_bucket_and_oversized_cloud_match_cpu_across_threads(model):
    gpu, cpu = (create_sparse_engine(model, EngineConfig(name), generate_points(100)) for name in ("auto", "cpu"))
    assert gpu.name == "cuda"
    clouds = [generate_points(count, count) for count in (1, 32_768, 32_769, 200_000, 9000, 300_000)]
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(lambda points: predict_point_logits(gpu, points), clouds * 3))
    for i, points in enumerate(clouds):
        expected = predict_point_logits(cpu, points)
        assert np.abs(actual[i] - expected).max() < 1e-2 * np.abs(expected).max()
        assert all(np.array_equal(actual[i], repeated) for repeated in actual[i :: len(clouds)])
        assert np.array_equal(gpu.predict_labels(points[::-1])[::-1], actual[i].argmax(axis=1))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [250_000, 4_000_000], ids=["in a capture", "without a graph"])
def test_out_of_memory_fails_only_that_request(model, count):
    engine = create_sparse_engine(model, EngineConfig("cuda"), generate_points(100))
    small, large = generate_points(5000), generate_points(count)
    expected = engine.predict_labels(small)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + (30 << 20)) / torch.cuda.mem_get_info()[1]
    )
    try:
        with pytest.raises(Unavailable, match="out of memory"):
            engine.predict_labels(large)
        assert np.array_equal(engine.predict_labels(small), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(engine.predict_labels(large)) == count
