"""`pointserve models`."""

import json
from importlib import import_module
from pathlib import Path
from typing import Annotated, get_args

from typer import Argument, Option, Typer

from pointserve.errors import InvalidInput, NotFound, quote_truncated
from pointserve_cli import options
from pointserve_cli.loading import find_model, import_training_module, open_model_repository

app = Typer(help="List, pull, import and export models.", no_args_is_help=True)


@app.command("pull")
def pull_model(
    name: Annotated[str, Argument(metavar="NAME", help="The model to download: partslip.")],
    models: options.OutputModels,
    source: Annotated[
        Path | None, Option("--from", metavar="DIR", help="Use this copy of the checkpoint instead of downloading it.")
    ] = None,
) -> None:
    """Download the detector for text prompts (610 MB), and export it to ONNX."""
    from rich.console import Console

    from pointserve.models.folder import CARD_FILE, Model, get_unused_model_path

    if name.lower() != "partslip":
        raise NotFound(f"there is no model {quote_truncated(name)} to pull; available: partslip")
    if (models / "partslip" / CARD_FILE).is_file() and Model.open(models / "partslip").card.architecture == "partslip":
        print(f"{models / 'partslip'} is already there; delete it to pull it again")
        return
    output_directory = get_unused_model_path(models, "partslip")
    import_training_module("partslip")  # raises with the install command if the train extra is missing
    checkpoint = import_module("pointserve_partseg.partslip.checkpoint")  # imports torch, so it is loaded by name
    checkpoint_directory, console = source or checkpoint.download_checkpoint(), Console(stderr=True)
    with console.status("converting"):
        model = checkpoint.export_checkpoint(checkpoint_directory, output_directory, console.print)
    print(f"wrote {model.path}")


@app.command("list")
def list_models(
    models: options.Models = None, commercial_only: options.CommercialOnly = False, as_json: options.Json = False
) -> None:
    """Show the bundled models and those under --models."""
    available_models = open_model_repository(models, commercial_only).models.values()
    if as_json:
        print(json.dumps([{"name": model.name, **model.card.model_dump()} for model in available_models], indent=2))
        return
    for model in available_models:
        card = model.card
        terms = "commercial use allowed" if card.commercial_use else "non-commercial"
        print(f"{model.name}: {card.task}, {card.architecture}, {len(card.classes)} classes, {terms}")
        print(f"    trained on {card.training_data}\n    {card.licence}")


@app.command("import")
def import_model(
    architecture: Annotated[str, Argument(metavar="ARCH", help="2dpass, hais, pct or depoco.")],
    checkpoint: Annotated[Path, Argument(help="A checkpoint released by the paper's authors.")],
    name: options.NewModelName,
    models: options.OutputModels,
) -> None:
    """Convert a released checkpoint, without running any code in it."""
    from pointserve.models.folder import get_unused_model_path

    if not hasattr(training := import_training_module(architecture), "import_checkpoint"):
        raise InvalidInput(f"{architecture} has no importer; create a model with `pointserve train`")
    model = training.import_checkpoint(checkpoint, get_unused_model_path(models, name))
    print(f"wrote {model.path}")


@app.command("export")
def export_model(
    name: Annotated[str, Argument(metavar="MODEL", help="A model's name or directory.")],
    output: Annotated[Path | None, Option("--output", "-o", help="The directory to write the graphs into.")] = None,
    triton: Annotated[
        Path | None, Option(metavar="DIR", help="The Triton model repository to write onnxruntime models into.")
    ] = None,
    engine: Annotated[
        str | None, Option(help="With --triton, write only the models of triton-onnx or of triton-tensorrt.")
    ] = None,
    data: options.Data = None,
    models: options.Models = None,
    points: Annotated[
        list[int] | None, Option(min=1024, max=2**22, help="A graph's point count; repeat for several graphs.")
    ] = None,
    use_float16: Annotated[bool, Option("--float16/--float32", help="The dtype of a sparse network's weights.")] = True,
) -> None:
    """Write ONNX graphs with static shapes, which TensorRT loads without plugins, or native Triton models."""
    from pointserve.engines import DEFAULT_DATA_DIRECTORY
    from pointserve.engines.native import NativeEngineName
    from pointserve.engines.onnx.export import export_padded_graphs
    from pointserve.engines.onnx.padded import BUCKET_POINT_COUNTS
    from pointserve_gateway.backends.triton.native_models import export_native_models

    model, engine_names = find_model(name, models), get_args(NativeEngineName)
    if not model.list_networks():
        raise InvalidInput(f"{model.name} has no network of its own; export {model.card.base or 'another model'}")
    if output and not (triton or engine):
        paths = export_padded_graphs(model, output, points or BUCKET_POINT_COUNTS, use_float16)
    elif triton and not (output or points) and use_float16:
        if engine not in (None, *engine_names):
            raise InvalidInput(f"--engine must be {' or '.join(engine_names)}, not {quote_truncated(engine)}")
        cache_directory = (data or DEFAULT_DATA_DIRECTORY).expanduser().absolute() / "tensorrt"
        paths = export_native_models(model, triton, [engine] if engine else engine_names, cache_directory)
    else:
        raise InvalidInput("give either --output, with --points and --float32, or --triton, with --engine")
    for path in paths:
        print(f"wrote {path}")
