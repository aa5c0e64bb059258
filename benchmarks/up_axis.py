"""Score an object model without the `up` option, on copies of its test shapes rotated to each up axis."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import print_report
from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.geometry.transforms import TO_Z_UP
from pointserve.models.folder import Model
from pointserve.models.repository import ModelRepository
from pointserve.result import Result
from pointserve.runtime.compute_pool import ComputePool, get_cpu_limit
from pointserve.runtime.malloc import configure_malloc
from pointserve.task import LoadedModel, RequestContext
from pointserve_gateway.registry import TASKS


def evaluate_axis(
    model: Model, loaded_model: LoadedModel, data_directory: Path, axis: str, is_declared: bool
) -> dict[str, Any]:
    """Evaluate with the shapes rotated from the card's up axis to `axis`."""
    task, rotation, outcomes = TASKS[model.card.task], TO_Z_UP[model.card.up].T @ TO_Z_UP[axis], []

    def run_rotated(cloud: Cloud, options: Any, context: RequestContext) -> Result:
        result = loaded_model.pipeline(
            replace(cloud, xyz=cloud.xyz @ rotation.astype(cloud.xyz.dtype)), options, context
        )
        outcomes.append((result.settings["up"] == axis, any("`up`" in warning for warning in result.warnings)))
        return result

    options = task.options(up=axis if is_declared else None)
    scores = task.evaluate_model(replace(loaded_model, pipeline=run_rotated), model, data_directory, None, options)
    is_correct, is_warned = np.array(outcomes).T
    masks = {"correct axis": is_correct, "warned": is_warned, "wrong and not warned": ~is_correct & ~is_warned}
    score = next(scores[name] for name in ("accuracy", "mean_iou_per_shape", "mean_iou") if name in scores)
    return {"score": score} | {f"{name}, %": round(100 * mask.mean(), 1) for name, mask in masks.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", type=Path, nargs="*", default=[], help="additional model directories")
    parser.add_argument("--axes", default=",".join(TO_Z_UP), help="comma-separated")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    args = parser.parse_args()
    configure_malloc()
    model = ModelRepository(args.models).get_model(args.model)
    loaded_model = TASKS[model.card.task].load_model(model, EngineConfig(pool=ComputePool(get_cpu_limit())))
    rows = {f"{axis} up": evaluate_axis(model, loaded_model, args.data, axis, False) for axis in args.axes.split(",")}
    print_report(rows | {"declared up": evaluate_axis(model, loaded_model, args.data, model.card.up, True)}, args.json)


if __name__ == "__main__":
    main()
