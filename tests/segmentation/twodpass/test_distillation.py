import numpy as np
import pytest
import torch
from PIL import Image

from pointserve.training.config import TrainingConfig
from pointserve_segmentation.datasets import open_dataset
from pointserve_segmentation.twodpass.config import NetworkConfig
from pointserve_segmentation.twodpass.network import TwoDPassNetwork
from pointserve_segmentation.twodpass.training import train_model
from pointserve_segmentation.twodpass.training.augmentation import Augmenter
from pointserve_segmentation.twodpass.training.batch_sampler import BatchSampler
from pointserve_segmentation.twodpass.training.image_branch import PaperEncoder, project_to_image
from pointserve_segmentation.twodpass.training.losses import TrainingObjective, compute_distillation_loss
from pointserve_segmentation.twodpass.training.scan_loader import ScanLoader
from pointserve_segmentation.twodpass.training.training_scan import PIXEL_ROW


def test_projection_matches_pinhole_model_and_excludes_points_behind(tmp_path):
    Image.new("RGB", (100, 60)).save(tmp_path / "a.png")
    camera = np.array([[50, -80, 0, 0], [30, 0, -80, 0], [1, 0, 0, 0]])  # looks along x, with a focal length of 80
    points = np.array([[10, 0, 0], [10, 1, -2], [-10, 0, 0], [10, 9, 0]])
    assert project_to_image(points, camera, tmp_path / "a.png").tolist() == [[30, 50], [46, 42], [-1, -1], [-1, -1]]


@pytest.mark.parametrize("seed", range(6))
def test_pixels_match_image_after_crop_and_flip(tmp_path, seed):
    rng = np.random.default_rng(seed)
    pixels, image = rng.integers((376, 1241), size=(300, 2)), np.zeros((376, 1241, 3), np.uint8)
    image[tuple(pixels.T)] = 255
    Image.fromarray(image).save(tmp_path / "a.png")
    crop, crop_pixels = PaperEncoder.prepare_image(tmp_path / "a.png", pixels, rng)
    bright_pixels = {tuple(pixel) for pixel in (crop[0] > crop[0].median()).nonzero().tolist()}
    assert crop.shape == (3, 320, 480)
    assert bright_pixels == {tuple(pixel) for pixel in crop_pixels.tolist()} - {(-1, -1)}
    assert len(bright_pixels) > 50


def test_distillation_loss_is_mean_kl_with_gradient_only_for_student():
    student, teacher = (torch.tensor(rows).log().requires_grad_() for rows in ([[0.5, 0.5]], [[0.9, 0.1]]))
    loss = compute_distillation_loss(student, teacher)
    loss.backward()
    assert loss.item() == pytest.approx((0.9 * np.log(0.9 / 0.5) + 0.1 * np.log(0.1 / 0.5)) / 2)
    assert (student.grad[0].tolist(), teacher.grad) == (pytest.approx([-0.2, 0.2]), None)


def test_image_losses_backpropagate_to_expected_modules(kitti, tmp_path):
    config = NetworkConfig(8, (2, 4, 8, 16, 16), (-30.0, -30.0, -4.0), (30.0, 30.0, 2.0), (200, 200, 20))
    scans = ScanLoader(open_dataset(kitti, "03", training=True), 1.73, tmp_path, with_images=True)
    scan = scans.sample_scan(0, 10**6, np.random.default_rng(0))
    assert 0.12 < np.mean(scan[:, PIXEL_ROW] >= 0) < 0.2  # the camera sees about a sixth of a scan
    augmenter, bounds = Augmenter.from_scans([scan], 19, 0.5), np.float32([config.low, config.high])
    batch = BatchSampler(scans, 2, 10**6, bounds, 1.0, augmenter, PaperEncoder.prepare_image)(np.random.default_rng(0))
    batch = {name: value if name == "images" else torch.as_tensor(value) for name, value in batch.items()}
    objective = TrainingObjective(TwoDPassNetwork(config, 19), torch.ones(19), 1.0, PaperEncoder(8))
    losses = objective(batch)

    def has_gradient(loss, module):
        gradients = torch.autograd.grad(losses[loss], list(module.parameters()), retain_graph=True, allow_unused=True)
        return any(gradient is not None and gradient.any() for gradient in gradients)

    assert has_gradient("distillation", objective.network.stages[0])
    assert not has_gradient("distillation", objective.encoder) and not has_gradient("distillation", objective.fusions)
    assert has_gradient("fusion", objective.encoder.resnet.conv1) and has_gradient(
        "fusion", objective.network.stages[4]
    )
    sum(losses.values()).backward()
    assert [name for name, parameter in objective.named_parameters() if parameter.grad is None] == []


def test_model_trained_with_image_encoder_has_only_3d_weights(kitti, tmp_path, capsys):
    settings = {"width": "8", "scales": "2,4", "points": "40000", "batch": "3", "images": "resnet18"}
    model = train_model(
        TrainingConfig(kitti, tmp_path / "distilled", minutes=2, steps=3, split="03", settings=settings)
    )
    assert "distillation" in capsys.readouterr().out
    assert model.load_weights().keys() == TwoDPassNetwork(NetworkConfig(**model.card.network), 19).state_dict().keys()
