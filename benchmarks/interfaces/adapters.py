"""An adapter for each interface. It takes a sample and returns the call to time, which returns stage timings."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from queue import SimpleQueue
from urllib.parse import urlencode

import grpc

from benchmarks.interfaces.cases import MAP_NAME, Case, Sample
from pointserve.engines import EngineConfig
from pointserve.formats import read_cloud
from pointserve.models.folder import Model
from pointserve.models.repository import ModelRepository
from pointserve.runtime.compute_pool import ComputePool, get_cpu_limit
from pointserve.schemas import parse_options
from pointserve.task import LoadedModel, RequestContext
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import SERVICE
from pointserve_gateway.registry import get_task
from tests.support.servers import Server

Call = Callable[[], dict[str, float]]
Adapter = Callable[[Sample], Call]


def create_pipeline_adapter(case: Case, model_directories: list[Path], sequence_directory: Path) -> Adapter:
    """Call the pipeline in this process, on a decoded cloud."""
    task, repository = get_task(case.task), ModelRepository(model_directories)
    options = parse_options(task.options, case.options)
    cards = {name: model.card for name, model in repository.models.items() if model.card.task == task.name}
    model = repository.select_model(
        task.name, task.select_default_model(options, cards, repository.select_model(task.name).name)
    )
    loaded_model = task.load_and_warm_up(model, EngineConfig(pool=ComputePool(get_cpu_limit())))
    run = (
        _create_locator(model, loaded_model, sequence_directory)
        if case.task == "locate"
        else lambda cloud, options: loaded_model.pipeline(cloud, options, RequestContext())
    )

    def prepare_call(sample: Sample) -> Call:
        cloud = read_cloud(sample.encode_npy())
        return lambda: run(cloud, options).timings_ms

    return prepare_call


def _create_locator(model: Model, loaded_model: LoadedModel, sequence_directory: Path) -> Callable:
    from pointserve.cloud import Cloud
    from pointserve_placerec.mapping.sequences import find_sequences
    from pointserve_placerec.maps.in_memory import InMemoryMap

    in_memory_map = InMemoryMap(model, loaded_model)
    for submap in find_sequences(sequence_directory)[0].iter_submaps():
        in_memory_map.add_submap(submap.id, submap.pose, Cloud(submap.read_points()))
    return lambda cloud, options: in_memory_map.locate(cloud, options.get_model_options())


@contextmanager
def open_adapters(case: Case, server: Server) -> Iterator[dict[str, Adapter]]:
    with ExitStack() as exit_stack:
        yield {name: create_adapter(case, server, exit_stack) for name, create_adapter in ADAPTER_FACTORIES.items()}


def _create_rest_adapter(case: Case, server: Server, exit_stack: ExitStack) -> Adapter:
    """Time from the file's bytes to those of the JSON response."""
    path = f"/v1/maps/{MAP_NAME}/locate" if case.task == "locate" else f"/v1/{case.task}?{urlencode(case.options)}"
    exit_stack.callback((connection := HTTPConnection("127.0.0.1", server.port)).close)

    def post_file(file: bytes) -> dict[str, float]:
        connection.request("POST", path, file)
        response = connection.getresponse()
        body = response.read()
        assert response.status == 200, body
        stages = (stage.split(";dur=") for stage in response.headers["Server-Timing"].split(", "))
        return {name: float(ms) for name, ms in stages}

    return lambda sample: partial(post_file, sample.encode_npy())


def _create_grpc_adapter(case: Case, server: Server, exit_stack: ExitStack) -> Adapter:
    """Use a plain channel and the generated messages, as a client in another language would."""
    channel = exit_stack.enter_context(grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]))
    method = channel.unary_unary(f"/{SERVICE}/{case.task.capitalize()}", None, pb.Answer.FromString)

    def prepare_call(sample: Sample) -> Call:
        message = pb.Request(cloud=sample.encode_npy(), options=case.options).SerializeToString()
        return lambda: dict(method(message).timings_ms)

    return prepare_call


def _create_client_adapter(case: Case, server: Server, exit_stack: ExitStack) -> Adapter:
    """Time from input arrays to output arrays."""
    call = getattr(exit_stack.enter_context(server.create_client()), case.task)
    return lambda sample: lambda: call(scan=sample.points, rgb=sample.rgb, **case.options).timings_ms


def _create_stream_adapter(case: Case, server: Server, exit_stack: ExitStack) -> Adapter:
    """Send one frame at a time on an open stream, as a sensor does."""
    frames, client = SimpleQueue(), exit_stack.enter_context(server.create_client())
    results = exit_stack.enter_context(closing(client.stream(iter(frames.get, None), task=case.task, **case.options)))
    exit_stack.callback(frames.put, None)

    def send_frame(frame: object) -> dict[str, float]:
        frames.put((0, frame))
        result = next(results)
        assert result.error is None, result.error
        return result.timings_ms

    return lambda sample: partial(send_frame, sample.to_array())


ADAPTER_FACTORIES = {
    "REST": _create_rest_adapter,
    "gRPC": _create_grpc_adapter,
    "Client": _create_client_adapter,
    "stream": _create_stream_adapter,
}
