"""PCT network configurations. Field names are stored in model cards."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pydantic import BaseModel

from pointserve.models.card import Card

PctTask = Literal["classify", "parts", "segment"]
# The ONNX nodes that the GPU path `float16` leaves in float32: the embedding, which subtracts the features of nearby
# points; the attention weights, whose energies are not scaled; and the last layer.
FLOAT32_NODE_PATTERN = r"/stem/|/groups\.\d+/|/attention\.\d+/(?!out/)|/classify/"


class GroupConfig(NamedTuple):
    """One level of neighbour embedding."""

    centres: int
    neighbours: int
    width: int


@dataclass(frozen=True)
class NetworkConfig:
    points: int
    stem: tuple[int, ...]  # the widths of the input embedding
    groups: tuple[GroupConfig, ...]  # none in NPCT and SPCT
    lead: int  # the number of layers between the embedding and the attention
    fused: int  # the width of the layer that fuses the attention outputs
    head: tuple[int, int]  # the widths of the head's hidden layers
    offset: bool = True  # offset attention, or else NPCT's standard self-attention
    position: bool = False  # add an embedding of xyz before each attention layer
    relative: float = 0.0  # the gain on a neighbour's offset from its centre, which the paper omits
    features: int = 3  # input channels, xyz first
    dropout: float = 0.5
    as_given: bool = False  # the released classifier: y up, and sampling follows the input's order


PAPER_CONFIG = NetworkConfig(
    1024, (64, 64), (GroupConfig(512, 32, 128), GroupConfig(256, 32, 256)), 2, 1024, (512, 256)
)
SPCT_CONFIG = NetworkConfig(1024, (128, 128), (), 0, 1024, (512, 256))
PAPER_VARIANTS = {"pct": PAPER_CONFIG, "spct": SPCT_CONFIG, "npct": replace(SPCT_CONFIG, offset=False)}

_STARTER_CONFIG = NetworkConfig(
    512, (32,), (GroupConfig(128, 12, 48), GroupConfig(48, 12, 112)), 0, 320, (160, 128), position=True, relative=6.0
)
STARTER_CONFIGS: dict[PctTask, NetworkConfig] = {
    "classify": replace(_STARTER_CONFIG, dropout=0.3),
    "parts": replace(_STARTER_CONFIG, fused=192, head=(96, 64), dropout=0.1),
    "segment": replace(
        _STARTER_CONFIG,
        points=1024,
        groups=(GroupConfig(256, 12, 48), GroupConfig(64, 12, 96)),
        fused=160,
        head=(96, 64),
        relative=4.0,
        features=6,
        dropout=0.1,
    ),
}


class ModelConfig(BaseModel):
    """The schema of a card's `network` field."""

    size: NetworkConfig
    categories: dict[str, list[int]] = {}  # for parts: each category's class indices

    @classmethod
    def from_card(cls, card: Card) -> "ModelConfig":
        return cls.model_validate(card.network)
