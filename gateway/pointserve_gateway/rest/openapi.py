"""Declares routes for FastAPI's OpenAPI generator.

FastAPI documents a route's parameters, but does not parse them. Each endpoint calls `parse_options` itself, so that an
invalid option gets the same error as in gRPC, and is recorded in the request's telemetry.
"""

import re
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Mapping
from functools import cache
from inspect import Parameter, Signature
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Path, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, Field, create_model

from pointserve_gateway.rest.problems import PROBLEM_MEDIA_TYPE, Problem

Json = dict[str, Any]
Endpoint = Callable[[Request], Awaitable[Response]]

JSON_MEDIA_TYPE, BINARY_MEDIA_TYPE = "application/json", "application/octet-stream"
_FILE = {"type": "string", "format": "binary"}
_IMAGES = {"type": "array", "items": _FILE, "description": "A camera clip, oldest image first, instead of `file`."}


def _describe_form_body(**schema: Any) -> Json:
    return {"multipart/form-data": {"schema": {"type": "object", **schema}}, **BINARY_BODY}


BINARY_BODY: Json = {BINARY_MEDIA_TYPE: {"schema": _FILE}}
CLOUD_BODY = _describe_form_body(properties={"file": _FILE}, required=["file"])
CLOUD_OR_IMAGES_BODY = _describe_form_body(properties={"file": _FILE, "images": _IMAGES}, minProperties=1)


class UploadQuery(BaseModel):
    filename: str | None = Field(None, description="Identifies the format if the content does not, as in scan.bin.")


def get_schema_reference(model: type[BaseModel]) -> Json:
    """FastAPI includes the schema itself only if some route has `model` in its response."""
    return {"$ref": f"#/components/schemas/{model.__name__}"}


def describe_response(
    model: Any = None,
    file_media_types: Iterable[str] = (),
    headers: Mapping[str, str] | None = None,
    description: str = "Success",
) -> Json:
    """Return a `responses` item: JSON of type `model`, or a file. `headers` has descriptions by name."""
    headers = {"X-Request-Id": "The request's own id if it is valid, or a generated one.", **(headers or {})}
    response: Json = {
        "description": description,
        "headers": {name: {"description": text, "schema": {"type": "string"}} for name, text in headers.items()},
    }
    if content := {media_type: {"schema": _FILE} for media_type in file_media_types}:
        response["content"] = content
    return response | ({"model": model} if model else {})


# FastAPI would list a `model` under application/json. `Problem` is in the document as part of analyze's response.
_ERROR_RESPONSE = describe_response(
    headers={"Retry-After": "Seconds, with `busy` and `unavailable`."}, description="An error"
) | {"content": {PROBLEM_MEDIA_TYPE: {"schema": get_schema_reference(Problem)}}}


class _RawRequestRoute(APIRoute):
    """Passes the request straight to the endpoint. The route's dependencies are documented, and never run."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


def add_route(
    app: FastAPI,
    method: str,
    path: str,
    endpoint: Endpoint,
    *,
    name: str,
    summary: str,
    tag: str,
    response: Json,
    status_code: int = 200,
    query_models: Iterable[type[BaseModel]] = (),
    body: Json | None = None,
) -> None:
    """Add a route whose operation id is `name`. `body` is the request's OpenAPI content, by media type."""
    app.router.add_api_route(
        path,
        endpoint,
        route_class_override=_RawRequestRoute,
        methods=[method],
        name=name,
        operation_id=name,
        summary=summary,
        tags=[tag],
        dependencies=[_declare_parameters(re.findall(r"{(\w+)}", path), query_models)],
        status_code=status_code,
        response_class=Response,
        responses={status_code: response, "default": _ERROR_RESPONSE},
        openapi_extra={"requestBody": {"required": True, "content": body}} if body else None,
    )


def _declare_parameters(path_names: list[str], query_models: Iterable[type[BaseModel]]) -> Any:
    """Return a dependency whose signature has the path parameters, and the other fields of `query_models`."""

    def declare_parameters() -> None: ...

    annotations: Json = dict.fromkeys(path_names, Annotated[str, Path()])
    fields: Json = {
        name: (field.annotation, field)
        for model in query_models
        for name, field in model.model_fields.items()
        if name not in path_names
    }
    if fields:
        annotations["query"] = Annotated[create_model("Query", **fields), Query()]
    declare_parameters.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation) for name, annotation in annotations.items()]
    )
    return Depends(declare_parameters)


def extend_openapi(
    app: FastAPI, has_keys: bool, public_paths: Collection[str], constraints: Mapping[str, Json]
) -> None:
    """Add what FastAPI cannot derive from the routes. `constraints` holds JSON Schema keywords by parameter name."""
    generate_document = app.openapi

    @cache
    def get_document() -> Json:
        document = generate_document()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in document["paths"].items():
            for operation in operations.values():
                operation["security"] = [{"key": []}] if has_keys and path not in public_paths else []
                for parameter in operation.setdefault("parameters", []):
                    _normalize_parameter(parameter)
                    parameter["schema"] |= constraints.get(parameter["name"], {})
        return document

    app.openapi = get_document  # type: ignore[method-assign]


def _normalize_parameter(parameter: Json) -> None:
    """A query string has no null, and holds an array as one comma-separated value."""
    schema = parameter["schema"].pop("anyOf", [{}])[0] | parameter["schema"]
    parameter["schema"] = {key: value for key, value in schema.items() if key not in ("title", "description")}
    if parameter["in"] == "query":
        parameter["explode"] = False
