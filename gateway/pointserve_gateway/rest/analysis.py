"""POST /v1/inspect and /v1/analyze."""

import asyncio
from functools import partial
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import orjson
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field, create_model

from pointserve.cloud import Cloud
from pointserve.formats.writers import to_response_fields
from pointserve.result import Result
from pointserve.schemas import InspectOptions, parse_options
from pointserve.task import Task
from pointserve_gateway.inference.analysis import (
    AnalyzeOptions,
    MultiTaskRequest,
    check_decode_capacity,
    inspect_upload,
)
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.inspection import InspectAnswer
from pointserve_gateway.inference.request import Upload
from pointserve_gateway.rest.inference import create_upload_query_model, parse_query
from pointserve_gateway.rest.openapi import (
    BINARY_MEDIA_TYPE,
    CLOUD_BODY,
    JSON_MEDIA_TYPE,
    Json,
    UploadQuery,
    add_route,
    describe_response,
    get_schema_reference,
)
from pointserve_gateway.rest.problems import create_problem_response
from pointserve_gateway.rest.request_handler import BufferedResponse, create_request_record, handle_upload
from pointserve_gateway.rest.schemas import Failure
from pointserve_gateway.viewer.sample import encode_display_sample

INSPECT_OUTPUTS = ["json", "view"]


def add_inspect_route(app: FastAPI, gateway: Gateway) -> None:
    async def handle_request(request: Request) -> Response:
        with gateway.telemetry.track_request(create_request_record(request, "inspect"), request.headers) as record:
            query, output = parse_query(request, INSPECT_OUTPUTS, record.task)
            encode_response = _encode_view if output == "view" else _encode_inspection
            options = parse_options(InspectOptions, query)
            process_upload = partial(inspect_upload, gateway, record, options, encode_response)
            check_capacity = partial(check_decode_capacity, gateway, record.caller)
            return await handle_upload(gateway, request, check_capacity, process_upload)

    add_route(
        app,
        "POST",
        "/v1/inspect",
        handle_request,
        name="inspect",
        summary="Describe a file's content, and the settings that each task would estimate",
        tag="clouds",
        query_models=[InspectOptions, create_upload_query_model(INSPECT_OUTPUTS)],
        body=CLOUD_BODY,
        response=describe_response(InspectAnswer, [BINARY_MEDIA_TYPE]),
    )


def add_analyze_route(app: FastAPI, gateway: Gateway) -> None:
    async def handle_request(request: Request) -> Response:
        async def process_upload(upload: Upload) -> BufferedResponse:
            return await asyncio.to_thread(_encode_analysis, await multi_task_request.run_tasks(upload))

        with gateway.telemetry.track_request(create_request_record(request, "analyze"), request.headers) as record:
            query, _ = parse_query(request, ["json"], record.task)
            query["tasks"] = ",".join(request.query_params.getlist("tasks"))
            multi_task_request = MultiTaskRequest(gateway, record, request.headers, query)
            return await handle_upload(gateway, request, multi_task_request.check_capacity, process_upload)

    tasks = [handle.task for handle in gateway.task_handles.values()]
    add_route(
        app,
        "POST",
        "/v1/analyze",
        handle_request,
        name="analyze",
        summary="Run several tasks on one upload, and return each result or error by task name",
        tag="clouds",
        query_models=[_create_analyze_query_model(tasks), UploadQuery],
        body=CLOUD_BODY,
        response=_describe_analyze_response(tasks),
    )


def _create_analyze_query_model(tasks: list[Task]) -> type[BaseModel]:
    """Merge the tasks' options, all optional. One that differs between tasks keeps only its type."""
    fields: Json = {}
    for task in tasks:
        for name, field in task.options.model_fields.items():
            if field.is_required():
                fields[name] = field.annotation, Field(None, description=field.description)
            elif name in fields and repr(fields[name][1]) != repr(field):
                fields[name] = _widen_type(field.annotation), Field(None, description="See each task's own route.")
            else:
                fields[name] = field.annotation, field
    fields["tasks"] = str, Field(description=AnalyzeOptions.model_fields["tasks"].description)
    return create_model("AnalyzeQuery", **fields)


def _widen_type(annotation: Any) -> Any:
    """Return `T` for `T | None`, and `str` for a `Literal`."""
    if NoneType in get_args(annotation):
        annotation = get_args(annotation)[0]
    return str if get_origin(annotation) is Literal else annotation


def _describe_analyze_response(tasks: list[Task]) -> Json:
    failure = get_schema_reference(Failure)
    properties = {task.name: {"anyOf": [get_schema_reference(task.response_schema), failure]} for task in tasks}
    unknown_tasks = describe_response(dict[str, Failure])
    return unknown_tasks | {"content": {JSON_MEDIA_TYPE: {"schema": {"properties": properties}}}}


def _encode_view(result: Result, cloud: Cloud) -> BufferedResponse:
    return BufferedResponse(encode_display_sample(result, cloud), BINARY_MEDIA_TYPE)


def _encode_inspection(result: Result, _: Cloud) -> BufferedResponse:
    return BufferedResponse(orjson.dumps(to_response_fields(result)))


def _encode_analysis(results: dict[str, Result]) -> BufferedResponse:
    def to_json(result: Result) -> Json:
        if result.error:
            return {"error": orjson.loads(create_problem_response(result.error).body)}
        return to_response_fields(result) | result.arrays

    content = {task_name: to_json(result) for task_name, result in results.items()}
    return BufferedResponse(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY))
