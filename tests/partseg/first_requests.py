"""Warm up one model, send it varied inputs, and print the kernels and modules that were loaded only then.

Usage: first_requests.py MODEL [MODELS_DIRECTORY...]
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from numba.core.dispatcher import Dispatcher

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.geometry.transforms import TO_Z_UP, make_yaw_rotation
from pointserve.models.repository import ModelRepository
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_gateway.registry import TASKS

model = ModelRepository([Path(argument) for argument in sys.argv[2:]]).get_model(sys.argv[1])
task = TASKS[model.card.task]
pipeline, chair = task.load_and_warm_up(model, EngineConfig(pool=ComputePool(2))).pipeline, task.generate_cloud(0.3)

unaligned = np.frombuffer(b"\0" + np.pad(chair.xyz, ((0, 0), (0, 1))).tobytes(), np.float32, offset=1).reshape(-1, 4)
with_outliers = np.vstack([chair.xyz[::20] @ make_yaw_rotation(1) @ TO_Z_UP["y"], [[np.nan, 0, 0], [1e6, 0, 0]]])
faces = np.arange(len(chair) // 3 * 3, dtype=np.int32).reshape(-1, 3)
clouds = [Cloud(unaligned[:, :3], rgb=chair.rgb), Cloud(np.asfortranarray(with_outliers)), replace(chair, faces=faces)]
options = {
    "pct-classify": [{}, {"top": 40}, {"up": "x"}],
    "pct-parts": [{}, {"category": "chair"}, {"confidence": True}],
    "partslip": [{"prompt": "leg,seat", flag: True} for flag in ("views", "aggregate", "confidence")],
}[model.name]

lazy_kernels, initial_modules, compile_or_load = [], set(sys.modules), Dispatcher.compile
Dispatcher.compile = lambda kernel, types: (
    lazy_kernels.append((kernel.__name__, types)) or compile_or_load(kernel, types)
)
for cloud, request_options in zip(clouds, options, strict=True):
    pipeline(cloud, task.options(**request_options), RequestContext())
print([*lazy_kernels, *sorted(set(sys.modules) - initial_modules)])
