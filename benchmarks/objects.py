"""Panoptic quality of a street model's objects, and the time that `instances=true` adds to a request.

    python -m benchmarks.objects DATA/semantickitti DATA/consecutive

Each directory has SemanticKITTI's layout. A frame that several of them hold is scored once.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import print_report
from pointserve.cloud import Array, Cloud
from pointserve.datasets.base import map_values_to_classes
from pointserve.engines import EngineConfig
from pointserve.formats import read_file
from pointserve.geometry.coordinate_frame import resolve_declared_frame
from pointserve.metrics.panoptic import PanopticQuality
from pointserve.models.card import Card
from pointserve.models.folder import Model
from pointserve.models.repository import ModelRepository
from pointserve.result import Result
from pointserve.runtime.compute_pool import ComputePool, get_cpu_limit
from pointserve.runtime.malloc import configure_malloc
from pointserve.task import Pipeline, RequestContext
from pointserve_segmentation.datasets.classes import KITTI_CLASSES
from pointserve_segmentation.objects.extractor import ObjectExtractor
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.task import SEGMENT

CLASS_NAMES = [semantic_class.name for semantic_class in KITTI_CLASSES]
THING_LABELS = range(CLASS_NAMES.index("road"))

LabelledScan = tuple[Cloud, Array, Array]  # with its labels and instance ids


def load_labelled_scans(directories: list[Path], sequences: list[str]) -> list[LabelledScan]:
    paths = {
        (sequence, path.stem): path
        for directory in directories
        for sequence in sequences
        for path in sorted(directory.glob(f"sequences/{sequence}/velodyne/*.bin"))
    }
    scans = []
    for path in paths.values():
        words = np.fromfile(path.parents[1] / "labels" / f"{path.stem}.label", "<u4")
        labels = map_values_to_classes(words & 0xFFFF, [entry.label_ids for entry in KITTI_CLASSES])
        scans.append((read_file(path), labels, words.astype(np.int64)))  # ids repeat across raw labels
    return scans


def score_scans(scans: list[LabelledScan], predict: Callable[[Cloud, Array], tuple[Array, Array]]) -> dict[str, Any]:
    quality = PanopticQuality(CLASS_NAMES, THING_LABELS)
    for cloud, labels, instance_ids in scans:
        quality.add_scan(labels, instance_ids, *predict(cloud, labels))
    return quality.summarize_scores()


def score_true_labels(scans: list[LabelledScan], card: Card) -> dict[str, Any]:
    """Score the clustering alone, with the class sizes of `card`."""
    extractor = ObjectExtractor.from_card(card.model_copy(update={"classes": CLASS_NAMES}))

    def cluster_labels(cloud: Cloud, labels: Array) -> tuple[Array, Array]:
        frame, confidence = resolve_declared_frame(cloud, None, None), np.ones(len(cloud), np.float32)
        objects = extractor.extract_objects(cloud.xyz, labels, confidence, frame, np.eye(3), RequestContext())
        return labels, objects.instance_ids

    return score_scans(scans, cluster_labels)


def score_model_labels(scans: list[LabelledScan], pipeline: Pipeline) -> dict[str, Any]:
    def run_model(cloud: Cloud, _: Array) -> tuple[Array, Array]:
        result = pipeline(cloud, SegmentOptions.model_validate({"instances": True}), RequestContext())
        kitti_labels = [CLASS_NAMES.index(name) if name in CLASS_NAMES else -1 for name in result.classes]
        return np.array([*kitti_labels, -1])[result.labels], result.instance_ids

    return score_scans(scans, run_model)


def measure_added_time(clouds: list[Cloud], pipeline: Pipeline, round_count: int) -> dict[str, float]:
    """Time each cloud without and with objects, back to back and in alternating order."""

    def time_request(cloud: Cloud, instances: bool) -> tuple[float, Result]:
        options, start = SegmentOptions.model_validate({"instances": instances}), time.perf_counter()
        result = pipeline(cloud, options, RequestContext())
        return 1000 * (time.perf_counter() - start), result

    rows = []
    for round_index in range(round_count):
        for cloud in clouds:
            runs = {
                instances: time_request(cloud, instances) for instances in (round_index % 2 == 1, round_index % 2 == 0)
            }
            rows.append((runs[False][0], runs[True][0] - runs[False][0], runs[True][1].timings_ms["objects"]))
    names = "ms without objects", "ms that objects add", "ms in the objects stage"
    return dict(zip(names, np.median(rows, axis=0).round(2).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="directories that hold sequences/")
    parser.add_argument("--sequences", default="08", help="comma-separated")
    parser.add_argument("--model", type=Path, help="a model directory; the bundled model if omitted")
    parser.add_argument("--rounds", type=int, default=10, help="timed passes over the scans; 0 skips the timing")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    args = parser.parse_args()
    if not (scans := load_labelled_scans(args.data, args.sequences.split(","))):
        parser.error(f"no directory has scans under sequences/{args.sequences}/velodyne")
    configure_malloc()
    model = Model.open(args.model) if args.model else ModelRepository().select_model("segment")
    pipeline = SEGMENT.load_and_warm_up(model, EngineConfig(pool=ComputePool(get_cpu_limit()))).pipeline
    report = {
        "scans": len(scans),
        "true labels": score_true_labels(scans, model.card),
        "the model's labels": score_model_labels(scans, pipeline),
    }
    if args.rounds:
        report["median time"] = measure_added_time([scan[0] for scan in scans], pipeline, args.rounds)
    print_report(report, args.json)


if __name__ == "__main__":
    main()
