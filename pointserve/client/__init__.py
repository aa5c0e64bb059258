"""The Python client. It needs only numpy, grpcio and protobuf, and supports old releases of them."""

from pointserve.client.asynchronous import AsyncClient
from pointserve.client.blocking import Client
from pointserve.client.frame import Frame

__all__ = ["AsyncClient", "Client", "Frame"]
