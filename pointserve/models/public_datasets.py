"""The LiDAR rigs and official training splits of the datasets that released checkpoints were trained on."""

from typing import NamedTuple


class PublicDataset(NamedTuple):
    name: str
    scene_type: str
    training_splits: list[str]
    sensor_height: float | None = None  # metres above the ground
    spacing: float | None = None  # median nearest-neighbour distance in metres, without the vehicle's own returns

    def get_card_fields(self) -> dict[str, object]:
        """Return the card fields of a model that was trained on the official training split."""
        return {
            "scene_types": [self.scene_type],
            "training_splits": {self.name: self.training_splits},
            "sensor_height": self.sensor_height,
            "spacing": self.spacing,
        }


SEMANTIC_KITTI = PublicDataset(
    "SemanticKITTI", "street", [f"{index:02}" for index in range(11) if index != 8], 1.73, 0.03
)
NUSCENES = PublicDataset("nuScenes", "street", ["train"], 1.84, 0.06)
SCANNET = PublicDataset("ScanNet", "indoor", ["train"])
MODELNET40 = PublicDataset("ModelNet40", "object", ["train"])
