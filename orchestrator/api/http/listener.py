"""The HTTP socket. It is bound before anything slow, so that a busy port is reported at once."""

import errno
import ipaddress
import os
import resource
import socket
import ssl
from dataclasses import dataclass
from typing import Any

from wire_protocol.config import limits
from wire_protocol.config.settings import HttpOptions
from wire_protocol.errors import StartupError
from wire_protocol.request import Address

BACKLOG = 4096
# Left alone, the kernel queues megabytes of stale events for a slow client before it says so.
UNSENT_BYTES = 128 << 10


@dataclass(frozen=True)
class HttpListener:
    sock: socket.socket
    loopback_only: bool
    url: str  # as seen from this machine
    tls: ssl.SSLContext | None = None
    grpc_sock: socket.socket | None = None  # only holds the port, as gRPC binds its own


def listen(settings: HttpOptions, grpc_port: int | None = None) -> HttpListener:
    host, port = settings.host, settings.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Bad value for --host. {host!r} is not a known address.") from error
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    ip = ipaddress.ip_address(address[0])
    if not (ip.is_loopback or settings.api_key or settings.no_auth):
        raise StartupError(
            f"--host {host} lets other machines in. Set --api-key, or --no-auth to admit anyone."
        )
    tls = _load_tls(settings)
    allow_many_connections()
    sock = bind(family, address, Address(host, port), "--port")
    grpc_sock = None
    if grpc_port is not None:
        wanted = (address[0], grpc_port, *address[2:])
        grpc_sock = bind(family, wanted, Address(host, grpc_port), "--grpc-port")
    drop_stalled_clients(sock)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
    loopback = "127.0.0.1" if family == socket.AF_INET else "::1"
    # A certificate is for a name, so keep the one that was given.
    local = loopback if ip.is_unspecified else host if tls else str(ip)
    url = f"{'https' if tls else 'http'}://{Address(local, sock.getsockname()[1])}"
    return HttpListener(sock, ip.is_loopback, url, tls, grpc_sock)


def allow_many_connections() -> None:
    """Raises the soft limit on open files, which shells usually set to 1,024."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def bind(family: int, address: tuple[Any, ...], shown: Address, option: str) -> socket.socket:
    # Python would otherwise turn IPv4 off.
    both = address[0] == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            busy = f"Port {shown.port} on {shown.host} is already in use."
            raise StartupError(f"{busy} Choose another with {option}.") from error
        raise StartupError(f"Cannot listen on {shown}: {os.strerror(error.errno or 0)}.") from error


def tls_context(certificate: str, key: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # With no password at all, OpenSSL would prompt for one.
    context.load_cert_chain(certificate, key, password="")
    return context


def _load_tls(settings: HttpOptions) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    files = f"--tls-cert {settings.tls_cert} with --tls-key {settings.tls_key}"
    try:
        return tls_context(settings.tls_cert, settings.tls_key)
    except ssl.SSLError as error:
        problem = "they must be a PEM certificate and its own unencrypted key"
        raise StartupError(f"Cannot use {files}: {problem}.") from error
    except OSError as error:
        raise StartupError(f"Cannot read {files}: {error.strerror}.") from error


def drop_stalled_clients(listening: socket.socket) -> None:
    """Has the kernel end each connection whose client takes no more of what was sent to it."""
    milliseconds = round(limits.MAX_UNREAD_SECONDS * 1000)
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
