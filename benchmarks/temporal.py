"""What `temporal=true` gains and costs: labels, motion, tracks, time and a session's memory.

    python -m benchmarks.temporal DATA/consecutive DATA/boxes

The first has SemanticKITTI's layout, and the second has `tracking/`. No poses are sent, except to time that case.
"""

import argparse
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import print_report
from pointserve.cloud import Array
from pointserve.datasets import Dataset
from pointserve.engines import EngineConfig
from pointserve.metrics.iou import map_classes_by_name
from pointserve.models.folder import Model
from pointserve.models.repository import ModelRepository
from pointserve.result import Result
from pointserve.runtime.compute_pool import ComputePool
from pointserve.runtime.malloc import configure_malloc
from pointserve.sessions import LocalStream
from pointserve.task import LocalModelClient
from pointserve_segmentation.datasets import open_dataset
from pointserve_segmentation.datasets.drives import LabelledFrame, iter_drives
from pointserve_segmentation.task import SEGMENT
from pointserve_segmentation.temporal.evaluation import LabelScorer, MotionScorer, score_drives
from pointserve_segmentation.temporal.session import warm_up_session

# Two cars of sequence 08 are labelled as moving, but travel only 0.1 and 0.45 m in its first second.
NEAR_STATIONARY_TRACK_IDS = {"08": [1 << 16 | 252, 3 << 16 | 252]}
SETTLING_FRAME_COUNT = 3
TEMPORAL_OPTIONS = {"temporal": True, "instances": True}
SESSION_STAGES = ("pose", "fusion", "objects", "tracking")


def run_stream(
    client: LocalModelClient, frames: list[LabelledFrame], options: dict[str, bool], sends_poses: bool = False
) -> Iterator[Result]:
    stream = LocalStream(SEGMENT, client, SEGMENT.options.model_validate(options))
    return stream.iter_results((frame.cloud, frame.timestamp, frame.pose if sends_poses else None) for frame in frames)


def score_labels(dataset: Dataset, frames: list[LabelledFrame], labels: list[Array]) -> dict[str, float]:
    """Score every frame but the first, which has no history."""
    scorer = LabelScorer(dataset.classes)
    for i in range(1, len(frames)):
        scorer.add_frame(frames[i], labels[i], frames[i].is_moving, (frames[i - 1], labels[i - 1]))
    scores = scorer.summarize_scores()
    return {"flicker": scores["flicker"], "mean IoU": scores["mean_iou_of_single_scan_classes"]}


def compute_moving_iou(
    dataset: Dataset, frames: list[LabelledFrame], results: list[Result], ignored_track_ids: list[int]
) -> Any:
    scorer = MotionScorer(dataset.classes)
    for frame, result in zip(frames, results, strict=True):
        labels = np.where(np.isin(frame.track_ids, ignored_track_ids), -1, frame.labels)
        scorer.add_frame(frame._replace(labels=labels), result)
    return scorer.summarize_scores()["moving_iou"]


def score_sequence(client: LocalModelClient, dataset: Dataset, frames: list[LabelledFrame]) -> dict[str, Any]:
    to_dataset_labels = map_classes_by_name(client.name, client.card.classes, dataset)
    single_results, results = (list(run_stream(client, frames, options)) for options in ({}, TEMPORAL_OPTIONS))
    single, fused = (
        score_labels(dataset, frames, [to_dataset_labels[result.labels] for result in entries])
        for entries in (single_results, results)
    )
    ignored_ids, start = NEAR_STATIONARY_TRACK_IDS.get(dataset.splits[0], []), SETTLING_FRAME_COUNT
    return {
        "true labels' flicker": score_labels(dataset, frames, [frame.labels for frame in frames])["flicker"],
        "single scans": single,
        "temporal": fused,
        "mean IoU gain": round(fused["mean IoU"] - single["mean IoU"], 1),
        "restarts": sum(result.restarted for result in results),
        "moving IoU": compute_moving_iou(dataset, frames, results, []),
        "moving IoU without near-stationary cars": {
            "all frames": compute_moving_iou(dataset, frames, results, ignored_ids),
            f"from frame {start}": compute_moving_iou(dataset, frames[start:], results[start:], ignored_ids),
        },
    }


def measure_time(client: LocalModelClient, frames: list[LabelledFrame], round_count: int) -> dict[str, Any]:
    """Return the median processor time of a frame, in ms. The three streams take each frame in turn."""
    times, stage_times = [], []
    for _ in range(round_count):
        streams = [
            run_stream(client, frames, {}),
            *(run_stream(client, frames, TEMPORAL_OPTIONS, sends_poses) for sends_poses in (True, False)),
        ]
        for _ in frames:
            marks = [time.process_time()]
            for stream in streams:
                result = next(stream)
                marks.append(time.process_time())
            times.append(1000 * np.diff(marks))
            stage_times.append([result.timings_ms[stage] for stage in SESSION_STAGES])
    single_ms, *temporal_ms = np.transpose(times)
    return {
        "points": int(np.median([len(frame.cloud) for frame in frames])),
        "single scan": round(float(np.median(single_ms)), 1),
        "added, with poses": round(float(np.median(temporal_ms[0] - single_ms)), 1),
        "added, with odometry": round(float(np.median(temporal_ms[1] - single_ms)), 1),
        "the session's stages, with odometry": dict(
            zip(SESSION_STAGES, np.median(stage_times, axis=0).round(1).tolist(), strict=True)
        ),
    }


def measure_session_mb(client: LocalModelClient, frames: list[LabelledFrame]) -> float:
    """Return the most memory that a session with odometry holds between frames."""
    tracemalloc.start()
    byte_count = max(tracemalloc.get_traced_memory()[0] for _ in run_stream(client, frames, TEMPORAL_OPTIONS))
    tracemalloc.stop()
    return round(byte_count / 1e6, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("consecutive", type=Path, help="a directory that holds sequences/")
    parser.add_argument("boxes", type=Path, help="a directory that holds tracking/")
    parser.add_argument("--sequence", default="08")
    parser.add_argument("--model", type=Path, help="a model directory; the bundled model if omitted")
    parser.add_argument("--rounds", type=int, default=5, help="timed passes over the sequence; 0 skips time and memory")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    args = parser.parse_args()
    configure_malloc()
    model = Model.open(args.model) if args.model else ModelRepository().select_model("segment")
    loaded_model = SEGMENT.load_and_warm_up(model, EngineConfig(pool=ComputePool(1)))
    warm_up_session()
    client = LocalModelClient(model.name, model.card, loaded_model)
    dataset, tracking = (
        open_dataset(args.consecutive, args.sequence, False),
        open_dataset(args.boxes, "tracking", False),
    )
    frames = list(next(iter_drives(dataset)))
    report: dict[str, Any] = {
        f"sequence {args.sequence}": score_sequence(client, dataset, frames),
        "tracking": score_drives(loaded_model, model, tracking, SEGMENT.options.model_validate(TEMPORAL_OPTIONS)),
    }
    if args.rounds:
        report["ms a frame, on one thread"] = measure_time(client, frames, args.rounds)
        report["MB a session"] = measure_session_mb(client, frames)
    print_report(report, args.json)


if __name__ == "__main__":
    main()
