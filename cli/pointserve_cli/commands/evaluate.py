"""`pointserve evaluate`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pointserve_cli import options
from pointserve_cli.loading import create_runtime, find_model


def evaluate_model(
    model_name: Annotated[str, Argument(metavar="MODEL", help="A model's name or directory.")],
    data: Annotated[Path, Argument(help="A dataset in a layout that `train` reads. Sequence 08 or test/ is scored.")],
    models: options.Models = None,
    split: options.Split = None,
    votes: options.Votes = None,
    up: options.Up = None,
    temporal: Annotated[
        bool, Option("--temporal", help="Run each street sequence as a stream, and score flicker, motion and tracks.")
    ] = False,
    record: Annotated[bool, Option("--record", help="Write the scores into the model's card.")] = False,
    engine: options.Engine = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Score a model on labelled data, with the serving pipeline."""
    from pointserve.datasets.held_out import check_recordable
    from pointserve.errors import InvalidInput
    from pointserve.schemas import parse_options
    from pointserve_gateway.registry import get_task

    model = find_model(model_name, models)
    task = get_task(model.card.task)
    placeholders = dict.fromkeys(task.path_parameters, "evaluation")  # required options, such as `map`, that are unused
    if temporal and model.card.architecture != "2dpass":
        raise InvalidInput(f"--temporal scores 2dpass models, and {model.name} is a {model.card.architecture} model")
    settings = options.drop_unset(votes=votes, temporal=temporal or None)
    task_options = parse_options(task.options, placeholders | settings | options.drop_unset(model=model.name, up=up))
    loaded_model = task.load_model(model, create_runtime(engine, threads))
    scores = task.evaluate_model(loaded_model, model, data, split, task_options)
    if record:
        check_recordable(model, scores)
        model.record_accuracy({"data": data.resolve().name} | settings | scores)
    if as_json:
        print(json.dumps(scores, indent=2))
        return
    if class_scores := scores.pop("classes", None):
        _print_table(class_scores)
    _print_scores(scores)


def _print_scores(scores: dict[str, object], indent: str = "") -> None:
    for name, value in scores.items():
        title = f"{indent}{name.replace('_', ' ').replace('iou', 'IoU')}:"
        if isinstance(value, dict):
            print(title)
            _print_scores(value, indent + "  ")
        else:
            print(title, ", ".join(value) if isinstance(value, list) else value)


def _print_table(rows: dict[str, dict[str, object]]) -> None:
    width = max(map(len, rows))
    print("class".ljust(width), *(f"{column:>10}" for column in next(iter(rows.values()))))
    for name, row in rows.items():
        print(name.ljust(width), *(f"{value!s:>10}" for value in row.values()))
    print()
