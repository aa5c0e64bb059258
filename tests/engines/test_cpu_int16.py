"""The `cpu` engine's int16 convolutions, against float32."""

import numpy as np
import pytest

from pointserve.engines import EngineConfig, create_sparse_engine
from pointserve.engines.cpu import int16_dot_product, int16_ops, ops
from pointserve.models.repository import ModelRepository
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_gateway.registry import TASKS
from pointserve_segmentation.aerial.synthetic import generate_survey
from tests.support.networks import generate_points, predict_point_logits

pytestmark = pytest.mark.skipif(not int16_dot_product.IS_SUPPORTED, reason="the processor lacks AVX2")

MAX_RELATIVE_ERROR = 1e-3
MIN_LABEL_AGREEMENT = 0.999


def multiply_in_int16(x, weight):
    pool, weights = (
        ComputePool(),
        int16_ops.Int16Weights.from_dense(weight[None], np.zeros(weight.shape[1], np.float32)),
    )
    quantized = int16_ops.quantize_activations(ops.pad_channels(x), False, pool)
    out = int16_ops.run_operation(quantized, weights, ops.KernelMap(), int16_ops.Int16Epilogue(), pool)
    return out.values[:, : weight.shape[1]]


@pytest.mark.parametrize("point_count", [1, 2, 7, 5000])
def test_logits_are_close_to_float32(model, point_count):
    points = generate_points(point_count)
    actual, expected = (
        predict_point_logits(create_sparse_engine(model, EngineConfig(name), points), points)
        for name in ("cpu", "cpu-float32")
    )
    assert 0 < np.linalg.norm(actual - expected) < MAX_RELATIVE_ERROR * np.linalg.norm(expected)


@pytest.mark.parametrize("in_channels", [1, 7, 8, 9, 33, 512])
def test_inputs_aligned_with_the_weights_do_not_overflow(in_channels):
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), (in_channels, 5))
    x = np.ascontiguousarray(np.vstack([signs.T, -signs.T]))
    assert np.allclose(multiply_in_int16(x, signs), x @ signs, rtol=3e-3, atol=1e-3)


def test_each_row_and_output_channel_has_its_own_scale():
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((9, 20), np.float32), rng.standard_normal((20, 9), np.float32)
    factors = np.float32([0, 1e-12, 1e-6, 1e-3, 1, 1e3, 1e6, 1e9, 1e12])
    actual, tolerances = multiply_in_int16(x * factors[:, None], weight * factors), 5e-3 * np.outer(factors, factors)
    assert (np.abs(actual - x @ weight * np.outer(factors, factors)) <= tolerances).all()


@pytest.mark.parametrize("name", ["2dpass-starter", "hais-starter", "aerial-starter"])
def test_bundled_models_keep_their_float32_labels(name):
    model = ModelRepository().get_model(name)
    task = TASKS[model.card.task]
    cloud = generate_survey(10_000) if name == "aerial-starter" else task.generate_cloud(0.2)
    actual, expected = (
        task.load_model(model, EngineConfig(engine)).pipeline(cloud, task.options(), RequestContext()).labels
        for engine in ("cpu", "cpu-float32")
    )
    assert np.mean(actual == expected) >= MIN_LABEL_AGREEMENT
