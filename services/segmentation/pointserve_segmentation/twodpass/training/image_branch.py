"""The image branch, used only in training: the features of a ResNet's four stages at each point's pixel."""

from abc import ABC, abstractmethod
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from pointserve.cloud import Array
from pointserve.errors import InvalidInput, Unavailable
from pointserve.models.hub import download_files

RESNET_WIDTHS = (64, 128, 256, 512)
CROP_WIDTH_PX, CROP_HEIGHT_PX = 480, 320
PRETRAINED_REPOSITORY = "timm/resnet18.a1_in1k"


def project_to_image(xyz: Array, projection: Array, image_path: Path) -> Array:
    """Return each point's pixel as (row, column), or -1 if it projects outside the image."""
    width, height = _open_image(image_path, decode=False).size
    u, v, depth = projection[:, :3] @ xyz.T + projection[:, 3:]
    is_visible = (depth > 0) & (u >= 0) & (u < width * depth) & (v >= 0) & (v < height * depth)
    pixels = np.full((len(xyz), 2), -1)
    pixels[is_visible] = np.column_stack([v[is_visible], u[is_visible]]) / depth[is_visible, None]
    return pixels


def _open_image(path: Path, decode: bool = True) -> Image.Image:
    try:
        with Image.open(path) as image:
            return image.convert("RGB") if decode else image
    except OSError as error:
        raise InvalidInput(f"{path} is not a readable image: {error}") from None


def _normalize_image(image: Image.Image) -> Tensor:
    """Return a channels-first tensor normalized with ImageNet's statistics."""
    values = (np.asarray(image) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.tensor(values, dtype=torch.float32).permute(2, 0, 1)


class _ResidualBlock(nn.Module):
    """Uses timm's attribute names, so that its weights load."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        stride = width // in_channels
        self.conv1, self.bn1 = nn.Conv2d(in_channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(in_channels, width, 1, stride, bias=False), nn.BatchNorm2d(width)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x))


class _ResNet(nn.Module):
    def __init__(self, depths: tuple[int, ...], first_stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, first_stride, 3, bias=False), nn.BatchNorm2d(64)
        for i, (depth, in_channels, width) in enumerate(
            zip(depths, (64, *RESNET_WIDTHS), RESNET_WIDTHS, strict=False), 1
        ):
            self.add_module(
                f"layer{i}", nn.Sequential(*(_ResidualBlock(width if j else in_channels, width) for j in range(depth)))
            )

    def forward(self, x: Tensor) -> list[Tensor]:
        feature_maps = [functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)]
        for i in range(1, 5):
            feature_maps.append(self.get_submodule(f"layer{i}")(feature_maps[-1]))
        return feature_maps[1:]


class ImageEncoder(nn.Module, ABC):
    """`forward(images, pixels)` returns four (P, width) tensors, for `pixels` (P, 3): image index, row, column."""

    @staticmethod
    @abstractmethod
    def prepare_image(image_path: Path, pixels: Array, rng: np.random.Generator) -> tuple[Any, Array]:
        """Return an item of `images` and the `pixels` in it, -1 if cropped out. Runs in a data worker."""


class PaperEncoder(ImageEncoder):
    """ResNet-34 from scratch, with the paper's decoder."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.resnet = _ResNet((3, 4, 6, 3), first_stride=1)
        self.decoders = nn.ModuleList()
        for in_channels, upsample_count in zip(RESNET_WIDTHS, (0, 0, 1, 2), strict=True):
            sizes = [64] * upsample_count + [width]
            layers = [nn.Conv2d(in_channels, sizes[0], 7, padding=3, bias=False), nn.ReLU()]
            for size in sizes[1:]:
                layers += [nn.ConvTranspose2d(64, size, 3, 2, 1, 1), nn.ReLU()]
            self.decoders.append(nn.Sequential(*layers))

    @staticmethod
    def prepare_image(image_path: Path, pixels: Array, rng: np.random.Generator) -> tuple[Tensor, Array]:
        image = _open_image(image_path)
        top, left = image.height - CROP_HEIGHT_PX, int(rng.integers(max(image.width - CROP_WIDTH_PX, 0) + 1))
        image = image.crop((left, top, left + CROP_WIDTH_PX, image.height))
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = enhancer(image).enhance(rng.uniform(0.6, 1.4))
        crop_pixels = pixels - (top, left)
        if rng.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            crop_pixels[:, 1] = CROP_WIDTH_PX - 1 - crop_pixels[:, 1]
        is_in_crop = ((pixels >= 0) & (crop_pixels >= 0) & (crop_pixels < (CROP_HEIGHT_PX, CROP_WIDTH_PX))).all(axis=1)
        crop_pixels[~is_in_crop] = -1
        return _normalize_image(image), crop_pixels

    def forward(self, images: list[Tensor], pixels: Tensor) -> list[Tensor]:
        image_indices, rows, columns = pixels.unbind(1)
        feature_maps = (
            decoder(stage) for decoder, stage in zip(self.decoders, self.resnet(torch.stack(images)), strict=True)
        )
        # Dividing the pixel coordinates by the stride is equivalent to nearest-neighbour upsampling.
        return [
            decoded[image_indices, :, rows // stride, columns // stride]
            for decoded, stride in zip(feature_maps, (2, 4, 4, 4), strict=True)
        ]


class FrozenEncoder(ImageEncoder):
    """A frozen, pretrained ResNet-18. Its features are cached per image, so it is cheap even on a CPU."""

    def __init__(self, width: int, weights_path: Path | None) -> None:
        super().__init__()
        resnet = _ResNet((2, 2, 2, 2), first_stride=2).eval()
        state = load_file(weights_path or _download_pretrained_weights())
        resnet.load_state_dict({key: value for key, value in state.items() if not key.startswith("fc.")})
        self.adapters = nn.ModuleList(nn.Sequential(nn.Linear(size, width), nn.ReLU()) for size in RESNET_WIDTHS)

        @lru_cache(128)  # 7 MB each
        @torch.no_grad()
        def extract_features(image_path: str, device: torch.device) -> list[Tensor]:
            feature_maps = resnet.to(device)(_normalize_image(_open_image(Path(image_path)))[None].to(device))
            return [stage[0].permute(1, 2, 0).half().contiguous() for stage in feature_maps]

        self._features = extract_features

    @staticmethod
    def prepare_image(image_path: Path, pixels: Array, rng: np.random.Generator) -> tuple[str, Array]:
        return str(image_path), pixels

    def forward(self, image_paths: list[str], pixels: Tensor) -> list[Tensor]:
        pixels_by_image = pixels.split(torch.bincount(pixels[:, 0], minlength=len(image_paths)).tolist())
        features_by_image = [
            [
                stage[image_pixels[:, 1] // (4 << i), image_pixels[:, 2] // (4 << i)]
                for i, stage in enumerate(self._features(image_path, pixels.device))
            ]
            for image_path, image_pixels in zip(image_paths, pixels_by_image, strict=True)
        ]
        return [
            adapter(torch.cat(stage).float())
            for adapter, stage in zip(self.adapters, zip(*features_by_image, strict=True), strict=True)
        ]


def _download_pretrained_weights() -> str:
    try:
        return str(download_files(PRETRAINED_REPOSITORY, ["model.safetensors"]) / "model.safetensors")
    except Exception as error:
        raise Unavailable(
            f"cannot download {PRETRAINED_REPOSITORY} for the image branch ({type(error).__name__}); "
            "pass --set image_weights=FILE, or --set images=none"
        ) from error
