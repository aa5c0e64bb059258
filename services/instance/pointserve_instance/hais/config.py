"""HAIS's network configurations and per-class statistics. The field names are stored in cards."""

from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel

from pointserve.models.card import Card

REFINER_NETWORK = "refiner"  # the name of the intra-instance network in a model directory


@dataclass(frozen=True)
class NetworkConfig:
    voxel: float  # the voxel size in metres
    widths: tuple[int, ...]  # channels of each backbone level
    refiner: int  # channels of the intra-instance network's second level
    blocks: int  # residual blocks per level, in both the encoder and the decoder
    radius: float  # metres within which shifted points are connected
    fewest: int  # the minimum point count of an instance
    views: int = 1  # the default number of test-time augmentations
    # The released model takes the scan's points, with their positions as features. Models trained here take one point
    # per voxel, so a point count measures area. Their input is wall-aligned, with height as the only absolute position.
    as_released: bool = False

    @property
    def feature_count(self) -> int:
        return 6 if self.as_released else 8


PAPER_NETWORK_CONFIG = NetworkConfig(
    0.02, (32, 64, 96, 128, 160, 192, 224), refiner=64, blocks=2, radius=0.03, fewest=100
)
STARTER_NETWORK_CONFIG = NetworkConfig(
    0.06, (32, 32, 48, 48, 48), refiner=32, blocks=1, radius=0.08, fewest=20, views=4
)


class ClassStatistics(NamedTuple):
    """The mean size of a class's instances."""

    point_count: float
    radius_m: float


class ModelConfig(BaseModel):
    """The contents of a card's `network` field."""

    size: NetworkConfig
    usual: list[ClassStatistics | None]  # for each class; None if it forms no instances
    unseen: list[str] = []  # classes that occur in no training scene

    @classmethod
    def from_card(cls, card: Card) -> "ModelConfig":
        return cls.model_validate(card.network)
