"""The FastAPI application, and the middleware that authenticates every request."""

from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pointserve.errors import InvalidInput, NotFound, PointserveError, Unavailable, quote_truncated
from pointserve.models.repository import create_exclusion_error
from pointserve.schemas import parse_options
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.maps import MapEndpoints
from pointserve_gateway.registry import get_task
from pointserve_gateway.rest.analysis import add_analyze_route, add_inspect_route
from pointserve_gateway.rest.inference import add_task_route
from pointserve_gateway.rest.maps import NAME_CONSTRAINTS, add_map_routes
from pointserve_gateway.rest.openapi import add_route, describe_response, extend_openapi
from pointserve_gateway.rest.problems import create_problem_response
from pointserve_gateway.rest.schemas import Models, ReadyOptions, Status
from pointserve_gateway.rest.viewer import add_viewer_routes
from pointserve_gateway.telemetry import RequestRecord, resolve_request_id

PUBLIC_PATHS = ("/healthz", "/readyz", "/", "/docs", "/openapi.json")  # none exposes this server's models or data
PUBLIC_PATH_PREFIX = "/viewer/"  # the viewer's static files
WRITE_METHODS = ("PUT", "PATCH", "DELETE")


def create_app(gateway: Gateway, maps: MapEndpoints) -> ASGIApp:
    app = FastAPI(
        title="pointserve",
        version="1",
        summary="Fast inference on point clouds.",
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        separate_input_output_schemas=False,
        exception_handlers={PointserveError: _handle_error, HTTPException: partial(_handle_unmatched_route, gateway)},
    )
    for handle in gateway.task_handles.values():
        add_task_route(app, gateway, handle.task)
    add_map_routes(app, gateway, maps)
    add_inspect_route(app, gateway)
    add_analyze_route(app, gateway)
    add_viewer_routes(app)
    _add_server_routes(app, gateway)
    extend_openapi(app, gateway.authenticator.has_keys, PUBLIC_PATHS, NAME_CONSTRAINTS)
    return _AuthMiddleware(app, gateway)


def _add_server_routes(app: FastAPI, gateway: Gateway) -> None:
    async def list_models(_: Request) -> Response:
        limits = {"bytes": gateway.settings.max_bytes, "points": gateway.settings.max_points}
        return JSONResponse({"models": gateway.list_models(), "limits": limits})

    async def check_liveness(_: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def check_readiness(request: Request) -> Response:
        if reason := gateway.get_unready_reason(any_task=parse_options(ReadyOptions, dict(request.query_params)).any):
            raise Unavailable(reason)
        return JSONResponse({"status": "ready"})

    async def export_metrics(_: Request) -> Response:
        return Response(generate_latest(gateway.telemetry.registry), media_type=CONTENT_TYPE_LATEST)

    add_get_route = partial(add_route, app, "GET", tag="server")
    status = describe_response(Status)
    text: dict[str, Any] = describe_response() | {"content": {"text/plain": {}}}
    add_get_route(
        "/v1/models",
        list_models,
        name="models",
        summary="List each model's card, backend and engine",
        response=describe_response(Models),
    )
    add_get_route("/healthz", check_liveness, name="healthz", summary="Check that the process runs", response=status)
    add_get_route(
        "/readyz",
        check_readiness,
        name="readyz",
        summary="Check that the default models respond",
        query_models=[ReadyOptions],
        response=status,
    )
    add_get_route("/metrics", export_metrics, name="metrics", summary="Export Prometheus metrics", response=text)


async def _handle_error(_: Request, error: PointserveError) -> Response:
    return create_problem_response(error)


async def _handle_unmatched_route(gateway: Gateway, request: Request, _: HTTPException) -> Response:
    """Return 404 or 405. Starlette's own Allow header lists the methods of only the first route with the path."""
    path = quote_truncated(request.scope["path"])
    routes = [route for route in request.app.routes if isinstance(route, Route)]
    matching_routes = [route for route in routes if route.matches(request.scope)[0] != Match.NONE]
    if not (allowed := ", ".join(sorted(method for route in matching_routes for method in route.methods or ()))):
        for task_name, model_names in gateway.excluded_tasks.items():
            prefix = (get_task(task_name).path or f"/v1/{task_name}").partition("/{")[0]
            if f"{request.scope['path']}/".startswith(f"{prefix}/"):
                return create_problem_response(create_exclusion_error(task_name, model_names))
        return create_problem_response(NotFound(f"there is no route {path}; /docs lists them"))
    response = create_problem_response(InvalidInput(f"{path} takes {allowed}, not {request.method}"), 405)
    response.headers["Allow"] = allowed
    return response


class _AuthMiddleware:
    """Assigns each request an id, and authenticates its caller unless the path is public."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self.app, self.gateway = app, gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, authenticator = Headers(scope=scope), self.gateway.authenticator
        state = scope.setdefault("state", {})
        state["request_id"] = request_id = resolve_request_id(headers.get("x-request-id"))
        state["caller"] = address = scope["client"][0] if scope.get("client") else ""

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                extra_headers = [(b"x-request-id", request_id.encode()), (b"x-content-type-options", b"nosniff")]
                message["headers"] = [*message["headers"], *extra_headers]
            await send(message)

        try:
            authenticator.check_browser_origin(headers.get("host"), headers.get("origin"))
            if scope["path"] not in PUBLIC_PATHS and not scope["path"].startswith(PUBLIC_PATH_PREFIX):
                state["caller"] = authenticator.authenticate_caller(
                    headers.get("authorization", ""), address, scope["method"] in WRITE_METHODS
                )
        except PointserveError as error:
            record = RequestRecord("rest", "access", request_id, address)
            self.gateway.telemetry.record_rejection(record, headers, error)
            return await create_problem_response(error)(scope, receive, send_with_headers)
        return await self.app(scope, receive, send_with_headers)
