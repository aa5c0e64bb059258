import numpy as np
import pytest
import torch

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput
from pointserve.models.folder import Model
from pointserve.task import RequestContext
from pointserve_partseg.pct.checkpoint import MODELNET40_CLASSES, read_network
from pointserve_partseg.pct.config import PAPER_CONFIG
from pointserve_partseg.pct.network import PctNetwork
from pointserve_partseg.pct.training import import_checkpoint
from pointserve_partseg.task import CLASSIFY


@pytest.fixture(scope="module")
def imported_model(released, tmp_path_factory):
    return Model.open(import_checkpoint(released("pct"), tmp_path_factory.mktemp("models") / "paper").path)


@pytest.fixture(scope="module")
def predict_log_scores(imported_model):
    pipeline = CLASSIFY.load_model(imported_model, EngineConfig()).pipeline

    def run_pipeline(points, **options):
        top = {
            entry["class"]: entry["score"]
            for entry in pipeline(Cloud(points), CLASSIFY.options(top=40, **options), RequestContext()).top
        }
        return np.log([top[name] for name in MODELNET40_CLASSES])

    return run_pipeline


def test_network_has_reference_parameter_count(released):
    assert sum(p.numel() for p in read_network(released("pct")).parameters()) == 2_876_136


def test_pipeline_reproduces_reference_logits(data, predict_log_scores):
    reference = np.load(data / "reference/pct.npz")
    actual = np.array([predict_log_scores(points) for points in reference["points"]])
    assert np.array_equal(actual.argmax(axis=1), reference["labels"])
    expected = torch.tensor(reference["logits"]).log_softmax(1).numpy()
    assert np.abs(actual[reference["logit_rows"]] - expected).max() < 1e-3


def test_pipeline_normalizes_axes_scale_and_offset(data, predict_log_scores):
    points = np.load(data / "reference/pct.npz")["points"][0].astype(float)
    points = (points - points.mean(axis=0)) / np.linalg.norm(points - points.mean(axis=0), axis=1).max()
    z_up = points[:, [0, 2, 1]] * [1, -1, 1] * 750 + [4e5, 5e6, 30]
    assert np.abs(predict_log_scores(z_up, up="z") - predict_log_scores(points)).max() < 0.05


def test_up_axis_is_estimated_unless_cloud_is_already_normalized(imported_model):
    pipeline, xyz = CLASSIFY.load_model(imported_model, EngineConfig()).pipeline, CLASSIFY.generate_cloud().xyz
    normalized = np.random.default_rng(0).permutation(xyz - xyz.mean(axis=0))[:1024]
    normalized /= np.linalg.norm(normalized, axis=1).max()
    dense, unchanged = (pipeline(Cloud(points), CLASSIFY.options(), RequestContext()) for points in (xyz, normalized))
    assert (dense.up, dense.warnings, unchanged.up) == ("z", [], "y") and "it may be z" in unchanged.warnings[0]


def test_import_rejects_other_checkpoint(tmp_path):
    torch.save(PctNetwork(PAPER_CONFIG, "classify", 40).state_dict(), tmp_path / "other.t7")
    with pytest.raises(InvalidInput, match="not the released PCT classifier"):
        read_network(tmp_path / "other.t7")
