"""Imports modules and loads kernels before the tests need them.

Usage: preloading.py FUNCTION...

As a script, it fills numba's cache for its interpreter. Concurrent test processes would otherwise each compile the
same kernels. It must run in Triton's environment too, which has no test dependencies.
"""

import gc
import sys
from importlib import import_module

GC_THRESHOLD = 50_000  # at the default, collections take up to a third of the time of imports and compilation


def warm_up_models(task_names=None):
    """Warm up the default models of `task_names`, or else every bundled model, on the calling thread."""
    from pointserve.engines import EngineConfig
    from pointserve.models.repository import ModelRepository
    from pointserve_gateway.registry import TASKS

    repository = ModelRepository()
    for model in map(repository.select_model, task_names) if task_names else repository.models.values():
        TASKS[model.card.task].load_and_warm_up(model, EngineConfig("cpu"))


def preload_serving():
    """Load what most servers and commands need."""
    import cv2

    from pointserve import formats
    from pointserve_gateway.inference import inspection
    from pointserve_gateway.registry import TASKS

    pipelines = [architecture.pipeline for task in TASKS.values() for architecture in task.architectures.values()]
    for name in ("pointserve_cli.main", "pointserve_gateway.server", "pointserve.client", *pipelines):
        import_module(name)
    formats.preload_modules()
    inspection.warm_up()
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)  # a fork would lose the threads of its pool
    warm_up_models(["segment", "locate"])
    cv2.setNumThreads(thread_count)


def preload_training():
    for name in ("pointserve_cli.main", "pointserve.nn.export", "pointserve.training.loop"):
        import_module(name)


if __name__ == "__main__":
    gc.set_threshold(GC_THRESHOLD)
    for function_name in sys.argv[1:]:
        globals()[function_name]()
