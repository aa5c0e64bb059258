import numpy as np
import pytest
import torch

from pointserve.errors import InvalidInput
from pointserve.models.repository import ModelRepository
from pointserve.synthetic.box_shapes import make_chair_boxes, sample_box_surfaces
from pointserve.training.config import TrainingConfig
from pointserve_instance.hais.config import STARTER_NETWORK_CONFIG, ModelConfig
from pointserve_instance.hais.network import HaisNetwork
from pointserve_instance.hais.training import train_model
from pointserve_instance.hais.training.augmentation import InstanceBank
from pointserve_instance.hais.training.batch_sampler import BatchSampler
from pointserve_instance.hais.training.cad_objects import read_cad_objects
from pointserve_instance.hais.training.losses import HaisLoss
from pointserve_instance.hais.training.scenes import LabelledScene
from pointserve_instance.hais.training.wall_fixtures import WallFixtureSampler
from tests.support.servers import run_pointserve_cli


def generate_labelled_room():
    """Return a floor and two chairs, with instance ids that restart in each class."""
    rng = np.random.default_rng(0)
    surfaces = [
        sample_box_surfaces(boxes, 1200, rng)
        for boxes in ([((0, 0, 0), (3, 3, 0))], make_chair_boxes(0.5, 0.5), make_chair_boxes(2, 2))
    ]
    rows = np.zeros(sum(map(len, surfaces)), [*((axis, "f4") for axis in "xyz"), ("label", "i4"), ("instance", "i4")])
    rows["x"], rows["y"], rows["z"] = np.concatenate(surfaces).T
    rows["label"], rows["instance"] = (np.repeat(values, list(map(len, surfaces))) for values in ([0, 1, 1], [0, 0, 1]))
    return rows


@pytest.fixture
def dataset_directory(tmp_path):
    for split, step in (("train", 1), ("test", -1)):
        (tmp_path / "data" / split).mkdir(parents=True)
        np.save(tmp_path / "data" / split / "room.npy", generate_labelled_room()[::step])
    (tmp_path / "data/classes.txt").write_text("Floor\nchair\nrobot\n")
    return tmp_path / "data"


def test_train_fine_tunes_on_custom_classes(dataset_directory, tmp_path):
    initial_model = ModelRepository().select_model("instances")
    model = train_model(
        TrainingConfig(
            dataset_directory, tmp_path / "mine", 5, steps=3, start_from=initial_model, settings={"rate": "1e-5"}
        )
    )
    config = ModelConfig.from_card(model.card)
    assert (config.usual[0], config.usual[2], config.unseen) == (None, None, ["robot"])
    assert 250 < config.usual[1].point_count < 450 and 0.25 < config.usual[1].radius_m < 0.35
    assert initial_model.card.licence in model.card.licence
    columns = (
        source_model.load_weights()["backbone.semantic.1.weight"][0, :, source_model.card.classes.index("chair")]
        for source_model in (model, initial_model)
    )
    assert np.allclose(*columns, atol=1e-3)
    assert "AP50: " in run_pointserve_cli("evaluate", model.path, dataset_directory).stdout


def test_train_reads_scannet_layout(data, tmp_path):
    card = train_model(TrainingConfig(data / "native/scannet", tmp_path / "mine", 5, steps=2)).card
    assert card.classes[:3] == ["wall", "floor", "cabinet"] and "ScanNet" in card.licence
    assert any(ModelConfig.from_card(card).usual)


def test_each_loss_has_gradients_for_its_head_and_backbone():
    initial_model, rows = ModelRepository().select_model("instances"), generate_labelled_room()
    xyz, labels = np.column_stack([rows[axis] for axis in "xyz"]), np.where(rows["label"], 4, 1)
    room = LabelledScene(xyz, np.full_like(xyz, 128), labels, np.where(rows["label"], rows["instance"], -1))
    sampler = BatchSampler(
        [room], InstanceBank([room], []), WallFixtureSampler([], []), STARTER_NETWORK_CONFIG, 3, 3000
    )
    batch = sampler(np.random.default_rng(0))
    for i in np.unique(batch["instances"])[1:]:
        centres = (batch["xyz"] + batch["offsets"])[batch["instances"] == i]
        assert np.ptp(centres, axis=0).max() < 1e-3
    network = HaisNetwork(STARTER_NETWORK_CONFIG, 20).eval()
    network.load_state_dict({name: torch.tensor(value) for name, value in initial_model.load_weights().items()})
    loss = HaisLoss(network, ModelConfig.from_card(initial_model.card), torch.ones(20))
    losses = loss({name: torch.from_numpy(values) for name, values in batch.items()})
    heads = {"semantic": network.backbone.semantic, "offset": network.backbone.offset}
    for name, head in (heads | {"mask": network.refiner.mask, "score": network.score}).items():
        gradients = torch.autograd.grad(
            losses[name], [next(head.parameters()), network.backbone.stem.weight], retain_graph=True
        )
        assert all(gradient.abs().max() > 0 for gradient in gradients), name


def test_cad_objects_are_scaled_and_lose_underside(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "train/wardrobe").mkdir(parents=True)
    np.save(tmp_path / "train/wardrobe/a.npy", sample_box_surfaces([((-0.3, -0.2, -0.7), (0.3, 0.2, 0.7))], 400, rng))
    ((xyz, _, labels, _),) = read_cad_objects(tmp_path, ["floor", "cabinet"], rng)
    assert 1.65 < xyz[:, 2].max() < 2.25 and abs(xyz[:, 2].min()) < 0.05 and set(labels) == {1}
    centre_heights = xyz[(np.abs(xyz[:, :2]) < 0.15).all(axis=1), 2]
    assert np.sum(centre_heights < 0.5) < np.sum(centre_heights > 1.5) / 2  # a few show through gaps


def test_train_rejects_dataset_without_instances(dataset_directory, tmp_path):
    for settings, cause in (({"stuff": "flor"}, "stuff names 'flor'"), ({"stuff": "floor,chair"}, "has no instances")):
        with pytest.raises(InvalidInput, match=cause):
            train_model(TrainingConfig(dataset_directory, tmp_path / "mine", 5, settings=settings))
    np.save(dataset_directory / "train/room.npy", generate_labelled_room()[["x", "y", "z", "label"]])
    with pytest.raises(InvalidInput, match="no `instance` field"):
        train_model(TrainingConfig(dataset_directory, tmp_path / "mine", 5))
