"""Errors as RFC 9457 problem details."""

from http import HTTPStatus

import orjson
from fastapi import Response
from pydantic import BaseModel, Field

from pointserve.errors import PointserveError

PROBLEM_MEDIA_TYPE = "application/problem+json"
STATUS_BY_CODE = {
    "invalid_input": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "cancelled": 408,
    "too_large": 413,
    "busy": 429,
    "internal": 500,
    "unavailable": 503,
    "deadline_exceeded": 504,
    "storage_full": 507,
}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(
        description="A stable, machine-readable error code.", json_schema_extra={"enum": [*STATUS_BY_CODE]}
    )
    detail: str = Field(description="The cause, and how to correct the request.")


def create_problem_response(error: PointserveError, status: int | None = None) -> Response:
    status = status or STATUS_BY_CODE.get(error.code, 500)
    body = Problem(title=HTTPStatus(status).phrase, status=status, code=error.code, detail=str(error))
    return Response(orjson.dumps(body.model_dump()), status, _HEADERS_BY_STATUS.get(status), PROBLEM_MEDIA_TYPE)
