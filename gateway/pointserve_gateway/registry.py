"""The table of tasks, and of the architectures that serve each."""

from dataclasses import replace

from pointserve.errors import NotFound, quote_truncated
from pointserve.task import Architecture, Task
from pointserve_instance.task import INSTANCES
from pointserve_partseg.task import CLASSIFY, PARTS, PCT_INDOOR
from pointserve_placerec.task import LOCATE
from pointserve_segmentation.task import SEGMENT

# In addition to those that a task's own service declares. A new architecture adds a row.
EXTRA_ARCHITECTURES: list[tuple[Task, str, Architecture]] = [
    (SEGMENT, "pct", PCT_INDOOR),
    (
        SEGMENT,
        "aerial",
        Architecture.from_package("pointserve_segmentation.aerial", "pointserve_segmentation.aerial.cost"),
    ),
]


def _add_extra_architectures(task: Task) -> Task:
    extra = {name: architecture for owner, name, architecture in EXTRA_ARCHITECTURES if owner is task}
    return replace(task, architectures={**task.architectures, **extra})


TASKS = {task.name: _add_extra_architectures(task) for task in (SEGMENT, INSTANCES, CLASSIFY, PARTS, LOCATE)}


def get_task(name: str) -> Task:
    if name not in TASKS:
        raise NotFound(f"there is no task {quote_truncated(name)}; there are: {', '.join(TASKS)}")
    return TASKS[name]
