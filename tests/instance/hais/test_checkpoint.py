import numpy as np
import pytest
import torch

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput
from pointserve.models.folder import Model
from pointserve.nn.checkpoints import read_checkpoint
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_instance.hais.backbone_inference import choose_downsampling_size
from pointserve_instance.hais.checkpoint import RELEASED_CONFIG, read_network
from pointserve_instance.hais.inputs import Proposals, build_backbone_inputs
from pointserve_instance.hais.network import HaisNetwork
from pointserve_instance.hais.pipeline import HaisPipeline
from pointserve_instance.schemas import InstancesOptions
from tests.support.servers import run_pointserve_cli


@pytest.fixture(scope="module")
def imported_model(released):
    checkpoint = released("hais")
    run_pointserve_cli("models", "import", "hais", checkpoint, "--name", "hais", "--models", checkpoint.parent)
    return Model.open(checkpoint.parent / "hais")


def test_released_config_has_paper_parameter_count():
    with torch.device("meta"):
        assert sum(p.numel() for p in HaisNetwork(RELEASED_CONFIG.size, 20).parameters()) == 30_837_785


@pytest.mark.parametrize("engine", ["cpu-float32", "onnx-cpu"])
def test_imported_networks_match_reference_outputs(data, imported_model, engine):
    reference = np.load(data / "reference/hais.npz")
    pipeline = HaisPipeline(imported_model, EngineConfig(engine, ComputePool(2)))
    xyz = reference["points"] - reference["points"].mean(axis=0)
    inputs, voxel_indices = build_backbone_inputs(xyz, reference["rgb"], RELEASED_CONFIG.size, ComputePool())
    logits, offsets, features = (values[voxel_indices] for values in pipeline.backbone.engine.run_network(inputs))
    assert np.abs(logits[reference["logit_rows"]] - reference["logits"]).max() < 2e-3
    assert np.abs(offsets[reference["logit_rows"]] - reference["offsets"]).max() < 2e-4
    masks, scores = pipeline.refiner(xyz, features, Proposals(reference["proposal_rows"], reference["proposal_starts"]))
    assert np.abs(masks - reference["mask_logits"]).max() < 2e-3
    assert np.abs(scores - reference["score_logits"]).max() < 2e-3


def test_pipeline_labels_match_reference_semantic_head(data, imported_model):
    reference = np.load(data / "reference/hais.npz")
    result = HaisPipeline(imported_model, EngineConfig("cpu-float32"))(
        Cloud(reference["points"], rgb=reference["rgb"]), InstancesOptions(), RequestContext()
    )
    assert np.mean(result.labels == reference["labels"]) >= 0.9995
    assert result.classes[:3] == ["wall", "floor", "cabinet"]


@pytest.mark.parametrize(("density", "is_downsampled"), [(800, False), (3400, False), (4200, True), (25_000, True)])
def test_downsampling_applies_only_well_above_scannet_density(density, is_downsampled):
    plane_xy = np.random.default_rng(0).uniform(0, 2, (4 * density, 2))
    xyz = (plane_xy @ np.linalg.qr([[1, 0.3], [0.1, 1], [0.2, -0.1]])[0].T).astype(np.float32)
    assert bool(choose_downsampling_size(xyz, RELEASED_CONFIG.size)) == is_downsampled


def test_softgroup_checkpoint_imports_same_weights(released, tmp_path):
    renamed = {"intra_ins_unet": "tiny_unet", "intra_ins_outputlayer": "tiny_unet_outputlayer"}
    renamed["score_linear"], converted = "iou_score_linear", {}
    for key, value in read_checkpoint(released("hais"))["net"].items():
        module, rest = key.split(".", 1)
        converted[f"module.{renamed.get(module, module)}.{rest}"] = (
            value.permute(4, 0, 1, 2, 3) if value.ndim == 5 else value
        )
    torch.save(converted, tmp_path / "softgroup.pth")
    actual, expected = (read_network(path).state_dict() for path in (tmp_path / "softgroup.pth", released("hais")))
    assert all(torch.equal(actual[key], value) for key, value in expected.items())


def test_import_rejects_checkpoint_of_other_architecture(released):
    with pytest.raises(InvalidInput, match=r"not the released HAIS model: it has no tensor input_conv\.0"):
        read_network(released("pct"))
