"""Runs models on the gateway's own threads. Their kernels release the GIL."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from pointserve.engines import EngineConfig
from pointserve.models.repository import ModelRepository
from pointserve.runtime.async_utils import await_shielded
from pointserve.task import LoadedModel, Method, RequestContext, Task
from pointserve_gateway.backends import SCAN_POINT_COUNT, CallOptions, ModelInfo

GPU_SCAN_CONCURRENCY = 8  # a GPU processes a scan in less time than the scan takes to arrive


class EmbeddedBackend:
    name = "embedded"

    def __init__(self, task: Task, repository: ModelRepository, engine_config: EngineConfig) -> None:
        self._task, self._repository, self._engine_config = task, repository, engine_config
        self.models: dict[str, ModelInfo] = {}
        self.excluded_cards = repository.get_excluded_cards(task.name)
        self._default_model = repository.select_model(task.name).name
        self._loaded_models: dict[str, LoadedModel] = {}
        # Admission bounds the work; spare threads only keep a small cloud from queueing behind a large one.
        thread_count = 2 * engine_config.pool.size + GPU_SCAN_CONCURRENCY
        self._executor = ThreadPoolExecutor(thread_count, task.name)
        self._slow_executor = ThreadPoolExecutor(thread_count, f"{task.name}-slow")

    async def start(self) -> None:
        for model in self._repository.models.values():
            if model.card.task == self._task.name:
                future = self._executor.submit(self._task.load_and_warm_up, model, self._engine_config)
                self._loaded_models[model.name] = loaded_model = await asyncio.wrap_future(future)
                self.models[model.name] = ModelInfo(model.card, loaded_model.engine)

    async def close(self) -> None:
        for executor in (self._executor, self._slow_executor):
            executor.shutdown(wait=False, cancel_futures=True)

    def get_default_model(self) -> str:
        return self._default_model

    def is_ready(self) -> bool:
        return self._default_model in self.models

    def is_responding(self) -> bool:
        return True

    def get_capacity(self) -> int:
        uses_gpu = any(model_info.engine == "cuda" for model_info in self.models.values())
        return SCAN_POINT_COUNT * (GPU_SCAN_CONCURRENCY if uses_gpu else max(2, self._engine_config.pool.size * 3 // 4))

    def get_large_slot_count(self) -> int:
        return self.get_capacity() // SCAN_POINT_COUNT // 2

    async def call_method[A, R](self, model: str, method: Method[A, R], arguments: A, options: CallOptions) -> R:
        cancelled, executor = threading.Event(), self._slow_executor if options.is_slow else self._executor
        loaded_model, context = self._loaded_models[model], RequestContext(cancelled.is_set)
        future = executor.submit(lambda: loaded_model.call_method(method, arguments, context))
        return await await_shielded(asyncio.wrap_future(future), cancelled.set)
