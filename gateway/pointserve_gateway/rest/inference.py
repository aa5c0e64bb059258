"""The POST route of a task, built from its declaration."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field, create_model

from pointserve.formats.writers import OUTPUT_FORMATS, check_output_format, list_output_formats
from pointserve.models.card import Card
from pointserve.result import Result
from pointserve.runtime.async_utils import run_in_thread
from pointserve.task import Task
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.request import InferenceRequest, Upload
from pointserve_gateway.rest.openapi import CLOUD_BODY, CLOUD_OR_IMAGES_BODY, UploadQuery, add_route, describe_response
from pointserve_gateway.rest.request_handler import (
    BufferedResponse,
    create_request_record,
    get_path_parameters,
    handle_upload,
)
from pointserve_gateway.telemetry import RequestRecord

MAX_INLINE_ROWS = 300_000  # that the event loop encodes itself
MAX_RESULT_HEADER_BYTES = 3000  # proxies reject a response whose headers total over 4 kB
RESPONSE_HEADERS = {
    "Server-Timing": "The same as `timings_ms`.",
    "Pointserve-Result": "With any output but `json`: the response's other fields, as JSON.",
}


def add_task_route(app: FastAPI, gateway: Gateway, task: Task) -> None:
    # The other formats are written from the input's points, which a clip lacks, so such a task has no `output`.
    outputs = [] if task.accepts_images else list_output_formats(task)

    async def handle_request(request: Request) -> Response:
        with gateway.telemetry.track_request(create_request_record(request, task.name), request.headers) as record:
            path_options = get_path_parameters(request)
            query, output = parse_query(request, outputs, task.name)
            inference_request = gateway.resolve_request(task.name, query | path_options)
            return await handle_inference(gateway, record, request, inference_request, output)

    media_types = [OUTPUT_FORMATS[name].media_type for name in outputs if name != "json"]
    add_route(
        app,
        "POST",
        task.path or f"/v1/{task.name}",
        handle_request,
        name=task.name,
        summary=task.summary,
        tag=task.path.split("/")[2] if task.path else "clouds",  # the resource after /v1/
        query_models=[task.options, create_upload_query_model(outputs)],
        body=CLOUD_OR_IMAGES_BODY if task.accepts_images else CLOUD_BODY,
        response=describe_response(task.response_schema, media_types, RESPONSE_HEADERS),
    )


def create_upload_query_model(outputs: Sequence[str]) -> type[BaseModel]:
    """Return the model of the parameters that `parse_query` separates from the options."""
    if not outputs:
        return UploadQuery
    output_type: Any = Literal[tuple(outputs)]
    return create_model("OutputQuery", __base__=UploadQuery, output=(output_type, Field("json")))


def parse_query(request: Request, outputs: list[str], task_name: str) -> tuple[dict[str, str], str]:
    """Return the raw options and the output format. If `outputs` is empty, the route has no `output` parameter."""
    query = {name: value for name, value in request.query_params.items() if name != "filename"}
    if not outputs:
        return query, "json"
    check_output_format(output := query.pop("output", "json").lower().removeprefix("."), outputs, task_name)
    return query, output


async def handle_inference(
    gateway: Gateway, record: RequestRecord, request: Request, inference_request: InferenceRequest, output: str = "json"
) -> Response:
    async def process_upload(upload: Upload) -> BufferedResponse:
        with inference_request.reserve_capacity(record.caller, upload.size) as reservation:
            result, cloud = await gateway.decode_and_infer(record, inference_request, upload, reservation)
            card = gateway.get_result_card(inference_request, result)
            encode_body = partial(output_format.write, result, card, lambda: cloud)
            row_count = max(len(cloud), 0 if cloud.faces is None else len(cloud.faces))
            row_count *= 1 + len(cloud.fields) // 8 if output in ("ply", "pcd") else 1  # these copy every field
            body = await run_in_thread(encode_body, output_format.is_cheap and row_count <= MAX_INLINE_ROWS)
        headers = {"Server-Timing": ", ".join(f"{stage};dur={ms}" for stage, ms in result.timings_ms.items())}
        if output != "json":
            headers["Pointserve-Result"] = encode_result_header(result, card)
        return BufferedResponse(body, output_format.media_type, headers)

    output_format = OUTPUT_FORMATS[output]
    check_capacity = partial(inference_request.check_capacity, record.caller)
    return await handle_upload(gateway, request, check_capacity, process_upload)


def encode_result_header(result: Result, card: Card) -> str:
    """Encode the non-array fields, omitting the largest until they fit, and `classes` if it is the card's."""
    fields = {"model": result.model, **result.details, "warnings": result.warnings}
    fields = {name: value for name, value in fields.items() if value is not None}
    if fields.get("classes") in (card.classes, []):
        del fields["classes"]
    sizes = {name: len(json.dumps({name: value})) for name, value in fields.items()}
    while sum(sizes.values()) > MAX_RESULT_HEADER_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        del fields[largest], sizes[largest]
        fields["omitted"] = [*fields.get("omitted", ()), largest]
    return json.dumps(fields)
