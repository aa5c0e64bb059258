"""Measure `locate` on a stream: a tracked frame's time, the covariance's coverage, and wrong poses.

Everything runs in one process. The map omits every third scan, and only those scans count for coverage. The sequences
are joined into one stream with no time gap, so each join is a kidnapping. Use full scans at 10 Hz for the times.
"""

import argparse
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import print_report
from pointserve.cloud import Array, Cloud
from pointserve.engines import EngineConfig
from pointserve.formats.sequences import open_recording
from pointserve.models.repository import ModelRepository
from pointserve.result import Result
from pointserve.runtime.malloc import configure_malloc
from pointserve_placerec.evaluation.scoring import compute_match_mahalanobis, score_pose
from pointserve_placerec.evaluation.split import QUERY_STRIDE, get_sequence_origin, iter_map_submaps
from pointserve_placerec.mapping.sequences import PosedScan, ScanSequence, find_sequences
from pointserve_placerec.maps.in_memory import InMemoryMap
from pointserve_placerec.registration.covariance import CHI_SQUARED_95
from pointserve_placerec.task import LOCATE
from pointserve_placerec.tracking.warm_up import warm_up_tracking

SPARSE_MAP_STRIDE = 8  # the map with gaps keeps one submap in this many, so they are 80 m or more apart


class Frame(NamedTuple):
    sequence_name: str
    scan: PosedScan
    timestamp: float
    true_pose: Array
    is_held_out: bool


class Outcome(NamedTuple):
    frame: Frame
    result: Result
    duration_ms: float


def iter_frames(sequences: list[ScanSequence]) -> Iterator[Frame]:
    timestamp = 0.0
    for sequence in sequences:
        with open_recording(sequence.scans[0].path.parent) as recording:
            times = {frame.path: frame.timestamp for frame in recording.frames}
        offset, origin = timestamp + 0.1 - times[sequence.scans[0].path], get_sequence_origin(sequences, sequence)
        for i, scan in enumerate(sequence.scans):
            timestamp = offset + times[scan.path]
            yield Frame(sequence.name, scan, timestamp, origin @ scan.pose, i % QUERY_STRIDE == 1)


def run_stream(map: InMemoryMap, frames: list[Frame], temporal: bool) -> list[Outcome]:
    """Times are CPU times, of all threads, and exclude reading the scan."""
    start_times = []

    def iter_inputs() -> Iterator[tuple[Cloud, float, None]]:
        for frame in frames:
            cloud = Cloud(frame.scan.read_points())
            start_times.append(time.process_time())
            yield cloud, frame.timestamp, None

    results = map.open_stream(temporal=temporal).iter_results(iter_inputs())
    return [
        Outcome(frame, result, 1000 * (time.process_time() - start_times[-1]))
        for frame, result in zip(frames, results, strict=True)
    ]


def measure_coverage(outcomes: list[Outcome]) -> dict[str, Any]:
    """Also rescale the covariance to 95% on the other sequences, and count each sequence's errors inside that."""
    outcomes = [outcome for outcome in outcomes if outcome.result.located and outcome.frame.is_held_out]
    if not outcomes:
        return {}
    distances = np.array([compute_match_mahalanobis(result, frame.true_pose) for frame, result, _ in outcomes])
    names = np.array([outcome.frame.sequence_name for outcome in outcomes])
    metrics = {
        "inside the 95% ellipsoid": format_fraction(distances <= CHI_SQUARED_95),
        "factor on the stds that gives 95%": round(float(np.quantile(distances, 0.95) / CHI_SQUARED_95) ** 0.5, 2),
    }
    if len(set(names)) > 1:
        inside = {name: distances[names == name] <= np.quantile(distances[names != name], 0.95) for name in names}
        metrics["inside, calibrated on the other sequences"] = format_fraction(np.concatenate([*inside.values()]))
        metrics["by sequence"] = ", ".join(f"{name} {mask.sum()}/{len(mask)}" for name, mask in inside.items())
    return metrics


def summarize_stream(outcomes: list[Outcome]) -> dict[str, Any]:
    scores = [score_pose(result, frame.true_pose) for frame, result, _ in outcomes]
    errors_m = [score["median_m"] for score in scores if score["located"] or score["located_wrongly"]]
    return {
        "states": dict(Counter(outcome.result.details.get("tracking_state", "request") for outcome in outcomes)),
        "located": format_fraction(np.array([outcome.result.located for outcome in outcomes])),
        "wrong poses returned as located": sum(score["located_wrongly"] for score in scores),
        "located error, median and maximum, m": np.round(np.quantile(errors_m or [np.nan], [0.5, 1]), 3).tolist(),
        **measure_coverage(outcomes),
    }


def format_fraction(mask: Array) -> str:
    return f"{mask.sum()} of {len(mask)} ({mask.mean():.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drives", type=Path, help="a directory of sequences with poses")
    parser.add_argument("--split", help="comma-separated sequence names; default: all")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    configure_malloc()
    model, sequences = ModelRepository().select_model("locate"), find_sequences(args.drives, args.split)
    map = InMemoryMap(model, LOCATE.load_model(model, EngineConfig()))
    submap_ids = defaultdict(list)
    for sequence, spec in iter_map_submaps(sequences):
        submap_ids[sequence.name].append(spec.id)
        map.add_submap(spec.id, get_sequence_origin(sequences, sequence) @ spec.pose, Cloud(spec.read_points()))
    frames = list(iter_frames(sequences))
    warm_up_tracking()
    run_stream(map, frames[:1], temporal=False)

    requests = run_stream(map, [frame for frame in frames if frame.is_held_out], temporal=False)
    stream = run_stream(map, frames, temporal=True)
    global_ms = float(np.median([outcome.duration_ms for outcome in requests]))
    tracked_ms = [outcome.duration_ms for outcome in stream if outcome.result.tracking_state == "tracked"] or [np.nan]
    for ids in submap_ids.values():
        for id in set(ids) - set(ids[::SPARSE_MAP_STRIDE]):
            map.delete_submap(id)
    metrics = {
        "CPU ms on one thread": {
            "global, median": round(global_ms, 1),
            "tracked, median": round(float(np.median(tracked_ms)), 1),
            "tracked, mean": round(float(np.mean(tracked_ms)), 1),
            "speedup of the median": round(global_ms / float(np.median(tracked_ms)), 1),
        },
        "single scans": summarize_stream(requests),
        "stream": summarize_stream(stream),
        "stream on a map with gaps": summarize_stream(run_stream(map, frames, temporal=True)),
    }
    print_report(metrics, args.json)


if __name__ == "__main__":
    main()
