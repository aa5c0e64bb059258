"""Point-cloud inference. `Client` and `AsyncClient` need only numpy, grpcio and protobuf."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pointserve.client import AsyncClient, Client, Frame

__all__ = ["AsyncClient", "Client", "Frame"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that pipelines and training never load gRPC.
    if name in __all__:
        return getattr(import_module("pointserve.client"), name)
    raise AttributeError(f"module 'pointserve' has no attribute {name!r}")
