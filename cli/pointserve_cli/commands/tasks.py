"""`pointserve segment`, `instances`, `classify`, `parts` and `inspect`. Each of a task's options becomes a flag."""

from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, BadParameter, Option

from pointserve.errors import InvalidInput
from pointserve_cli import options
from pointserve_cli.generated_flags import Callback, make_option_flags, set_parameters

# Not read from the task registry, which `pointserve --help` does not import.
SUMMARIES = {
    "segment": "Label every point of a LiDAR scan.",
    "instances": "Find the objects in a room or a street scan.",
    "classify": "Classify an object.",
    "parts": "Label an object's parts, by its category or by a text prompt.",
    "inspect": "Show a file's fields, bounds and estimated settings.",
}
# `inspect` runs no model.
_MODEL_ONLY_FLAGS = {"demo", "model", "models", "engine", "threads", "commercial_only", "output_format"}
_SEGMENT_ONLY_FLAGS = {"shard", "tile_points", "concurrency"}
_STREET_TASKS = ("segment", "instances")
REMOTE_CONCURRENCY = 4  # tiles


def build_callback(task_name: str) -> Callback:
    """Return the command's callback, with the flags of `_run_task` and one for each of the task's other options."""
    from pointserve_cli.batch.predictors import get_options_schema

    option_flags = make_option_flags(get_options_schema(task_name))
    shared_flags = {
        name: flag for name, flag in signature(_run_task).parameters.items() if flag.kind is Parameter.KEYWORD_ONLY
    }
    excluded_names = set(_MODEL_ONLY_FLAGS if task_name == "inspect" else ())
    excluded_names |= set() if task_name == "segment" else _SEGMENT_ONLY_FLAGS
    excluded_names |= set() if "temporal" in option_flags else {"ignore_poses"}
    if "views" not in option_flags:  # the boolean option `views` is a directory on the command line
        excluded_names.add("views")
    option_flags = {name: flag for name, flag in option_flags.items() if name not in shared_flags}
    sources, output, *other_flags = (flag for name, flag in shared_flags.items() if name not in excluded_names)

    def run_command(**values: Any) -> None:
        task_options = options.drop_unset(**{name: values.pop(name) for name in option_flags})
        _run_task(task_name, task_options, **values)

    return set_parameters(run_command, [sources, output, *option_flags.values(), *other_flags])


