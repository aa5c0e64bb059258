"""The gRPC server, with health and reflection."""

import grpc

from pointserve.errors import Unavailable
from pointserve_gateway.grpc.buffering import WINDOW_BYTES
from pointserve_gateway.grpc.health import create_health_and_reflection_handlers
from pointserve_gateway.grpc.messages import ENVELOPE_BYTES
from pointserve_gateway.grpc.service import create_service_handler
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.maps import MapEndpoints
from pointserve_gateway.settings import join_address


class GrpcServer:
    def __init__(self, gateway: Gateway, maps: MapEndpoints) -> None:
        self.gateway, settings = gateway, gateway.settings
        options = [
            ("grpc.max_receive_message_length", settings.max_bytes + ENVELOPE_BYTES),
            ("grpc.max_send_message_length", -1),
            ("grpc.per_message_decompression", 0),
            ("grpc.http2.bdp_probe", 0),  # otherwise the window, which any client can fill, grows without limit
            ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
            ("grpc.so_reuseport", 0),  # otherwise a second server would silently share the port
            ("grpc.keepalive_time_ms", int(settings.stall_timeout * 1000)),  # detects dead peers
            ("grpc.keepalive_timeout_ms", int(settings.stall_timeout * 2000)),
            ("grpc.http2.ping_timeout_ms", int(settings.stall_timeout * 2000)),  # the default is 60 s
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", 5000),  # our client pings every 10 s
            ("grpc.max_connection_age_ms", 300_000),  # so that clients find new replicas; open calls continue
        ]
        # The handlers limit open calls: gRPC's own limit gives the status of an oversized message, and no trailer.
        self._server = grpc.aio.server(options=options)
        self._server.add_generic_rpc_handlers(
            [create_service_handler(gateway, maps), *create_health_and_reflection_handlers(gateway)]
        )
        address = join_address(settings.host, settings.grpc_port)
        try:
            if settings.tls_cert and settings.tls_key:
                key_and_certificate = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
                self.port = self._server.add_secure_port(address, grpc.ssl_server_credentials([key_and_certificate]))
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise Unavailable(f"cannot listen for gRPC on {address}; if the port is in use, pass --grpc-port") from None

    async def serve_until_drained(self) -> None:
        """Serve until the gateway drains, then let the open calls finish."""
        await self._server.start()
        await self.gateway.draining.wait()
        await self._server.stop(self.gateway.settings.drain_timeout)
