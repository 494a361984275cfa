"""The HTTP socket. It is bound before anything slow, so that a busy port is reported at once."""

import errno
import ipaddress
import os
import socket
from dataclasses import dataclass

from wire_protocol.errors import StartupError
from wire_protocol.request import Address
from wire_protocol.settings import ServeSettings

BACKLOG = 4096


@dataclass(frozen=True)
class HttpListener:
    sock: socket.socket
    loopback_only: bool
    url: str  # as seen from this machine


def listen(settings: ServeSettings) -> HttpListener:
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
    try:
        sock = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} on {host} is already in use. Choose another with --port."
        else:
            message = f"Cannot listen on {Address(host, port)}: {os.strerror(error.errno or 0)}."
        raise StartupError(message) from error
    loopback = "127.0.0.1" if family == socket.AF_INET else "::1"
    local = loopback if ip.is_unspecified else str(ip)
    return HttpListener(sock, ip.is_loopback, f"http://{Address(local, sock.getsockname()[1])}")
