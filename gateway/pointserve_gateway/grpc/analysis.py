"""The Inspect and Analyze RPCs."""

from functools import partial
from typing import Any

from pointserve.schemas import InspectOptions, parse_options
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import encode_result
from pointserve_gateway.grpc.calls import create_unary_handler, get_headers, open_rpc_context
from pointserve_gateway.grpc.messages import Context, read_request
from pointserve_gateway.inference.analysis import MultiTaskRequest, inspect_upload
from pointserve_gateway.inference.gateway import Gateway


def create_analysis_handlers(gateway: Gateway) -> dict[str, Any]:
    return {
        "Inspect": create_unary_handler(partial(_handle_inspect, gateway)),
        "Analyze": create_unary_handler(partial(_handle_analyze, gateway)),
    }


async def _handle_inspect(gateway: Gateway, _: object, context: Context) -> pb.Answer:
    async with open_rpc_context(gateway, "inspect", context) as record:
        gateway.decode_admission.check_capacity(record.caller)
        raw_options, upload = await read_request(gateway, context)
        options = parse_options(InspectOptions, raw_options)
        return await inspect_upload(
            gateway,
            record,
            options,
            lambda result, _: encode_result(result, pb.Answer()),
            upload,
            context.time_remaining(),
        )


async def _handle_analyze(gateway: Gateway, _: object, context: Context) -> pb.Analysis:
    async with open_rpc_context(gateway, "analyze", context) as record:
        gateway.decode_admission.check_capacity(record.caller)
        raw_options, upload = await read_request(gateway, context)
        multi_task_request = MultiTaskRequest(gateway, record, get_headers(context), raw_options)
        multi_task_request.check_capacity(upload.size)
        analysis = pb.Analysis()
        for task_name, result in (await multi_task_request.run_tasks(upload, context.time_remaining())).items():
            if result.error:
                analysis.errors[task_name].code, analysis.errors[task_name].detail = (
                    result.error.code,
                    str(result.error),
                )
            else:
                encode_result(result, analysis.answers[task_name])
        return analysis
