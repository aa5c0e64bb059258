"""The steps that routes share. An upload and its response both count against the caller's buffer quota."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from pointserve.errors import Cancelled, InvalidInput
from pointserve.runtime.async_utils import run_until_interrupted
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.request import Upload
from pointserve_gateway.rest.uploads import get_declared_size, read_upload
from pointserve_gateway.telemetry import RequestRecord

CHUNK_BYTES = 1 << 20


class BufferedResponse(Response):
    """Holds `reservations` until it is sent, or until the client has read nothing for `stall_timeout_s`."""

    reservations: ExitStack
    stall_timeout_s: float

    def __init__(
        self, body: bytes, media_type: str = "application/json", headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(body, headers=headers, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.reservations:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            for start in range(0, len(self.body), CHUNK_BYTES):
                message = {
                    "type": "http.response.body",
                    "body": self.body[start : start + CHUNK_BYTES],
                    "more_body": start + CHUNK_BYTES < len(self.body),
                }
                try:
                    await asyncio.wait_for(send(message), self.stall_timeout_s)
                except TimeoutError:
                    return


def create_request_record(request: Request, task_name: str) -> RequestRecord:
    return RequestRecord("rest", task_name, request.state.request_id, request.state.caller)


def get_path_parameters(request: Request) -> dict[str, str]:
    # The router matches the decoded path, so an escaped slash would have split a name in two.
    if request.path_params and b"%2f" in request.scope["raw_path"].lower():
        raise InvalidInput("a name in the URL's path cannot have a '/'")
    return request.path_params


async def handle_upload(
    gateway: Gateway,
    request: Request,
    check_capacity: Callable[[int], None],
    process_upload: Callable[[Upload], Awaitable[BufferedResponse]],
) -> Response:
    """Check the limits before reading the body, then process it. A disconnection cancels `process_upload`."""
    caller, byte_count = request.state.caller, get_declared_size(request)
    gateway.check_size(byte_count)
    gateway.buffer_quota.check_capacity(caller, byte_count)
    check_capacity(byte_count)
    with ExitStack() as reservations:
        reserve_bytes = reservations.enter_context(gateway.buffer_quota.reserve_amount(caller))
        upload = await read_upload(gateway, request, reserve_bytes)
        # Once the body is read, the only message left to receive is a disconnection.
        try:
            response = await run_until_interrupted(
                process_upload(upload), request.receive(), Cancelled("the client disconnected")
            )
        except InvalidInput as error:
            if "urlencoded" in request.headers.get("content-type", "") and b"\n" not in upload.data:
                raise InvalidInput(f"{error}. If this was curl -d, which drops bytes, use --data-binary") from None
            raise
        reserve_bytes(len(response.body) - upload.size, force=True)
        response.reservations, response.stall_timeout_s = reservations.pop_all(), gateway.settings.stall_timeout
        return response
