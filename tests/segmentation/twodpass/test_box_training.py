import numpy as np
import pytest
import torch

from pointserve.errors import InvalidInput
from pointserve.training.config import TrainingConfig
from pointserve_segmentation.datasets import open_dataset
from pointserve_segmentation.datasets.boxes import BACKGROUND_LABEL
from pointserve_segmentation.synthetic import ROAD_Z_M, generate_street_scan
from pointserve_segmentation.twodpass.training import generated_objects, train_model
from pointserve_segmentation.twodpass.training.box_supervision import combine_datasets
from pointserve_segmentation.twodpass.training.losses import (
    compute_background_loss,
    compute_box_class_loss,
    compute_retention_loss,
)
from pointserve_segmentation.twodpass.training.object_pasting import ObjectPaster, RecordedObject
from pointserve_segmentation.twodpass.training.training_scan import LABEL, make_training_scan


@pytest.fixture
def box_directory(tmp_path):
    for name in ("points", "labels"):
        (tmp_path / "boxes/train" / name).mkdir(parents=True)
    generate_street_scan(0.1).tofile(tmp_path / "boxes/train/points/a.bin")
    (tmp_path / "boxes/train/labels/a.txt").write_text("0 3 -1 30 2 1.5 0 Car\n0 -3 -1 30 2 1.5 0 Forklift\n")
    return tmp_path / "boxes"


def test_background_loss_is_negative_log_probability_of_classes_without_boxes():
    logits = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]).log()
    assert compute_background_loss(logits, torch.tensor([3, 0]), [1]).item() == pytest.approx(-3 * np.log(0.7))


def test_box_class_loss_counts_false_positives_on_background_but_not_on_unlabelled_points():
    logits, rows = 30 * torch.eye(3), torch.tensor([1, 1, 0, 2])
    losses = [
        compute_box_class_loss(logits, rows, torch.tensor([1, label, 2, 0]), [1]).item()
        for label in (-1, BACKGROUND_LABEL)
    ]
    assert losses == pytest.approx([0, (1 / 2 + 1 / 3) / 2], abs=1e-6)  # IoUs of 1/2 and 2/3


def test_retention_loss_ignores_box_classes_and_uncounted_rows():
    initial = 2 * torch.tensor([[0.9, 1.0, 0.1], [0.5, 1.0, 0.5]]).log()
    current = 2 * torch.tensor([[0.5, 9.0, 0.5], [0.1, 1.0, 0.9]]).log()
    divergence = 0.9 * np.log(0.9 / 0.5) + 0.1 * np.log(0.1 / 0.5)
    assert compute_retention_loss(current, initial, torch.tensor([5, 0]), [1]).item() == pytest.approx(4 * divergence)


def test_retain_needs_initial_model_with_same_classes(box_directory, starter, tmp_path):
    with pytest.raises(InvalidInput, match="same classes"):
        train_model(TrainingConfig(box_directory, tmp_path / "a", 1, start_from=starter, settings={"retain": "1"}))


def test_retained_model_is_exported_without_initial_network(box_directory, starter, tmp_path, capsys):
    (box_directory / "train/labels/a.txt").write_text("0 3 -1 30 2 1.5 0 Car\n")
    settings = {"points": "2000", "sector": "90", "retain": "1", "no_intensity": "1", "freeze_norms": "true"}
    model = train_model(
        TrainingConfig(box_directory, tmp_path / "a", 1, steps=1, start_from=starter, settings=settings)
    )
    assert (
        float(capsys.readouterr().out.split("retention ")[1].split()[0]) > 0
    )  # only the initial network has intensity
    assert model.load_weights().keys() == starter.load_weights().keys()


