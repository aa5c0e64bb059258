"""The entry point: registers the commands, and converts errors to exit codes."""

import atexit
import gc
import os
import sys
from functools import partial
from typing import Annotated

from typer import Exit, Option, Typer

from pointserve.errors import PointserveError
from pointserve_cli import get_version
from pointserve_cli.commands import evaluate, locate, maps, models, replay, samples, serve, tasks, train, triton
from pointserve_cli.console import escape_unprintable, format_error
from pointserve_cli.generated_flags import add_lazy_command

app = Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time of --help
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
add_lazy_command(app, "serve", serve.SUMMARY, serve.build_callback)
app.command("samples")(samples.write_samples)
for task_name, summary in tasks.SUMMARIES.items():
    add_lazy_command(app, task_name, summary, partial(tasks.build_callback, task_name))
app.command("locate")(locate.locate)
app.command("replay")(replay.replay_sequence)
app.command("triton")(triton.start_triton)
app.command("train")(train.train_model)
app.command("evaluate")(evaluate.evaluate_model)
app.add_typer(models.app, name="models")
app.add_typer(maps.app, name="map")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(get_version())
        raise Exit


@app.callback()
def _parse_global_options(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Fast inference on point clouds. To generate example inputs, run: pointserve samples"""


def main() -> None:
    # Set before numpy is imported: OpenBLAS threads busy-wait, and compete with the compute pool for cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports allocate many long-lived objects. Scanning them for cycles takes a third of a short command's time.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="pointserve")
    except (PointserveError, OSError) as error:
        sys.exit(escape_unprintable(f"error: {format_error(error)}"))
