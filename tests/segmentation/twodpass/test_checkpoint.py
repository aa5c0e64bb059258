from pathlib import Path

import numpy as np
import pytest
import torch

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig, create_sparse_engine
from pointserve.errors import InvalidInput
from pointserve.models.folder import Model
from pointserve.nn.checkpoints import read_checkpoint
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_segmentation.pipeline import is_inside
from pointserve_segmentation.task import SEGMENT
from pointserve_segmentation.twodpass.checkpoint import read_network
from pointserve_segmentation.twodpass.config import NETWORK_CONFIGS
from pointserve_segmentation.twodpass.network import TwoDPassNetwork
from pointserve_segmentation.twodpass.training import import_checkpoint
from tests.support.networks import predict_point_logits
from tests.support.servers import run_pointserve_cli


@pytest.fixture(scope="module")
def checkpoint(released, tmp_path_factory):
    path = tmp_path_factory.mktemp("released") / "best_model.ckpt"
    path.write_bytes(released("2dpass").read_bytes())
    return path


@pytest.fixture(scope="module")
def imported_model(checkpoint):
    run_pointserve_cli("models", "import", "2dpass", checkpoint, "--name", "paper", "--models", checkpoint.parent)
    return Model.open(checkpoint.parent / "paper")


@pytest.mark.parametrize(
    ("name", "class_count", "parameter_count"),
    [
        ("kitti-small", 20, 1_933_460),
        ("kitti-large", 20, 45_615_252),
        ("nuscenes-small", 17, 11_462_673),
        ("nuscenes-large", 17, 45_614_865),
    ],
)
def test_parameter_counts_match_paper(name, class_count, parameter_count):
    with torch.device("meta"):
        assert (
            sum(p.numel() for p in TwoDPassNetwork(NETWORK_CONFIGS[name], class_count).parameters()) == parameter_count
        )


@pytest.mark.parametrize("engine", ["onnx-cpu", "cpu-float32"])
def test_imported_model_reproduces_reference_logits(data, imported_model, engine):
    reference, network_config, engine_config = (
        np.load(data / "reference/2dpass.npz"),
        NETWORK_CONFIGS["kitti-small"],
        EngineConfig(engine, ComputePool(2)),
    )
    points = reference["points"]
    inside, logits = (
        is_inside(points, np.float32([network_config.low, network_config.high])),
        np.zeros((len(points), 20)),
    )
    logits[inside] = predict_point_logits(
        create_sparse_engine(imported_model, engine_config, points[inside][:100]), points[inside]
    )
    assert np.abs(logits[reference["logit_rows"]] - reference["logits"]).max() < 3e-3
    result = SEGMENT.load_model(imported_model, engine_config).pipeline(
        Cloud.from_array(points), SEGMENT.options(), RequestContext()
    )
    assert np.mean(result.labels[inside] == reference["labels"][inside]) >= 0.999
    assert result.classes[:2] == ["unlabeled", "car"]


def test_import_reads_spconv_cpu_kernel_layout(checkpoint, tmp_path):
    state = read_checkpoint(checkpoint)["state_dict"]
    cpu_kernels = {key: value.permute(1, 2, 3, 0, 4) for key, value in state.items() if value.shape[1:4] == (3, 3, 3)}
    torch.save(state | cpu_kernels, tmp_path / "cpu.ckpt")
    torch.testing.assert_close(
        read_network(tmp_path / "cpu.ckpt")[0].state_dict(), read_network(checkpoint)[0].state_dict()
    )


def test_import_detects_six_stage_nuscenes_model(checkpoint, tmp_path):
    state = read_checkpoint(checkpoint)["state_dict"]
    state |= {key.replace("spv_enc.3", f"spv_enc.{i}"): value for key, value in state.items() for i in (4, 5)}
    state["model_3d.classifier.0.weight"] = state["model_3d.classifier.0.weight"].repeat(1, 2)[:, :384]
    state |= {key: state[key][:17] for key in ("model_3d.classifier.2.weight", "model_3d.classifier.2.bias")}
    torch.save({"state_dict": state}, tmp_path / "six.ckpt")
    card = import_checkpoint(tmp_path / "six.ckpt", tmp_path / "six").card
    assert (card.classes[11], card.intensity_scale, card.sensor_height) == ("driveable_surface", 255, 1.84)
    assert (card.spacing, card.training_splits) == (0.06, {"nuScenes": ["train"]})
    assert (card.network["scales"], card.network["cells"]) == ([2, 4, 8, 16, 16, 16], [1000, 1000, 70])


@pytest.mark.parametrize("zipped", [True, False])
def test_import_does_not_execute_pickled_code(tmp_path, zipped):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"state_dict": {}, "hook": Touch()}, tmp_path / "a.ckpt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InvalidInput):
        read_network(tmp_path / "a.ckpt")
    assert not (tmp_path / "ran").exists()


def test_import_rejects_truncated_or_foreign_file_without_writing(checkpoint, tmp_path):
    (tmp_path / "cut.ckpt").write_bytes(checkpoint.read_bytes()[:100_000])
    torch.save({"state_dict": {"conv.weight": torch.ones(3)}}, tmp_path / "other.ckpt")
    for name, cause in (("cut.ckpt", "cut short"), ("other.ckpt", "not a 2DPASS checkpoint")):
        with pytest.raises(InvalidInput, match=cause):
            import_checkpoint(tmp_path / name, tmp_path / "models/a")
    assert not (tmp_path / "models").exists()
