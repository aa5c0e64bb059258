"""The pointserve.v1.PointServe service: its method table, the task RPCs and Stream."""

import json
from contextlib import aclosing
from dataclasses import replace
from functools import partial

import grpc

from pointserve.errors import DeadlineExceeded, InvalidInput, TooLarge, Unavailable
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import SERVICE, encode_result
from pointserve_gateway.grpc.analysis import create_analysis_handlers
from pointserve_gateway.grpc.calls import create_unary_handler, get_headers, handle_inference, open_rpc_context
from pointserve_gateway.grpc.maps import create_map_handlers
from pointserve_gateway.grpc.messages import Context, await_transfer, read_frame, read_request
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.request import Upload
from pointserve_gateway.inference.streams import FrameStream, StreamFrame
from pointserve_gateway.maps import MapEndpoints
from pointserve_gateway.registry import TASKS, get_task

MAX_FRAME_ID_LENGTH = 256
DEFAULT_STREAM_TASK = "segment"  # as pointserve.proto documents


def create_service_handler(gateway: Gateway, maps: MapEndpoints) -> "grpc.GenericRpcHandler":
    methods = {name.capitalize(): create_unary_handler(partial(_handle_task, gateway, name)) for name in TASKS}
    methods["ListModels"] = create_unary_handler(partial(_list_models, gateway))
    methods["Stream"] = grpc.stream_stream_rpc_method_handler(partial(_handle_stream, gateway))
    return grpc.method_handlers_generic_handler(
        SERVICE, methods | create_analysis_handlers(gateway) | create_map_handlers(gateway, maps)
    )


async def _handle_task(gateway: Gateway, task_name: str, _: object, context: Context) -> pb.Answer:
    async with open_rpc_context(gateway, task_name, context) as record:
        if task_name in gateway.task_handles:
            gateway.task_handles[task_name].admission.check_capacity(record.caller)
        options, upload = await read_request(gateway, context)
        return await handle_inference(gateway, record, gateway.resolve_request(task_name, options), upload, context)


async def _list_models(gateway: Gateway, _: object, context: Context) -> pb.ListModelsResponse:
    async with open_rpc_context(gateway, "models", context):
        return pb.ListModelsResponse(models_json=json.dumps(gateway.list_models()))


def _to_stream_frame(message: pb.Frame, options: dict[str, str], upload: Upload) -> StreamFrame:
    frame = StreamFrame(message.id[:MAX_FRAME_ID_LENGTH], upload, options, message.timeout_ms / 1000 or None)
    frame.timestamp = message.timestamp if message.HasField("timestamp") else None
    frame.pose = tuple(message.pose.matrix) if message.HasField("pose") else None
    if len(message.id) > MAX_FRAME_ID_LENGTH:
        frame.rejection_reason = f"a frame's id may have {MAX_FRAME_ID_LENGTH} characters at most"
    return frame


async def _handle_stream(gateway: Gateway, _: object, context: Context) -> None:
    async def read_next_message(is_first: bool = False) -> tuple[pb.Frame, dict[str, str], Upload] | None:
        try:
            return await read_frame(gateway, context, is_first)
        except DeadlineExceeded:
            raise Unavailable("the stream was idle, and has been closed; reconnect with the next frame") from None

    async def read_next_frame() -> StreamFrame | None:
        try:
            message = await read_next_message()
        except (InvalidInput, TooLarge) as error:
            return StreamFrame("", Upload(b""), {}, None, str(error))
        return None if message is None else _to_stream_frame(*message)

    async with open_rpc_context(gateway, "stream", context) as record:
        first_message = await gateway.run_until_draining(read_next_message(is_first=True))
        if first_message is None:
            return
        frame_record = replace(
            record, protocol="stream", task=get_task(first_message[0].task or DEFAULT_STREAM_TASK).name
        )
        stream = FrameStream(
            gateway, frame_record, get_headers(context), _to_stream_frame(*first_message), first_message[0].latest_only
        )
        del first_message  # so that its cloud is freed once the frame is processed
        async with aclosing(stream.iter_results(read_next_frame)) as results:
            async for result in results:
                reply = pb.FrameAnswer(id=result.frame_id)
                if result.error:
                    reply.error.code, reply.error.detail = result.error.code, str(result.error)
                else:
                    encode_result(result, reply.answer)
                await await_transfer(gateway, context.write(reply.SerializeToString()))