def _run_task(
    task_name: str,
    task_options: dict[str, Any],
    *,
    sources: Annotated[
        list[str] | None,
        Argument(metavar="INPUT...", help="Point clouds, meshes or bags, directories of them, or s3:// URLs."),
    ] = None,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A file, whose suffix selects the format; or a directory, for one file per cloud. "
            "Either may be an s3:// URL. For segment, a .gif animates a directory or a bag.",
        ),
    ] = None,
    views: Annotated[
        Path | None, Option(file_okay=False, help="With --prompt, write the rendered views and their boxes here.")
    ] = None,
    output_format: Annotated[
        str | None,
        Option(
            "--format",
            help="The suffix to write when -o is a directory, such as laz or npy. "
            "Default: ply or json, or a survey's own.",
        ),
    ] = None,
    demo: Annotated[bool, Option("--demo", help="Use a generated cloud instead of INPUT.")] = False,
    model: options.Model = None,
    columns: options.Columns = None,
    topic: options.Topic = None,
    force: Annotated[bool, Option("--force", help="Also rewrite outputs that are up to date.")] = False,
    ignore_poses: options.IgnorePoses = False,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Do part I of N, counted from 0. The parts' outputs equal one run's.")
    ] = None,
    tile_points: Annotated[
        int | None,
        Option(
            min=1000,
            max=16_000_000,
            metavar="N",
            help="The point limit of a survey's tiles, which bounds memory. Default: 3000000.",
        ),
    ] = None,
    concurrency: Annotated[
        int | None,
        Option(
            min=1,
            max=256,
            metavar="N",
            help=f"A survey's tiles in flight. Default: 1, or {REMOTE_CONCURRENCY} with --server.",
        ),
    ] = None,
    as_json: options.Json = False,
    server: options.Server = None,
    api_key: options.ApiKey = None,
    tls: options.Tls = False,
    tls_ca: options.TlsCa = None,
    models: options.Models = None,
    commercial_only: options.CommercialOnly = False,
    engine: options.Engine = "auto",
    threads: options.Threads = None,
) -> None:
    if demo == bool(sources):
        demo_hint = "" if task_name == "inspect" else ", or --demo for a generated cloud"
        raise BadParameter(f"pass either a file or a directory{demo_hint}", param_hint="INPUT")
    from pointserve.formats.timestamps import POSE_FILENAMES, TIMES_FILENAMES
    from pointserve_cli.batch import predictors
    from pointserve_cli.batch.output_paths import plan_outputs
    from pointserve_cli.batch.runner import BatchRunner
    from pointserve_cli.batch.storage import parse_location
    from pointserve_cli.batch.stream_runner import StreamRunner, list_animation_inputs, write_animation
    from pointserve_cli.survey.planning import DEFAULT_TILE_POINTS, plan_survey
    from pointserve_cli.survey.shards import Shard

    def create_predictor(option_values: dict[str, Any]) -> predictors.Predictor:
        if server:
            return predictors.create_remote_predictor(
                task_name, option_values, server, api_key, tls_ca or tls, commercial_only
            )
        return predictors.create_local_predictor(task_name, option_values, models, engine, threads, commercial_only)

    if shard is not None and (demo or output is None):
        raise BadParameter("shards need an INPUT and -o", param_hint="--shard")
    task_options = task_options | options.drop_unset(views=bool(views), model=model, columns=columns, topic=topic)
    locations, output_location = (
        list(map(parse_location, sources or ())),
        None if output is None else parse_location(output),
    )
    is_temporal = bool(task_options.get("temporal"))
    is_animation = task_name in _STREET_TASKS and str(output_location).lower().endswith(".gif")
    if (is_temporal or is_animation) and (demo or shard or not all(isinstance(path, Path) for path in locations)):
        raise InvalidInput("--temporal and animations need a local directory or bag, and cannot be split into shards")
    if is_animation and output_location:
        paths = list_animation_inputs(cast(list[Path], locations))
        write_animation(
            create_predictor(task_options), paths, output_location, is_temporal and not ignore_poses, as_json
        )
        return
    used_filenames = (*TIMES_FILENAMES, *POSE_FILENAMES) if is_temporal else ()
    plan = plan_outputs(
        task_name, predictors.get_output_formats(task_name), locations, output_location, output_format, used_filenames
    )
    if is_temporal:
        if not plan.is_batch:
            raise InvalidInput("--temporal needs a directory or a bag as INPUT, and a directory or a .gif as -o")
        StreamRunner(
            create_predictor(task_options), plan, None, force, as_json, False, read_poses=not ignore_poses
        ).run_plan()
        return
    follow_symlinks, survey = plan.output == output_location and not plan.is_batch, None
    if task_name == "segment" and sources:
        is_format_chosen = bool(output_format) or follow_symlinks
        survey = plan_survey(plan, is_format_chosen, tile_points, Shard() if shard is None else Shard.from_text(shard))
        plan = survey.outputs
    arguments = create_predictor(task_options), plan, views, force, as_json, follow_symlinks
    if not (survey and survey.groups):
        BatchRunner(*arguments).run_plan()
        return
    from pointserve_cli.survey.runner import SurveyRunner
    from pointserve_cli.survey.settings import SurveyConfig

    concurrency = concurrency or (REMOTE_CONCURRENCY if server else 1)
    config = SurveyConfig(task_options, create_predictor, bool(server), concurrency, tile_points or DEFAULT_TILE_POINTS)
    SurveyRunner(*arguments, survey=survey, config=config).run_plan()
