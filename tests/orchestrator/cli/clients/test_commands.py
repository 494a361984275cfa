import json
import os
import pty
import socket
import subprocess
import sys

import pytest

from tests.support.live import live_endpoint
from tests.support.observed import observed_endpoint, rank_entry
from tests.support.tiny_models import make_tiny_model
from wire_protocol.errors import RequestError

NASTY = "[bold]a[/x] \x1b]0;title\x07\x1b[2J\x9b31m\r\u202eb :smile:"
TAMED = "[bold]a[/x] ]0;title[2J31mb :smile:"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def endpoint(model):
    ranks = [rank_entry(NASTY, "decode", "dead"), rank_entry("prefill-0", "prefill")]
    with observed_endpoint(model, ranks, api_key="sesame", admin_key="root") as endpoint:
        yield endpoint


def twinpool(url, *words, key="sesame", **options):
    inherited = {name: v for name, v in os.environ.items() if not name.startswith("TWINPOOL_")}
    environment = inherited | {"TWINPOOL_URL": url, "TWINPOOL_API_KEY": key}
    command = [sys.executable, "-m", "orchestrator", *words]
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


def error_line(result):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def test_status_shows_each_rank_as_plain_text(endpoint):
    result = twinpool(endpoint.url, "status")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 0
    assert lines[0] == f"{endpoint.url}: 1 of 2 ranks are ready"
    assert lines[3] == "prefill-0 0 prefill ready 127.0.0.1 3 1 30% 20%"
    assert lines[4].startswith(f"{TAMED} 0 decode dead")
    assert lines[-1] == "Recent medians: 375 ms to the first token, 250.0 ms between tokens"


def test_status_says_that_a_router_is_stopping(endpoint, monkeypatch):
    monkeypatch.setattr(endpoint.monitor, "is_stopping", True)
    result = twinpool(endpoint.url, "status")
    assert result.returncode == 1 and "ready" not in result.stdout
    assert result.stdout.startswith(f"{endpoint.url}: stopping")


def test_drain_and_resume_move_real_workers(model):
    def states():
        result = twinpool(endpoint.url, "status", "--json")
        return result.returncode, [rank["state"] for rank in json.loads(result.stdout)["workers"]]

    with live_endpoint(model) as endpoint:
        assert "decode-0 is empty" in twinpool(endpoint.url, "drain", "decode-0").stdout
        endpoint.post("/workers/prefill-0/drain", {})
        assert states() == (1, ["drained", "drained"])
        assert "takes work again" in twinpool(endpoint.url, "drain", "decode-0", "--resume").stdout
        assert states() == (0, ["ready", "drained"])
        assert "there is no worker 'a/b?'" in error_line(twinpool(endpoint.url, "drain", "a/b?"))


def test_an_answer_cannot_control_the_terminal(endpoint):
    endpoint.say(NASTY + "\n\tend")
    result = twinpool(endpoint.url, "chat", "--max-tokens", "99", input="piped in")
    assert (result.returncode, result.stdout) == (0, TAMED + "\n\tend\n")
    assert endpoint.pools.last.sampling_params.max_new_tokens == 99


def test_a_conversation_is_remembered_until_it_is_cleared(endpoint):
    endpoint.pools.handles.clear()
    endpoint.say("Reply")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"One\nTwo\n/clear\nThree\n/exit\n")
    result = twinpool(endpoint.url, "chat", "--system", "Rules", stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert (result.returncode, result.stdout.count("Reply")) == (0, 3)
    prompts = [
        endpoint.call(
            "/detokenize", {"tokens": handle.request.input_ids}, {"Authorization": "Bearer sesame"}
        ).json["prompt"]
        for handle in endpoint.pools.handles
    ]
    words = ("Rules", "One", "Reply", "Two", "Three")
    assert [[word for word in words if word in prompt] for prompt in prompts] == [
        ["Rules", "One"],
        ["Rules", "One", "Reply", "Two"],
        ["Rules", "Three"],
    ]


def test_each_failure_is_one_line(endpoint):
    endpoint.say("Hello", pause_after=2, error=RequestError("it \x1b[2Jbroke\nbadly", status=500))
    assert error_line(twinpool(endpoint.url, "chat", "Hi")).endswith("it [2Jbroke badly")
    assert "Give it with --api-key" in error_line(twinpool(endpoint.url, "status", key="wrong"))
    assert "Give it with --admin-key" in error_line(twinpool(endpoint.url, "drain", "decode-0"))
    assert "Bad value for URL" in error_line(twinpool("localhost:80", "status"))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert "Is a router running there?" in error_line(twinpool(url, "status"))
