"""The U-Net's operators on every engine. Without a GPU, the CUDA kernels run under their interpreter."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

from pointserve.engines import EngineConfig, check_agreement, create_sparse_engine, unet
from pointserve.engines.cuda.network import FusedNetwork
from pointserve.engines.cuda.ops import RowCount
from pointserve.engines.cuda.sorted_kernel_maps import CudaSortedKernelMapBuilder
from pointserve.engines.onnx.export import export_padded_graphs
from pointserve.engines.unet import UNetInputs, build_unet_tables, run_unet
from pointserve.geometry.voxel_grid import voxelize
from pointserve.geometry.voxels import get_level_sizes
from pointserve.nn.sparse_conv import apply_sparse_conv
from pointserve.runtime.compute_pool import ComputePool
from pointserve.sparse.sorted_kernel_maps import build_unet_kernel_maps
from pointserve.task import RequestContext
from pointserve_instance.hais.config import ClassStatistics, ModelConfig, NetworkConfig
from pointserve_instance.hais.inputs import generate_sample_inputs
from pointserve_instance.hais.network import HaisNetwork
from pointserve_instance.hais.training import write_hais_model
from tests.support.networks import randomize_weights

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# No width is a multiple of the SIMD width.
NETWORK_CONFIG = NetworkConfig(0.05, (20, 36), refiner=24, blocks=1, radius=0.06, fewest=10)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    config = ModelConfig(size=NETWORK_CONFIG, usual=[None, ClassStatistics(100, 0.3)])
    card_fields = {"training_data": "none", "licence": "none"}
    return write_hais_model(
        randomize_weights(HaisNetwork(NETWORK_CONFIG, 2)),
        config,
        tmp_path_factory.mktemp("m") / "tiny",
        classes=["a", "b"],
        **card_fields,
    )


@pytest.mark.parametrize("extent", [(6, 8, 4), (7, 8, 5)])
def test_sparse_conv_matches_dense_conv_and_gradients(extent):
    torch.manual_seed(0)
    voxels = voxelize(np.argwhere(np.random.default_rng(0).random(extent) < 0.3), 1)
    inputs = {
        name: torch.from_numpy(table) for name, table in build_unet_kernel_maps(voxels, 2, np.array(extent)).items()
    }
    x, *kernels = (
        torch.randn(shape, requires_grad=True) for shape in ((len(voxels), 3), (27, 3, 4), (8, 4, 5), (8, 5, 2))
    )
    actual = x
    for kernel, table in zip(kernels, ("neighbours_0", "down_0_1", "up_1_0"), strict=True):
        actual = apply_sparse_conv(actual, kernel, inputs[table])

    coordinates, grid, mask = tuple(voxels.get_coordinates().T), torch.zeros(*extent, 3), torch.zeros(extent)
    grid[coordinates], mask[coordinates] = x, 1
    grid = functional.conv3d(grid.movedim(3, 0), kernels[0].permute(2, 1, 0).reshape(4, 3, 3, 3, 3), padding=1) * mask
    grid = functional.conv3d(grid, kernels[1].permute(2, 1, 0).reshape(5, 4, 2, 2, 2), stride=2)
    grid = functional.conv_transpose3d(grid, kernels[2].permute(1, 2, 0).reshape(5, 2, 2, 2, 2), stride=2)
    expected = functional.pad(grid, (0, 1) * 3).movedim(0, 3)[coordinates]
    gradients = (torch.autograd.grad(out.square().sum(), [x, *kernels]) for out in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
    for a, b in zip(*gradients, strict=True):
        assert (a - b).abs().max() < 1e-4 * b.abs().max()


def test_empty_level_keeps_one_padding_voxel():
    inputs = build_unet_kernel_maps(voxelize(np.array([[2, 0, 0], [0, 2, 0]]), 1), 2, np.array([3, 3, 3]))
    assert (inputs["down_0_1"].tolist(), inputs["up_1_0"].max()) == ([[-1]] * 8, -1)


@pytest.mark.parametrize("name", ["model", "refiner"])
def test_cuda_kernels_match_cpu_outputs(model, name):
    voxels = voxelize(np.argwhere(np.ones((5, 5, 2))), 1)
    inputs = build_unet_kernel_maps(voxels, 2) | {
        "features": np.random.default_rng(0).random((len(voxels), model.plan(name).feature_count), np.float32)
    }
    rows = {level: RowCount(size) for level, size in get_level_sizes(inputs).items()}
    network = FusedNetwork(model.plan(name), model.load_weights(), DEVICE)
    outputs = network.run_graph({key: torch.tensor(table, device=DEVICE) for key, table in inputs.items()}, rows)
    for actual, expected in zip(
        outputs, create_sparse_engine(model, EngineConfig("cpu"), inputs, name).run_network(inputs), strict=True
    ):
        assert np.abs(actual.float().cpu().numpy() - expected).max() < 1e-2 * np.abs(expected).max()


@pytest.mark.parametrize("has_extent", [False, True])
def test_cuda_builder_matches_cpu_tables(has_extent):
    rng = np.random.default_rng(0)
    coordinates = (rng.random((150, 3)) * [11, 9, 5]).astype(int).astype(np.float32)
    inputs = UNetInputs(coordinates, rng.random((150, 4), np.float32), np.array([11, 9, 5]) if has_extent else None)
    expected, expected_indices = build_unet_tables(inputs, 3, ComputePool())
    tables, _, voxel_indices = CudaSortedKernelMapBuilder(3, DEVICE).build_tables(
        *(torch.tensor(array, device=DEVICE) for array in (*inputs[:2], np.zeros(150, np.int64))),
        torch.tensor(inputs.extent[None], device=DEVICE) if has_extent else None,
    )
    assert tables.keys() == expected.keys()
    assert np.array_equal(voxel_indices.cpu(), expected_indices)
    assert np.allclose(tables.pop("features").cpu(), expected["features"], rtol=0, atol=1e-6)
    for name, table in tables.items():  # with an extent, a coarse level ends with one padding voxel
        assert np.array_equal(table[:, : expected[name].shape[1]].cpu(), expected[name]), name


def test_batch_of_clouds_matches_separate_cpu_calls(model, monkeypatch):
    rng, extent = np.random.default_rng(0), np.array([5, 4, 2])
    batch = [
        UNetInputs(np.floor(rng.random((n, 3)) * extent).astype(np.float32), rng.random((n, 8), np.float32), extent)
        for n in (30, 1, 20)
    ]
    cpu = create_sparse_engine(model, EngineConfig("cpu-float32"), {})
    network = FusedNetwork(model.plan(), model.load_weights(), DEVICE)
    network.builds_unet_tables = True  # in place of `CudaEngine`, which needs a GPU
    monkeypatch.setattr(unet, "MAX_BATCH_POINT_COUNT", 40)  # so that the last cloud starts another batch
    results = (run_unet(engine, batch, 2, ComputePool(), RequestContext()) for engine in (network, cpu))
    for actual, expected in zip(*results, strict=True):
        assert np.array_equal(actual.voxel_indices, expected.voxel_indices)
        for a, b in zip(actual.values, expected.values, strict=True):
            assert np.abs(a - b).max() < 1e-2 * np.abs(b).max()


def test_both_networks_export_with_fixed_shapes(model, tmp_path):
    paths = list(export_padded_graphs(model, tmp_path, [2048]))
    assert [path.name for path in paths] == ["tiny-2048.onnx", "tiny-refiner-2048.onnx"]
    for path in paths:
        assert all(
            isinstance(n, int)
            for model_input in onnxruntime.InferenceSession(path).get_inputs()
            for n in model_input.shape
        )


@pytest.mark.gpu
def test_cuda_engine_runs_both_networks(model):
    for name, inputs in generate_sample_inputs(NETWORK_CONFIG).items():
        gpu, cpu = (create_sparse_engine(model, EngineConfig(engine), inputs, name) for engine in ("auto", "cpu"))
        assert gpu.name == "cuda"
        check_agreement(gpu, cpu, inputs)
