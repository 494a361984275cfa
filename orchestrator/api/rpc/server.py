"""The gRPC server. It runs on the router's loop, beside the HTTP one."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import grpc

from orchestrator.api.access import key_matches
from orchestrator.api.daisi.methods import KEY_EXCHANGE, Daisi
from orchestrator.api.rpc.methods import Method, refusal
from orchestrator.api.service import Service
from orchestrator.api.vertex.methods import vertex_methods
from wire_protocol import limits
from wire_protocol.errors import RequestError, StartupError
from wire_protocol.request import Address
from wire_protocol.settings import RouterOptions

_KEY_HEADERS = ("x-daisi-client-key", "x-goog-api-key")
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would silently take half of the calls
    ("grpc.max_receive_message_length", limits.MAX_GRPC_BYTES),
)
_FLUSH_SECONDS = 1.0


class _Gate(grpc.GenericRpcHandler):
    def __init__(self, methods: Mapping[str, Method], keys: tuple[str, ...]) -> None:
        self._methods = methods
        self._keys = keys

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "Method | None":
        if self._admits(handler_call_details):
            return self._methods.get(handler_call_details.method)
        return refusal(RequestError("The API key is missing or wrong.", status=401))

    def _admits(self, call: grpc.HandlerCallDetails) -> bool:
        if not self._keys or call.method == KEY_EXCHANGE:
            return True
        headers = {name: str(value) for name, value in call.invocation_metadata}
        offers = [headers.get(name, "") for name in _KEY_HEADERS]
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            offers.append(token.strip())
        return any(key_matches(offer, key) for offer in offers for key in self._keys)


@contextlib.asynccontextmanager
async def serve_grpc(
    service: Service, settings: RouterOptions, address: Address
) -> AsyncIterator[int]:
    """Yields the port."""
    # As on HTTP, an admin key alone guards only admin routes, and gRPC has none.
    keys = tuple(filter(None, (settings.api_key, settings.admin_key))) if settings.api_key else ()
    methods = Daisi(service, settings, keys).methods() | vertex_methods(service)
    server = grpc.aio.server(handlers=[_Gate(methods, keys)], options=_OPTIONS)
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
