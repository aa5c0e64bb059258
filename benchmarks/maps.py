"""Measure maps through a gateway: query latency as the map grows, gateway memory, export and import."""

import argparse
import pickle
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import psutil

from benchmarks.common import measure_seconds, print_report
from benchmarks.distractors import DistractorGenerator
from pointserve_placerec.evaluation.scoring import score_pose, summarize_outcomes
from pointserve_placerec.evaluation.split import EvaluationQuery, get_sequence_origin, iter_map_submaps, iter_queries
from pointserve_placerec.mapping.sequences import find_sequences
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.store import open_store
from pointserve_placerec.store.base import Store, Submap, encode_pose
from tests.support.redis_server import RedisServer
from tests.support.servers import Server

ENCODED_DISTRACTOR_COUNT = 32  # the other distractors reuse these codes, since compressing all would take hours
WRITE_BATCH_SIZE = 200


def add_distractors(store: Store, distractors: DistractorGenerator, cache: dict[str, Any], submap_count: int) -> None:
    target_map, encoded_map = store.get_metadata("town"), store.get_metadata("encoded")
    assert target_map and encoded_map
    (digest,), encoded_submaps = (
        store.count_descriptors(target_map.key),
        store.read_submaps(encoded_map.key, list(map(str, range(ENCODED_DISTRACTOR_COUNT)))),
    )
    descriptors, first_index = cache.setdefault("descriptors", []), target_map.submap_count - len(distractors.clouds)
    descriptors += map(distractors.compute_descriptor, range(len(descriptors), submap_count - len(distractors.clouds)))

    def make_submap(index: int) -> Submap:
        codes = cache.get(id := f"generated-{index}") or encoded_submaps[index % ENCODED_DISTRACTOR_COUNT].codes
        return Submap(id, encode_pose(distractors.get_pose(index)), codes, {digest: descriptors[index]})

    indices = range(first_index, submap_count - len(distractors.clouds))
    for start in range(0, len(indices), WRITE_BATCH_SIZE):
        store.write_submaps(target_map.key, list(map(make_submap, indices[start : start + WRITE_BATCH_SIZE])))


def send_query(client: Any, name: str, query: EvaluationQuery) -> Any:
    options = query.options.model_dump(exclude_defaults=True)
    if query.query_type == "clips":
        return client.locate(name, images=list(query.cloud.images), **options)
    return client.locate(name, query.cloud.xyz, **options)


def measure_queries(client: Any, name: str, queries: list[EvaluationQuery]) -> dict[str, Any]:
    send_query(client, name, queries[0])
    outcomes = []
    for query in queries:
        start = time.perf_counter()
        result = send_query(client, name, query)
        times = {"median_ms": 1000 * (time.perf_counter() - start)}
        times |= {f"median_{stage}_ms": result.timings_ms[stage] for stage in ("search", "fetch")}
        outcomes.append({"queries": 1, **score_pose(result, query.pose), **times})
    return summarize_outcomes(outcomes) | {"slowest_ms": round(max(outcome["median_ms"] for outcome in outcomes))}


def run_benchmark(
    args: argparse.Namespace, cache: dict[str, Any], directory: Path, exit_stack: ExitStack
) -> dict[str, Any]:
    redis_flags = (
        "--auto-aof-rewrite-percentage",
        0,
        "--save",
        "",
    )  # keeps Redis from rewriting its files during the queries
    url = None if args.sqlite else exit_stack.enter_context(RedisServer(directory, *redis_flags)).url
    flags = ["--tasks", "locate", "--data", directory, *(["--redis", url] if url else [])]
    store, sequences = open_store(url, directory), find_sequences(args.drives)
    server = exit_stack.enter_context(Server(*flags))
    client = exit_stack.enter_context(server.create_client())
    metrics: dict[str, Any] = {}

    submaps = [
        (submap.id, submap.read_points(), get_sequence_origin(sequences, sequence) @ submap.pose)
        for sequence, submap in iter_map_submaps(sequences)
    ]
    distractors = DistractorGenerator([xyz for _, xyz, _ in submaps])
    for submap in submaps:
        for name in ("town", "small"):
            client.put_submap(name, *submap)
    for index in range(ENCODED_DISTRACTOR_COUNT):
        client.put_submap("encoded", index, distractors.generate_cloud(index), np.eye(4))
    queries = list(iter_queries(sequences, LocateOptions()))
    scans, clips = ([query for query in queries if query.query_type == query_type] for query_type in ("scans", "clips"))
    for submap_count in sorted(args.submaps):
        add_distractors(store, distractors, cache, submap_count)
        metrics[f"{client.map('town')['submaps']:,} submaps"] = {
            typed_queries[0].query_type: measure_queries(client, "town", typed_queries)
            for typed_queries in (scans, clips[::3])
            if typed_queries
        }

    with Server(*flags) as replica, replica.create_client() as replica_client:
        get_memory_info = psutil.Process(replica.process.pid).memory_info
        measure_queries(replica_client, "small", scans)
        initial_rss, first_query_s = (
            get_memory_info().rss,
            measure_seconds(partial(send_query, replica_client, "town", scans[0])),
        )
        measure_queries(replica_client, "town", scans)
        metrics["a new replica"] = {
            "first query s": first_query_s,
            "added MB": round((get_memory_info().rss - initial_rss) / 1e6),
        }

    file = directory / "town.psmap"
    metrics["export"] = {
        "s": measure_seconds(partial(client.export_map, "town", file)),
        "MB": round(file.stat().st_size / 1e6),
    }
    client.delete_map("town")
    metrics["import s"] = measure_seconds(partial(client.import_map, "town", file))
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drives", type=Path, help="a directory of sequences, as for `map build`")
    parser.add_argument("--submaps", type=int, nargs="+", default=[0, 1000, 10_000, 100_000], help="the map's sizes")
    parser.add_argument("--cache", type=Path, help="a trusted pickle written by `place_recognition.py --cache`")
    parser.add_argument("--sqlite", action="store_true", help="use SQLite instead of Redis")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    args = parser.parse_args()
    cache = pickle.loads(args.cache.read_bytes()) if args.cache else {}
    with tempfile.TemporaryDirectory() as directory, ExitStack() as exit_stack:
        print_report(run_benchmark(args, cache, Path(directory), exit_stack), args.json)


if __name__ == "__main__":
    main()
