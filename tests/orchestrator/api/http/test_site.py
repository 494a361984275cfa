"""Connections and bodies that would hold the server's descriptors, memory or loop."""

import contextlib
import gzip
import http.client
import socket
import ssl
import zlib

import pytest
import trustme
from aiohttp import web

from orchestrator.api.http import body, connections
from orchestrator.api.http.access import Access
from orchestrator.api.http.audiences import Audience, add_routes
from orchestrator.api.http.listener import bind
from orchestrator.api.http.site import serving
from orchestrator.api.http_app import guarded_app
from tests.support.loops import background_loop, blocking
from tests.support.scripted_pools import eventually
from wire_protocol.config import limits
from wire_protocol.request import Address

HEAD = b"POST /echo HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer %b\r\nContent-Length: %d\r\n\r\n"


async def echo(request):
    return web.Response(body=await body.read_body(request))


@contextlib.contextmanager
def site(tls=None):
    """Yields a function that connects, and sends some bytes."""
    app = guarded_app(Access(("a", "b")))
    add_routes(app, Audience.TENANTS, [web.post("/echo", echo)])
    with (
        socket.create_server(("127.0.0.1", 0)) as sock,
        background_loop() as loop,
        blocking(serving(app, sock, tls), loop),
        contextlib.ExitStack() as clients,
    ):

        def connect(data=b""):
            client = clients.enter_context(socket.create_connection(sock.getsockname(), 30))
            client.sendall(data)
            return client

        yield connect


def answer(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response.status, response.read()


def is_closed(client):
    with contextlib.suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


def test_silent_and_half_sent_requests_time_out(monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_SILENCE_SECONDS", 0.5)
    with site() as connect:
        silent, half_head = connect(), connect(HEAD[:20])
        assert answer(connect(HEAD % (b"a", 9) + b"half"))[0] == 408
        assert is_closed(silent) and is_closed(half_head)


def test_an_idle_connection_gives_way_and_a_busy_one_does_not(monkeypatch):
    monkeypatch.setattr(connections, "most_connections", lambda: 2)
    with site() as connect:
        busy = connect(HEAD % (b"a", 2) + b"x")
        eventually(body._arriving.total)
        silent, used = connect(), connect(HEAD % (b"a", 0))
        assert answer(used)[0] == 200 and is_closed(silent)
        connect(HEAD % (b"a", 2) + b"x")
        eventually(lambda: body._arriving.total() == 2)
        assert is_closed(used) and is_closed(connect())
        busy.sendall(b"y")
        assert answer(busy) == (200, b"xy")


def test_a_connection_that_never_shakes_hands_gives_way_too(monkeypatch):
    monkeypatch.setattr(connections, "most_connections", lambda: 1)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with site(tls) as connect:
        first, second, _ = connect(), connect(), connect()
        assert is_closed(first) and is_closed(second)


def test_unfinished_bodies_share_a_bound_that_leaves_another_key_its_share(monkeypatch):
    size = 400 << 10
    monkeypatch.setattr(limits, "MAX_ARRIVING_BYTES", 2 * size + 10)
    with site() as connect:
        for _ in range(2):
            connect(HEAD % (b"a", size + 1) + bytes(size))
        eventually(lambda: body._arriving.total() == 2 * size)
        assert answer(connect(HEAD % (b"a", size + 1) + bytes(size)))[0] == 429
        assert answer(connect(HEAD % (b"b", size) + bytes(size)))[0] == 200
    assert not body._arriving.total()


@pytest.mark.parametrize(
    ("key", "encoding", "data", "status"),
    [
        (b"a", b"gzip", gzip.compress(b"text"), 200),
        (b"a", b"Deflate", zlib.compress(b"text"), 200),
        (b"a", b"deflate", zlib.compress(b"text", wbits=-15), 200),
        (b"a", b"gzip", gzip.compress(b"text")[:-9], 400),
        (b"a", b"gzip", gzip.compress(bytes(1001)), 413),
        (b"a", b"br", b"text", 415),
        (b"wrong", b"gzip", b"never inflated, or this would be a 400", 401),
    ],
    ids=range(7),
)
def test_a_body_is_inflated_only_after_its_key_and_within_the_limit(
    monkeypatch, key, encoding, data, status
):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 1000)
    head = (HEAD % (key, len(data)))[:-2] + b"Content-Encoding: %b\r\n\r\n" % encoding
    with site() as connect:
        got, text = answer(connect(head + data))
    assert got == status and (status != 200 or text == b"text")


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_every_ipv6_address_includes_ipv4():
    with bind(socket.AF_INET6, ("::", 0, 0, 0), Address("::", 0), "--port") as sock:
        socket.create_connection(("127.0.0.1", sock.getsockname()[1]), 30).close()
