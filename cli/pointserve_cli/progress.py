"""Progress display on standard error. rich is slow to import, so it is imported only for a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

from pointserve_cli.console import print_stderr

LOG_STAGES_AFTER_S = 1.0  # without a terminal, stages that start later than this are logged
LOG_PERCENTAGE_INTERVAL_S = 30.0  # without a terminal


@contextmanager
def show_progress_bar(
    title: str, total: float | None = None, shows_count: bool = True
) -> Iterator[Callable[..., None]]:
    """Yield an update function that takes rich's `advance`, `completed` and `total`."""
    if not sys.stderr.isatty():
        yield lambda **_: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), *[MofNCompleteColumn()] * shows_count
    console = Console(stderr=True, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as progress:
        task_id = progress.add_task(title, total=total)
        yield lambda **changes: progress.update(task_id, **changes)


@contextmanager
def show_percentage(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a thread-safe function that advances a long job by an amount of `total`."""
    if not sys.stderr.isatty():
        completed, log_time, lock = 0.0, time.monotonic(), Lock()

        def log_percentage(amount: float) -> None:
            nonlocal completed, log_time
            with lock:
                completed += amount
                if time.monotonic() - log_time > LOG_PERCENTAGE_INTERVAL_S:
                    print_stderr(f"{title}: {min(completed / total, 1):.0%}")
                    log_time = time.monotonic()

        yield log_percentage
        return
    with show_progress_bar(title, total, shows_count=False) as update_progress:
        yield lambda amount: update_progress(advance=amount)


@contextmanager
def show_stages(title: str) -> Iterator[Callable[[str], None]]:
    """Yield a function to call with each stage's name when it starts."""
    if not sys.stderr.isatty():
        start_time, seen_stages = time.monotonic(), set[str]()

        def log_stage(stage: str) -> None:
            if stage not in seen_stages and time.monotonic() - start_time > LOG_STAGES_AFTER_S:
                print_stderr(f"{title}: {stage}")
            seen_stages.add(stage)

        yield log_stage
        return
    from rich.console import Console

    with Console(stderr=True).status(title) as status:
        yield lambda stage: status.update(f"{title}: {stage}")
