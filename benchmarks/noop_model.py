"""Servers with a no-op model, to time the gateway's overhead. `gateway.py` starts them."""

import json
import socket
import sys
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI, Request

from pointserve.result import Result
from pointserve.task import LoadedModel, Task
from pointserve_gateway.server import run_server
from pointserve_gateway.settings import Settings
from pointserve_segmentation.task import SEGMENT


def serve_gateway() -> None:
    def return_constant_labels(cloud: Any, *_: Any) -> Result:
        return Result("noop", {"labels": np.full(len(cloud), 12, np.int16)}, {"classes": []})

    class NoopTask(Task):
        def load_model(self, *_: Any) -> LoadedModel:
            return LoadedModel(return_constant_labels, "none", bool)

    run_server(
        Settings(tasks=("segment",), port=0, grpc_port=0, max_points_in_flight=2_000_000),
        {"segment": NoopTask(**vars(SEGMENT))},
    )


def serve_plain_fastapi() -> None:
    """Serve the baseline: a plain FastAPI handler that takes a raw body and returns a JSON list."""
    app = FastAPI()

    @app.post("/v1/segment")
    async def segment(request: Request) -> dict[str, list[int]]:
        points = np.frombuffer(await request.body(), np.float32).reshape(-1, 4)
        return {"labels": np.full(len(points), 12, np.int16).tolist()}

    listener = socket.create_server(("127.0.0.1", 0))
    print(
        json.dumps({"message": "listening", "rest": f"http://127.0.0.1:{listener.getsockname()[1]}", "grpc": ""}),
        flush=True,
    )
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    {"gateway": serve_gateway, "fastapi": serve_plain_fastapi}[sys.argv[1]]()
