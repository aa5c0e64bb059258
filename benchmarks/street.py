"""Score a street model on KITTI's boxes, on sequence 08 with and without intensity, and on nuScenes."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
from typing import Any

from benchmarks.sensors import compute_merged_recalls
from pointserve.engines import EngineConfig
from pointserve.models.folder import Model
from pointserve.models.repository import ModelRepository
from pointserve.schemas import parse_options
from pointserve.task import RequestContext
from pointserve_segmentation.evaluation import evaluate_model
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.task import SEGMENT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds boxes, nuscenes and semantickitti")
    parser.add_argument("--model", type=Path, help="a model directory; the bundled model by default")
    arguments = parser.parse_args()
    model = (
        Model.open(arguments.model) if arguments.model else ModelRepository(tasks=["segment"]).select_model("segment")
    )
    loaded_model = SEGMENT.load_model(model, EngineConfig())

    def score_split(dataset_name: str, split: str, **options: object) -> dict[str, Any]:
        return evaluate_model(
            loaded_model, model, arguments.data / dataset_name, split, parse_options(SEGMENT.options, options)
        )

    for split in ("test", "tracking"):
        for name, row in score_split("boxes", split)["classes"].items():
            print(f"boxes/{split}, {name}: {row['found']} of {row['objects']} found, precision {row['precision']}")
    scores = score_split("semantickitti", "08")
    print("08, IoU:", {name: row["iou"] for name, row in scores["classes"].items()})
    print(f"08, mean IoU of 8 classes: {scores['mean_iou_of_8_common']}; of all: {scores['mean_iou']}")
    print("08, panoptic quality:", scores["panoptic_quality"], scores["panoptic_classes"])
    scores = score_split("semantickitti", "08", intensity_scale="none")
    print("08, mean IoU of 8 classes without intensity:", scores["mean_iou_of_8_common"])
    recalls = compute_merged_recalls(
        lambda cloud: loaded_model.pipeline(cloud, SegmentOptions(), RequestContext()), arguments.data / "nuscenes"
    )
    print("nuScenes recall:", recalls)


if __name__ == "__main__":
    main()
