"""`python -m tests.properties.find_lazy_loads MODEL` prints, as JSON, what requests compile or import after warm-up.

It needs its own process, as a model has in Triton: in a shared one, another test could have loaded the same code.
"""

import json
import sys
import traceback
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numba.core import event

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput
from pointserve.geometry.transforms import TO_Z_UP, make_yaw_rotation
from pointserve.models.repository import ModelRepository
from pointserve.runtime.compute_pool import ComputePool
from pointserve.schemas import InspectOptions
from pointserve.synthetic.room import generate_cloud as generate_room
from pointserve.task import RequestContext
from pointserve_gateway.inference import inspection
from pointserve_gateway.registry import TASKS

OPTIONS = [
    {"votes": 2},
    {"confidence": True},
    {"instances": True},
    {"frame": "world"},
    {"category": "chair"},
    {"descriptor": "both"},
]


class CompilerListener(event.Listener):
    """Records who takes numba's compiler lock, which it holds to compile a kernel or load one from its cache."""

    def __init__(self):
        self.callers = set()

    def on_start(self, _):
        frames = [
            frame
            for frame in traceback.extract_stack()
            if "pointserve" in frame.filename and "site-packages" not in frame.filename
        ]
        self.callers.add(f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "unknown")

    def on_end(self, _):
        pass


def copy_read_only(values):
    return None if values is None else np.frombuffer(values.tobytes(), values.dtype).reshape(values.shape)


def generate_variants(cloud):
    """Yield `cloud` with the dtypes, memory layouts, units and frames that other file formats would give."""
    xyz, tilt = np.ascontiguousarray(cloud.xyz), make_yaw_rotation(0.2)[[2, 0, 1]][:, [2, 0, 1]]
    cloud = Cloud(xyz, cloud.intensity, rgb=cloud.rgb)
    yield cloud
    yield Cloud(copy_read_only(xyz), copy_read_only(cloud.intensity), rgb=copy_read_only(cloud.rgb))
    yield Cloud(copy_read_only(xyz.astype(float)))
    yield Cloud.from_array(copy_read_only(np.column_stack([xyz, xyz[:, 0]])))
    yield Cloud(np.asfortranarray(xyz), rgb=np.asfortranarray(np.full(xyz.shape, 90, np.uint8)))
    yield replace(cloud, faces=copy_read_only(np.arange(len(xyz) // 3 * 3, dtype=np.int32).reshape(-1, 3)))
    yield replace(cloud, xyz=xyz @ TO_Z_UP["y"] * 1000, units="mm")
    yield replace(cloud, xyz=xyz @ tilt + (5e5, 5e6, 100))
    yield Cloud(np.vstack([xyz, [[np.nan, 0, 0], [1e7, 0, 0]]]))
    yield Cloud(np.concatenate([xyz[::2] + np.ptp(xyz, axis=0) * (i, 0, 0) for i in range(4)]))  # tiles
    yield Cloud(xyz[:100])


def create_request_runner(model, task):
    """Load and warm up `model`. Return a function that runs one request, and the class of its options."""
    loaded_model = task.load_and_warm_up(model, EngineConfig(pool=ComputePool(2)))
    if task.name != "locate":
        return lambda cloud, options: loaded_model.pipeline(cloud, options, RequestContext()), task.options

    from pointserve_placerec.maps.in_memory import InMemoryMap
    from pointserve_placerec.schemas import LocateOptions

    def run_map_operations(cloud, options):
        memory_map = InMemoryMap(model, loaded_model)
        memory_map.add_submap("submap", np.eye(4), cloud, options)
        memory_map.locate(cloud, options)
        memory_map.decode_submap("submap")

    return run_map_operations, LocateOptions


def main(name):
    if name == "inspect":
        inspection.warm_up()
        run_request, options_class = inspection.inspect_cloud, InspectOptions
        clouds = [generate_room(0.1), TASKS["segment"].generate_cloud(0.05)]
    else:
        model = ModelRepository().get_model(name)
        task = TASKS[model.card.task]
        run_request, options_class = create_request_runner(model, task)
        generate_cloud = generate_room if name == "pct-indoor" else task.generate_cloud
        clouds = [generate_cloud(0.1 if task.name in ("segment", "instances") else 0.3)]

    requests = [(variant, options_class()) for cloud in clouds for variant in generate_variants(cloud)]
    option_names = options_class.model_fields.keys()
    requests += [(clouds[0], options_class(**options)) for options in OPTIONS if options.keys() <= option_names]
    listener, initial_modules, success_count = CompilerListener(), set(sys.modules), 0
    event.register("numba:compiler_lock", listener)
    for cloud, options in requests:
        with suppress(InvalidInput):
            run_request(cloud, options)
            success_count += 1
    report = {"kernels": sorted(listener.callers), "imports": sorted(set(sys.modules) - initial_modules)}
    print(json.dumps(report | {"success_fraction": success_count / len(requests)}))


if __name__ == "__main__":
    main(sys.argv[1])
