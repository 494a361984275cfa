import socket
import subprocess
import sys

import openai
import pytest

from orchestrator.api.http.listener import drop_stalled_clients
from tests.support.scripted_pools import MODEL, Answer, eventually, http_endpoint
from wire_protocol.config import limits
from wire_protocol.errors import RequestError

HI = {"messages": [{"role": "user", "content": "Hi"}]}
CHAT = "/v1/chat/completions"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens_sent", [0, 2])
def test_a_client_that_leaves_cancels_every_handle(endpoint, stream, tokens_sent):
    endpoint.say("Hello there, world", pause_after=tokens_sent)
    connection = endpoint.send("/v1/completions", {"prompt": ["a", "b"], "stream": stream})
    eventually(lambda: len(endpoint.pools.handles) == 2)
    connection.close()
    eventually(lambda: all(handle.cancelled for handle in endpoint.pools.handles))
    assert endpoint.call("/abort_request", {"abort_all": True}).json == {"aborted": 0}


def test_a_client_that_takes_nothing_loses_its_connection(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        drop_stalled_clients(listening)
        client = socket.create_connection(listening.getsockname())
        with client, listening.accept()[0] as served, pytest.raises(TimeoutError):
            served.sendall(bytes(64 << 20))


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_before_output_has_its_own_status(endpoint, stream):
    endpoint.say("Hello", pause_after=0, error=RequestError("No worker is left.", status=503))
    answer = endpoint.call(CHAT, HI | {"stream": stream})
    assert (answer.status, answer.json["error"]["type"]) == (503, "server_error")


def test_a_failure_mid_stream_is_an_error_event(endpoint):
    endpoint.say("Hello there", pause_after=1, error=RequestError("No worker is left.", status=503))
    chunks = endpoint.client.chat.completions.create(model=MODEL, stream=True, **HI)
    assert next(chunks).choices[0].delta.content == "Hello"
    with pytest.raises(openai.APIError, match="No worker is left"):
        next(chunks)


def test_a_batch_that_does_not_fit_the_queue_leaves_nothing_running(endpoint):
    endpoint.pools.capacity = 1
    answer = endpoint.call("/v1/completions", {"prompt": ["a", "b"]})
    assert (answer.status, answer.headers["Retry-After"]) == (429, "1")
    assert [handle.cancelled for handle in endpoint.pools.handles] == [True]


def test_an_error_while_writing_fails_only_that_request(endpoint):
    endpoint.say([5, -1])
    assert endpoint.call("/generate", {"text": "Hi"}).status == 500
    assert endpoint.pools.handles[0].cancelled


def test_http_1_0_streams_are_not_chunked(endpoint):
    body = b'{"prompt": "Hi", "stream": true}'
    with socket.create_connection(("127.0.0.1", endpoint.port), timeout=30) as connection:
        head = b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body)
        connection.sendall(head + body)
        received = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    events = Answer(200, None, received.partition(b"\r\n\r\n")[2]).events
    assert "".join(event["choices"][0]["text"] for event in events) == "Hello there, world"


@pytest.mark.parametrize(
    ("api_key", "admin_key", "expected"),
    [
        # For each key offered: (an ordinary route, an admin route).
        (None, None, {None: (200, 200), "wrong": (200, 200)}),
        ("user", None, {None: (401, 403), "usé": (401, 403), "user": (200, 403)}),
        (None, "root", {None: (200, 401), "root": (200, 200)}),
        ("user", "root", {"": (401, 401), "user": (200, 401), "root": (200, 200)}),
    ],
)
def test_keys(endpoint, api_key, admin_key, expected):
    with http_endpoint(endpoint.service, api_key, admin_key) as guarded:
        for offered, (ordinary, admin) in expected.items():
            headers = {} if offered is None else {"Authorization": f"Bearer {offered}"}
            assert guarded.call("/workers", None, headers).status == ordinary
            assert guarded.call(CHAT, HI, headers).status == ordinary
            for path in ("/flush_cache", "/flush%5Fcache"):
                assert guarded.call(path, {}, headers).status == admin
            if admin != 200:
                assert guarded.call("/workers/decode-0/drain", {}, headers).status == admin
        assert [guarded.call(path).status for path in ("/health", "/ready")] == [200, 200]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "application/x-www-form-urlencoded"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Host": "site.example:8000", "Origin": "http://site.example:8000"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
    ],
)
def test_web_pages_cannot_drive_a_keyless_server(endpoint, headers, status):
    assert endpoint.call(CHAT, HI, headers).status == status


def test_a_public_or_keyed_server_answers_to_any_name(endpoint):
    headers = {"Host": "llm.example", "Authorization": "Bearer user"}
    with http_endpoint(endpoint.service, loopback_only=False) as public:
        assert public.call(CHAT, HI, headers).status == 200
        assert public.call(CHAT, HI, headers | {"Origin": "https://site.example"}).status == 403
    with http_endpoint(endpoint.service, api_key="user") as keyed:
        assert keyed.call(CHAT, HI, headers).status == 200


def test_the_http_endpoint_imports_no_heavy_library():
    code = "import sys, orchestrator.api.http_app; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numba", "transformers"}.intersection(modules)
