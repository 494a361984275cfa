"""The gRPC server. It runs on the router's loop, beside the HTTP one."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import grpc

from orchestrator.api.core.service import Service
from orchestrator.api.daisi.methods import KEY_EXCHANGE, Daisi
from orchestrator.api.grpc.methods import Method, for_tenant, refusal
from orchestrator.api.http.access import Access, wrong_key
from orchestrator.api.http.connections import most_connections
from orchestrator.api.vertex.methods import vertex_methods
from wire_protocol.config import limits
from wire_protocol.config.settings import RouterOptions
from wire_protocol.errors import StartupError
from wire_protocol.request import Address

_KEY_HEADERS = ("x-daisi-client-key", "x-goog-api-key")
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would silently take half of the calls
    ("grpc.max_receive_message_length", limits.MAX_GRPC_BYTES),
    ("grpc.server_handshake_timeout_ms", round(limits.REQUEST_SILENCE_SECONDS * 1000)),
    ("grpc.max_connection_idle_ms", round(limits.KEEP_ALIVE_SECONDS * 1000)),
)
_FLUSH_SECONDS = 1.0


class _Gate(grpc.GenericRpcHandler):
    def __init__(self, methods: Mapping[str, Method], access: Access) -> None:
        self._methods = methods
        self._access = access

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "Method | None":
        found = self._methods.get(handler_call_details.method)
        # As on HTTP, an admin key alone guards only admin routes, and gRPC has none.
        if not self._access.api_keys or handler_call_details.method == KEY_EXCHANGE:
            return found
        if tenant := self._access.tenant_of(_offered_keys(handler_call_details)):
            return found and for_tenant(found, tenant)
        return refusal(wrong_key())


def _offered_keys(call: grpc.HandlerCallDetails) -> list[str]:
    headers = {name: str(value) for name, value in call.invocation_metadata}
    offers = [headers.get(name, "") for name in _KEY_HEADERS]
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return [*offers, token.strip()] if scheme.lower() == "bearer" else offers


@contextlib.asynccontextmanager
async def serve_grpc(
    service: Service, settings: RouterOptions, address: Address
) -> AsyncIterator[int]:
    """Serves Daisi and Vertex while the context is open, and yields the port."""
    access = Access.of(settings, loopback_only=False)
    gate = _Gate(Daisi(service, settings, access).methods() | vertex_methods(service), access)
    most = ("grpc.max_allowed_incoming_connections", min(most_connections() // 2, 2**31 - 1))
    server = grpc.aio.server(handlers=[gate], options=(*_OPTIONS, most))
    try:
        if settings.tls_cert and settings.tls_key:
            pair = Path(settings.tls_key).read_bytes(), Path(settings.tls_cert).read_bytes()
            port = server.add_secure_port(str(address), grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(str(address))
    except RuntimeError as error:
        raise StartupError(f"Cannot listen for gRPC on {address}.") from error
    await server.start()
    try:
        yield port
    finally:
        await server.stop(_FLUSH_SECONDS)
