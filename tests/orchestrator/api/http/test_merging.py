"""Streams under pressure: several tokens in one step, and a client that is slow to read."""

import json
import socket

import pytest

from orchestrator.api.http import reply
from tests.support.scripted_pools import Answer, eventually, ids_of
from wire_protocol.config import limits

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = '<think>Hm, so.</think>Sure<tool_call>{"name": "f", "arguments": {"a": "日本"}}</tool_call>'
TEXT = "One, two 🦙 three. The END of it"
REQUESTS = [
    (CHAT, HI | {"tools": TOOLS}, CALL),
    (CHAT, HI | {"stop": ["e END"], "logprobs": True, "top_logprobs": 2}, TEXT),
    (CHAT, HI | {"max_tokens": 7, "n": 2, "return_token_ids": True}, TEXT),
    ("/v1/completions", {"prompt": "a", "stop": ["ee."], "logprobs": 1}, TEXT),
    ("/v1/completions", {"prompt": ["a", "b"], "stop_token_ids": ids_of(" three")}, TEXT),
]


def join(whole, part):
    """Adds a chunk's values to those before it."""
    if isinstance(part, dict):
        return (whole or {}) | {k: join((whole or {}).get(k), v) for k, v in part.items()}
    if whole is None or part is None:
        return part if whole is None else whole
    return whole + part if isinstance(part, str | list) else part


def gist(events):
    choices, arguments = {}, ""
    for choice in (choice for event in events for choice in event["choices"]):
        for call in choice.get("delta", {}).pop("tool_calls", ()):
            arguments += call["function"].get("name", "") + call["function"]["arguments"]
        choices[choice["index"]] = join(choices.get(choice["index"]), choice)
    return choices, arguments, events[-1]["usage"]


@pytest.mark.parametrize("merge_bytes", [0, reply.MERGE_BYTES])
@pytest.mark.parametrize(("path", "body", "text"), REQUESTS)
def test_tokens_that_come_together_say_the_same(
    endpoint, monkeypatch, path, body, text, merge_bytes
):
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    endpoint.say(text)
    single = endpoint.call(path, body).events
    monkeypatch.setattr(reply, "MERGE_BYTES", merge_bytes)
    expected = gist(single)
    for step_tokens in (2, 3, 5, 100):
        endpoint.say(text, step_tokens=step_tokens)
        events = endpoint.call(path, body).events
        assert gist(events) == expected
    assert len(events) == len(single) if merge_bytes else len(events) < len(single)


def post(endpoint, path, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", endpoint.port))
    data = json.dumps(body | {"stream": True}).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: "
    connection.sendall(b"%b%d\r\n\r\n%b" % (head.encode(), len(data), data))
    return connection


def writes_of(connection):
    """Each write is one chunk of the body."""
    with connection, connection.makefile("rb") as received:
        while received.readline() != b"\r\n":
            pass
        writes = []
        while size := int(received.readline(), 16):
            writes.append(received.read(size + 2)[:-2])
        return writes


@pytest.mark.parametrize("step_tokens", [1, 4])
def test_each_step_is_one_write(endpoint, step_tokens):
    endpoint.say(" word" * 16, step_tokens=step_tokens)
    writes = writes_of(post(endpoint, "/v1/completions", {"prompt": "a", "max_tokens": 16}))
    assert [write.count(b" word") for write in writes] == [step_tokens] * (16 // step_tokens)


def test_a_client_that_reads_late_loses_nothing_and_costs_little(endpoint):
    endpoint.say(" word")
    params = {"max_new_tokens": 8000, "ignore_eos": True}
    connection = post(endpoint, "/generate", {"text": "Hi", "sampling_params": params})
    eventually(lambda: endpoint.pools.handles and not endpoint.pools.handles[0].running)
    body = b"".join(writes_of(connection))
    last = Answer(200, None, body).events[-1]
    assert last["text"] == " word" * 8000 and len(last["output_ids"]) == 8000
    assert last["meta_info"]["finish_reason"]["type"] == "length"
    assert len(body) < 32 << 20  # an event for each token would make 320 MB


def test_a_client_that_leaves_too_many_logprobs_unread_is_cancelled(endpoint, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_LOGPROBS", 100)
    body = {"text": "Hi", "return_logprob": True, "top_logprobs_num": 20}
    params = {"max_new_tokens": 8000, "ignore_eos": True}
    connection = post(endpoint, "/generate", body | {"sampling_params": params})
    eventually(lambda: endpoint.pools.handles and endpoint.pools.handles[0].cancelled)
    last = Answer(200, None, b"".join(writes_of(connection))).events[-1]
    assert last["error"]["message"] == "The client reads too slowly."
