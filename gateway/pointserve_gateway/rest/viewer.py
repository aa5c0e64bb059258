"""The viewer's static files. They need no API key, so none may depend on this server's models or data."""

from importlib.resources import files

import orjson
from fastapi import FastAPI, Response

from pointserve.errors import NotFound
from pointserve.formats import SUFFIXES
from pointserve.formats.writers import list_output_formats
from pointserve_gateway.registry import TASKS

MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "json": "application/json"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_viewer_routes(app: FastAPI) -> None:
    directory = files("pointserve_gateway.viewer")
    contents = {file.name: file.read_bytes() for file in directory.iterdir() if _get_suffix(file.name) in MEDIA_TYPES}
    tasks = {name: {"outputs": list_output_formats(task)} for name, task in TASKS.items()}
    contents["about.json"] = orjson.dumps({"suffixes": SUFFIXES, "tasks": tasks})

    @app.get("/viewer/{name}", include_in_schema=False)
    async def get_file(name: str) -> Response:
        if name not in contents:
            raise NotFound("the viewer has no such file; its page is at /")
        return Response(contents[name], headers=HEADERS, media_type=MEDIA_TYPES[_get_suffix(name)])

    @app.get("/", include_in_schema=False)
    async def get_index() -> Response:
        return await get_file("index.html")


def _get_suffix(name: str) -> str:
    return name.rpartition(".")[2]
