"""Measure PartSLIP on labelled objects: zero-shot and tuned accuracy, and latency through a server."""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import measure_median_ms, print_report, read_peak_mb
from pointserve.datasets import Dataset, Sample
from pointserve.engines import EngineConfig
from pointserve.models.repository import ModelRepository
from pointserve.runtime.compute_pool import ComputePool, get_cpu_limit
from pointserve.runtime.malloc import configure_malloc
from pointserve.schemas import parse_options
from pointserve.task import Pipeline, RequestContext
from pointserve.training.config import TrainingConfig
from pointserve_partseg.partslip.datasets import open_categories
from pointserve_partseg.partslip.evaluation import score_object
from pointserve_partseg.partslip.metrics import MetricAccumulator
from pointserve_partseg.partslip.rendering.renderer import CAMERA_ANGLES_DEG
from pointserve_partseg.task import PARTS
from pointserve_segmentation.synthetic import generate_street_scan
from tests.support.servers import Server

SECOND_PROMPT = "top,bottom,side,hinge,rim"
UNRELATED_PROMPT = (  # none of these was used to choose a threshold
    "zebra,mango,saxophone,rainbow,noodles,kangaroo,glacier,mitten,submarine,spider,castle,broccoli,owl,justice,"
    "january,qwerty,pancake,bicycle,mushroom,whale,cheese,desert,bracelet,harp,wizard,rabbit,planet,crayon,lemon,tent"
)


def measure_accuracy(data_directory: Path, models_directory: Path) -> dict[str, Any]:
    """Score each category zero-shot, and with a model tuned on that category's training objects."""
    from pointserve_partseg.partslip.training import train_model

    base_model, engine_config = (
        ModelRepository([models_directory]).get_model("partslip"),
        EngineConfig(pool=ComputePool(get_cpu_limit())),
    )
    zero_shot_pipeline, accumulators = (
        PARTS.load_model(base_model, engine_config).pipeline,
        defaultdict(MetricAccumulator),
    )
    detections: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    trainable = {category.name for category in open_categories(data_directory, None, training=True)}
    for category in open_categories(data_directory, None, training=False):
        pipelines = {"zero-shot": zero_shot_pipeline}
        if category.name in trainable:
            with tempfile.TemporaryDirectory() as directory:
                model = train_model(
                    TrainingConfig(data_directory / category.name, Path(directory, "tuned"), 30, start_from=base_model)
                )
                tuned = PARTS.load_model(replace(model, base=base_model), engine_config).pipeline
            pipelines |= {"zero-shot, categories with training objects": zero_shot_pipeline, "tuned": tuned}
        for sample, aggregate, (name, pipeline) in product(category.samples, (False, True), pipelines.items()):
            options = parse_options(PARTS.options, {"aggregate": aggregate})
            score_object(accumulators[name + ", aggregated" * aggregate], pipeline, options, category, sample)
            if not aggregate:
                record_detections(detections[name], pipeline, category, sample)
    summaries = {name: accumulator.summarize_scores() for name, accumulator in accumulators.items()}
    parts = {part: row["iou"] for part, row in summaries["zero-shot"]["classes"].items()}
    parts |= {part: f"{parts[part]}, {row['iou']}" for part, row in summaries["tuned"]["classes"].items()}
    means = {
        name: {key: value for key, value in values.items() if key != "classes"} for name, values in summaries.items()
    }
    for name, groups in detections.items():
        means[name] |= {f"found, of {group}": f"{sum(values)} of {len(values)}" for group, values in groups.items()}
    return means | {"IoU of each part, zero-shot and tuned": parts}


def record_detections(detections: dict[str, list[bool]], pipeline: Pipeline, category: Dataset, sample: Sample) -> None:
    cloud, true_labels, _ = sample.read()

    def run_prompt(prompt: str) -> list[dict[str, Any]]:
        return pipeline(cloud, parse_options(PARTS.options, {"prompt": prompt}), RequestContext()).parts

    for label, part in enumerate(run_prompt(",".join(category.classes))):
        detections["parts that it has" if label in true_labels else "parts that it lacks"].append(part["found"])
    detections["unrelated words"] += [
        part["score"] >= 0.5 for part in run_prompt(UNRELATED_PROMPT)
    ]  # as if each were sent alone


def measure_speed(data_directory: Path, models_directory: Path, engine: str) -> dict[str, Any]:
    """Time one test object of each category, over REST with JSON responses."""
    objects = [
        (category.samples[0].path.read_bytes(), ",".join(category.classes))
        for category in open_categories(data_directory, None, False)
    ]
    with Server("--tasks", "segment,parts", "--models", models_directory, "--engine", engine) as server:

        def post_object(body: bytes, **query: str) -> dict[str, float]:
            start = time.perf_counter()
            response = server.http.post("/v1/parts", content=body, params=query).raise_for_status()
            return {"whole request": 1000 * (time.perf_counter() - start), **response.json()["timings_ms"]}

        def compute_medians(timings: list[dict[str, float]]) -> dict[str, float]:
            return {stage: round(float(np.median([timing[stage] for timing in timings])), 1) for stage in timings[0]}

        first_timings = [post_object(body, prompt=prompt) for body, prompt in objects]
        metrics: dict[str, Any] = {
            "first request, ms": compute_medians(first_timings),
            "slowest first request, ms": round(max(timing["whole request"] for timing in first_timings)),
            "all but the detector, ms": round(
                np.median([timing["total"] - timing["detect"] for timing in first_timings])
            ),
            "another prompt of five names, ms": compute_medians(
                [post_object(body, prompt=SECOND_PROMPT) for body, _ in objects]
            ),
            "peak memory, MB": read_peak_mb(server),
        }
        scan = generate_street_scan()
        fast_requests = {
            "segment": lambda _: server.post(scan),
            "category": lambda _: post_object(objects[0][0], category="chair"),
        }
        for (name, request), up in zip(fast_requests.items(), "xz", strict=True):
            metrics[f"{name}, alone, ms"] = measure_median_ms(request, range(5), 4)
            with ThreadPoolExecutor(2) as pool:  # a different `up` avoids cache hits
                futures = [pool.submit(post_object, body, prompt=prompt, up=up) for body, prompt in objects]
                metrics[f"{name}, beside prompts, ms"] = measure_median_ms(request, range(5), 4)
                assert not futures[-1].done()
                pool.shutdown(cancel_futures=True)
    return metrics


def measure_baseline() -> dict[str, Any]:
    """Time the detector alone in transformers, on the same number of views."""
    import torch
    from transformers import OwlViTForObjectDetection

    from pointserve_partseg.partslip.checkpoint import REPOSITORY, REVISION

    network = OwlViTForObjectDetection.from_pretrained(REPOSITORY, revision=REVISION)
    inputs = {"pixel_values": torch.rand(1, 3, 768, 768), "input_ids": torch.randint(49_408, (3, 16))}
    with torch.inference_mode():
        return {
            "transformers' detector, ms": round(
                len(CAMERA_ANGLES_DEG) * measure_median_ms(lambda _: network(**inputs), [0], 5)
            )
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["accuracy", "speed"])
    parser.add_argument("data", type=Path, help="a directory of categories, each with train/ and test/")
    parser.add_argument("--models", type=Path, required=True, help="a directory with the pulled model")
    parser.add_argument("--engine", default="auto", help="for speed")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    args = parser.parse_args()
    configure_malloc()
    if args.measure == "accuracy":
        print_report(measure_accuracy(args.data, args.models), args.json)
    else:
        print_report(measure_speed(args.data, args.models, args.engine) | measure_baseline(), args.json)


if __name__ == "__main__":
    main()