def test_rays_hit_nearest_capsule_surface():
    shape = np.array([(10, 0, -1, 10, 0, 1, 0.5, 0, 0), (5, 0, 0, 5, 0, 0, 0.1, 0, 0)], float)
    directions = np.array([(1, 0, 0), (np.cos(0.03), np.sin(0.03), 0), (0, 1, 0), (-1, 0, 0)])
    ranges, capsule_indices = generated_objects.cast_rays(directions, shape)
    assert ranges == pytest.approx([4.9, 9.5955, np.inf, np.inf], abs=1e-3)
    assert capsule_indices[:2].tolist() == [1, 0]


def test_pasted_objects_stand_on_ground_and_occlude_scan():
    points = generate_street_scan(0.5)
    scan = make_training_scan(points, np.zeros(len(points)))
    y, z = np.mgrid[-0.3:0.3:0.03, 0.1:1.5:0.05].reshape(2, -1)
    generators = ObjectPaster.from_scans([scan], ["road", "person", "bicyclist", "bicycle", "sign"], 0).generators
    paster = ObjectPaster({4: [RecordedObject(np.column_stack([0 * y, y, z, 0 * y]), 8.0)]}, generators, 60)
    pasted = paster(scan, np.random.default_rng(0))
    objects = pasted[pasted[:, LABEL] != 0]
    assert set(objects[:, LABEL]) == {BACKGROUND_LABEL, 1, 2, 3, 4}
    assert np.percentile(objects[:, 2], 1) > ROAD_Z_M - 0.1 and objects[:, 2].max() < ROAD_Z_M + 3.5
    assert not scan[:, LABEL].any()

    def get_ray_keys(xyz):
        """Return each point's elevation and its azimuth step, which identify a ray of the synthetic sensor."""
        elevations = np.degrees(np.arctan2(xyz[:, 2], np.hypot(xyz[:, 0], xyz[:, 1]))) + 0.0123
        return list(zip(elevations.round(1), (np.arctan2(xyz[:, 1], xyz[:, 0]) * 475 / np.pi).round(), strict=True))

    ray_keys = get_ray_keys(pasted)
    assert len(set(ray_keys)) == len(ray_keys) and set(ray_keys) <= set(get_ray_keys(scan))


def test_teacher_labels_background_but_never_with_box_class(box_directory, starter):
    data = combine_datasets(open_dataset(box_directory, None, training=True), None, starter)
    classes, (cloud, labels, _) = data.merged.classes, data.merged.samples[0].read()
    assert [classes[label] for label in data.box_labels] == ["car", "Forklift"]
    teacher_labels, is_background = data.teacher.label_background(cloud, labels), labels == BACKGROUND_LABEL
    assert np.array_equal(teacher_labels[~is_background], labels[~is_background])
    assert {BACKGROUND_LABEL, classes.index("road")} <= set(teacher_labels[is_background])
    assert not np.isin(teacher_labels[is_background], data.box_labels).any()


def test_fine_tuning_on_boxes_keeps_classes_and_frozen_norms(box_directory, starter, tmp_path, capsys):
    settings = {"points": "2000", "sector": "90", "freeze_norms": "true", "stage_losses": "false"}
    model = train_model(
        TrainingConfig(box_directory, tmp_path / "a", 1, steps=2, start_from=starter, settings=settings)
    )
    assert "background" in capsys.readouterr().out
    assert model.card.classes == [*starter.card.classes, "Forklift"]
    assert len(set(model.card.label_ids)) == len(model.card.classes)
    before, after = starter.load_weights(), model.load_weights()
    assert np.array_equal(after["stem_points.before.running_mean"], before["stem_points.before.running_mean"])
    assert not np.array_equal(after["stem_points.weight"], before["stem_points.weight"])


def test_training_on_boxes_from_scratch_adds_background_class(box_directory, tmp_path):
    settings = {"width": "8", "scales": "2,4", "points": "2000"}
    model = train_model(TrainingConfig(box_directory, tmp_path / "a", 1, steps=2, settings=settings))
    assert model.card.classes == ["Car", "Forklift", "background"]
