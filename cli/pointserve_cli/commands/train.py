"""`pointserve train`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from pointserve_cli import options
from pointserve_cli.loading import find_model, import_training_module

LIGHTNING_HELP = "Passed to Lightning's Trainer."


def train_model(
    architecture: Annotated[str, Argument(metavar="ARCH", help="2dpass, hais, pct, partslip or voloc.")],
    data: Annotated[Path, Argument(help="A dataset in a layout from docs/training.md.")],
    name: options.NewModelName,
    models: options.OutputModels,
    start_from: Annotated[str | None, Option("--from", metavar="MODEL", help="Fine-tune this model.")] = None,
    minutes: Annotated[
        float, Option(min=0.01, max=1e6, help="The time budget, which also sets the learning-rate schedule.")
    ] = 30,
    steps: Annotated[int | None, Option(min=1, help="Stop after this many steps, if that is sooner.")] = None,
    split: options.Split = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="A hyperparameter from docs/training.md.")
    ] = None,
    terms: Annotated[str | None, Option(help="The dataset's licence, for the model's card.")] = None,
    commercial_use: Annotated[
        bool | None,
        Option(
            "--commercial-use/--no-commercial-use",
            help="Whether the dataset's terms allow commercial use. A non-commercial --from model overrides it.",
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, help="The random seed for weight initialization and data order.")] = 0,
    workers: Annotated[int | None, Option(min=0, help="The number of data loader processes.")] = None,
    threads: options.Threads = None,
    accelerator: Annotated[str, Option(help=LIGHTNING_HELP)] = "auto",
    devices: Annotated[str, Option(help=LIGHTNING_HELP)] = "1",
    strategy: Annotated[str, Option(help=LIGHTNING_HELP)] = "auto",
    num_nodes: Annotated[int, Option(min=1, help=LIGHTNING_HELP)] = 1,
    precision: Annotated[str | None, Option(help=LIGHTNING_HELP)] = None,
) -> None:
    """Train a model on your own data.

    If it is interrupted, the same command resumes it.
    """
    if not all("=" in setting for setting in settings or ()):
        raise BadParameter("expected NAME=VALUE", param_hint="--set")
    training = import_training_module(architecture)
    from pointserve.models.folder import get_unused_model_path
    from pointserve.runtime.malloc import configure_malloc
    from pointserve.training.config import TrainingConfig

    configure_malloc()
    config = TrainingConfig(
        data_directory=data,
        output_directory=get_unused_model_path(models, name),
        minutes=minutes,
        steps=steps,
        start_from=find_model(start_from, [models] if models.is_dir() else None) if start_from else None,
        split=split,
        settings=dict(setting.split("=", 1) for setting in settings or ()),
        licence=terms,
        commercial_use=commercial_use,
        seed=seed,
        workers=workers,
        threads=threads,
        command=shlex.join(["pointserve", *sys.argv[1:]]),
        accelerator=accelerator,
        devices=devices,
        strategy=strategy,
        num_nodes=num_nodes,
        precision=precision,
    )
    if model := training.train_model(config):
        print(f"wrote {model.path}")
