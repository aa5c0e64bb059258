"""Measure place recognition on real sequences: latency, recall and index memory, and compression against DEPOCO.

Everything runs in one process, with no server. The map holds every sequence except its query scans, plus distractors.
"""

import argparse
import pickle
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import print_report
from benchmarks.distractors import DistractorGenerator
from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.models.folder import Model
from pointserve.models.repository import ModelRepository
from pointserve.runtime.compute_pool import ComputePool, get_cpu_limit
from pointserve.runtime.malloc import configure_malloc
from pointserve.task import LoadedModel, RequestContext
from pointserve_placerec.evaluation.scoring import compute_chamfer_distance, score_pose, summarize_outcomes
from pointserve_placerec.evaluation.split import get_sequence_origin, iter_map_submaps, iter_queries
from pointserve_placerec.mapping.sequences import ScanSequence, find_sequences
from pointserve_placerec.maps.in_memory import InMemoryMap
from pointserve_placerec.methods import ENCODE_SUBMAP, EncodeArguments, QueryFeatures
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.task import LOCATE, get_descriptor_digest

DISTRACTOR_PREFIX = "generated-"


class LargeMap(InMemoryMap):
    """A distractor is compressed when a search first returns it. `cache` holds those codes and all descriptors."""

    def __init__(
        self, model: Model, loaded_model: LoadedModel, distractors: DistractorGenerator, cache: dict[str, Any]
    ) -> None:
        super().__init__(model, loaded_model)
        self.loaded_model, self.digest = loaded_model, get_descriptor_digest(model.card)
        self.distractors, self.cache, self.distractor_count = distractors, cache, 0

    def add_distractors(self, count: int) -> float:
        """Raise the number of distractors to `count`, and return the index's growth in megabytes."""
        descriptors = self.cache.setdefault("descriptors", [])
        descriptors += map(self.distractors.compute_descriptor, range(len(descriptors), count))
        for index in range(self.distractor_count, count):
            self._put_distractor(index)
        self.distractor_count = count
        initial_rss = psutil.Process().memory_info().rss
        _ = self.index  # synchronizes the index with the store
        return float(psutil.Process().memory_info().rss - initial_rss) / 1e6

    def encode_candidates(self, features: QueryFeatures, options: LocateOptions) -> None:
        """Compress the distractors that this query will fetch, so that `match_query` can be timed without that work."""
        for candidate in self.index.find_candidates(features.arrays, options):
            if candidate.id.startswith(DISTRACTOR_PREFIX) and candidate.id not in self.cache:
                index = int(candidate.id.removeprefix(DISTRACTOR_PREFIX))
                cloud = Cloud(self.distractors.generate_cloud(index))
                arguments = EncodeArguments(cloud, LocateOptions(), self.compressor, self.digest)
                self.cache[candidate.id] = self.loaded_model.call_method(
                    ENCODE_SUBMAP, arguments, RequestContext()
                ).codes
                self._put_distractor(index)
        _ = self.index

    def _put_distractor(self, index: int) -> None:
        id, pose = f"{DISTRACTOR_PREFIX}{index}", self.distractors.get_pose(index)
        self.put_encoded_submap(id, pose, self.cache.get(id, b""), self.cache["descriptors"][index])


def measure_search(
    model: Model, loaded_model: LoadedModel, sequences: list[ScanSequence], sizes: list[int], cache: dict[str, Any]
) -> dict[str, Any]:
    submaps = [
        (submap.id, get_sequence_origin(sequences, sequence) @ submap.pose, submap.read_points())
        for sequence, submap in iter_map_submaps(sequences)
    ]
    in_memory_map = LargeMap(model, loaded_model, DistractorGenerator([xyz for _, _, xyz in submaps]), cache)
    for id, pose, xyz in submaps:
        in_memory_map.add_submap(id, pose, Cloud(xyz))
    queries = [
        (query, *time_call(in_memory_map.describe_query, query.cloud, query.options))
        for query in iter_queries(sequences, LocateOptions())
    ]
    metrics, index_mb = {}, 0.0
    for size in sizes:
        index_mb += in_memory_map.add_distractors(max(size - len(submaps), 0))
        outcomes = defaultdict(list)
        for query, features, describe_ms in queries:
            in_memory_map.encode_candidates(features, query.options)
            result, match_ms = time_call(in_memory_map.match_query, features, query.options)
            times = {"median_ms": describe_ms + match_ms, "median_search_ms": result.timings_ms["search"]}
            outcomes[query.query_type].append({"queries": 1, **score_pose(result, query.pose), **times})
        metrics[f"{len(in_memory_map.index):,} submaps"] = {"index_mb": round(index_mb, 1)} | {
            query_type: summarize_outcomes(typed_outcomes)
            | {"slowest_ms": round(max(outcome["median_ms"] for outcome in typed_outcomes))}
            for query_type, typed_outcomes in outcomes.items()
        }
    for id, _, _ in submaps:
        in_memory_map.delete_submap(id)
    for query, features, _ in queries:
        in_memory_map.encode_candidates(features, query.options)
    false_positive_count = sum(
        in_memory_map.match_query(features, query.options).located for query, features, _ in queries
    )
    return metrics | {"located among the generated submaps alone": f"{false_positive_count} of {len(queries)}"}


def measure_compression(model: Model, loaded_model: LoadedModel, sequences: list[ScanSequence]) -> dict[str, float]:
    in_memory_map, rows = InMemoryMap(model, loaded_model), []
    for submap in [submap for sequence in sequences for submap in sequence.iter_submaps()][::2]:
        _, encode_ms = time_call(in_memory_map.add_submap, submap.id, submap.pose, Cloud(xyz := submap.read_points()))
        decoded, decode_ms = time_call(in_memory_map.decode_submap, submap.id)
        rows.append(
            (len(in_memory_map.submaps[submap.id][1]), compute_chamfer_distance(xyz, decoded), encode_ms, decode_ms)
        )
    means = np.mean(rows, axis=0).round(4).tolist()
    return {"submaps": len(rows), **dict(zip(("bytes", "error_m", "encode_ms", "decode_ms"), means, strict=True))}


def time_call(function: Any, *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments), 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drives", type=Path, help="a directory of sequences with poses")
    parser.add_argument("--model", type=Path, help="a model directory; default: the bundled model")
    parser.add_argument("--baseline", type=Path, help="compare size and error with this model, such as DEPOCO's e1")
    parser.add_argument("--submaps", type=int, nargs="*", default=[0, 10_000, 100_000], help="the map's sizes")
    parser.add_argument("--cache", type=Path, help="a trusted pickle that caches the distractors between runs")
    parser.add_argument("--threads", type=int, default=get_cpu_limit())
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    configure_malloc()
    model, engine_config = (
        Model.open(args.model) if args.model else ModelRepository().select_model("locate"),
        EngineConfig(pool=ComputePool(args.threads)),
    )
    sequences, loaded_model, metrics = find_sequences(args.drives), LOCATE.load_and_warm_up(model, engine_config), {}
    if args.baseline:
        baseline = Model.open(args.baseline)
        metrics = {
            model.name: measure_compression(model, loaded_model, sequences),
            args.baseline.name: measure_compression(
                baseline, LOCATE.load_and_warm_up(baseline, engine_config), sequences
            ),
        }
    if args.submaps:
        cache = pickle.loads(args.cache.read_bytes()) if args.cache and args.cache.exists() else {}
        metrics |= measure_search(model, loaded_model, sequences, sorted(args.submaps), cache)
        if args.cache:
            args.cache.write_bytes(pickle.dumps(cache))
    print_report(metrics, args.json)


if __name__ == "__main__":
    main()
