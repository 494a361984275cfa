"""The table's arithmetic and its handling of peers and failures. No figure is judged."""

import json
import pkgutil
import random
import shlex
import sys
from pathlib import Path

import psutil
import pytest
from safetensors import safe_open

from benchmarks import __main__ as command
from benchmarks import transports
from benchmarks.table import features, limits, load, speculation
from benchmarks.table.bench import LLAMA, PEERS, VLLM, Bench, read_peers
from benchmarks.table.rows import Row, growth, in_turns
from engine_core.loading.model_files import fetch_model
from orchestrator.tools.bench.client import Answer
from tests.support.live import live_endpoint
from tests.support.scripted_pools import ids_of
from tests.support.server import Server
from tests.support.tiny_models import REAL_MODEL, make_tiny_model

PEER = """
import http.server, os
class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, body):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)
    def do_GET(self):
        self.answer(b'{"data": [{"id": "m"}]}')
    def do_POST(self):
        self.answer(b'data: {"choices": [{"text": "a", "finish_reason": "length"}]}')
http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""


def test_a_ratio_above_one_is_always_in_our_favour():
    assert Row("a", "tokens/s", 30, "peer", 10, target=2).verdict == "met 2"
    assert Row("a", "s", 30, "peer", 10, target=2).verdict == "MISSED 2"
    assert Row("a", "s", 5, "peer", 10).ratio == 2
    assert [Row("a", "streams", lost, "", 0, 1).verdict for lost in (0, 3)] == ["met 1", "MISSED 1"]
    assert growth("a", 2, 40, job=10).ratio == 0.5


def test_a_rate_counts_tokens_and_not_chunks():
    assert load.decode_rate([Answer(9, 21, [5, 6, 7]), Answer(9, 11, [1, 2])]) == 10


@pytest.mark.parametrize("tokens", [0, 16, 1024, 8000])
def test_a_prompt_of_real_text_has_the_length_that_its_row_names(tokens):
    random.seed(tokens)
    for _ in range(5):  # A cut inside a word or a character can move the count a little.
        assert len(ids_of(load.fresh_prompt(tokens))) == pytest.approx(tokens, abs=2)


def test_measures_take_turns_and_fail_alone():
    calls = []

    def measure(name):
        calls.append(name)
        return {"a": len(calls), "b": 7}[name]

    a, b, c = in_turns([lambda name=name: measure(name) for name in "abc"], 3)
    assert (a, b, "".join(calls)) == (5, 7, "abcbaab")
    assert Row("c", "s", c).failed and growth("c", 1, c, 10).verdict == c


def test_the_limits_count_a_models_weights():
    model = limits.Model(REAL_MODEL)
    with safe_open(fetch_model(REAL_MODEL) / "model.safetensors", "pt") as file:
        shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
    weights = sum(shape[0] * shape[1] for shape in shapes if len(shape) == 2)
    head = 576 * 49152
    assert model.operations(1) == (2 * (weights - head), 2 * head + 4 * 30 * 576)
    one_draw, two_draws = model.operations(2), model.operations(2, draws=2)
    assert two_draws[0] - one_draw[0] == 2 * 576 * (2 * 576 + 3 * 1536)  # Q, the output and the MLP


def test_the_layers_are_limited_by_their_own_rate(monkeypatch):
    monkeypatch.setattr(limits, "flops", lambda: 1)
    monkeypatch.setattr(limits, "layer_rate", lambda: 2)
    model = limits.Model(REAL_MODEL)
    layers, floats = model.operations(100)
    assert model.arithmetic_seconds(100) == layers / 2 + floats


def test_a_failed_group_says_so_and_the_rest_are_kept(monkeypatch, tmp_path, capsys):
    def breaks(bench):
        yield Row("first", "s", 1, "limit", 2, target=1)
        raise OSError("no | luck")

    monkeypatch.setattr("benchmarks.table.plan.rows", breaks)
    monkeypatch.setattr(limits, "rows", lambda bench: [growth("last", 1, 10, 10)])
    out = tmp_path / "rows.json"
    assert command.main(["--only", "plan", "machine", "--json", "--out", str(out)]) == 1
    printed = capsys.readouterr()
    rows = json.loads(printed.out)
    assert rows == json.loads(out.read_text())
    assert [row["verdict"] for row in rows] == ["met 1", "FAILED: OSError: no luck", "met 0.9"]
    assert "first" in printed.err.partition("## targets")[2]


def test_every_group_can_be_imported():
    assert all(callable(pkgutil.resolve_name(f"benchmarks.{g}")) for g in command.GROUPS.values())


def test_peers_are_checked_before_anything_runs(tmp_path):
    assert tuple(read_peers(Path(command.__file__).with_name("peers.example.toml"))) == PEERS
    for text, problem in (('lama = "$PORT"', "'lama' is not one of"), ('vLLM = "x"', "PORT")):
        (tmp_path / "peers.toml").write_text(text)
        with pytest.raises(ValueError, match=problem):
            read_peers(tmp_path / "peers.toml")


def test_a_peer_is_started_measured_and_stopped():
    peers = {
        LLAMA: f"{shlex.join([sys.executable, '-c', PEER])} $PORT; true",
        VLLM: "echo no $PORT",
    }
    bench = Bench("unused", peers)
    with bench.peer(LLAMA) as peer:
        assert peer.measure(load.throughput, 2, 4, 4) > 0
        family = peer.server.family()
    assert len(family) == 2 and not psutil.wait_procs(family, 0)[1]
    with bench.peer(VLLM) as peer:
        assert "the peer ended: no" in peer.measure(load.lone_rate, 4, 4)
    with Bench("unused").peer(LLAMA) as peer:
        assert peer.measure(load.lone_rate, 4, 4) == "not in --peers"


def test_the_server_takes_the_tables_requests(tmp_path):
    with live_endpoint(make_tiny_model("llama", tmp_path)) as endpoint:
        server = Server(None, None)
        server.url = endpoint.url
        for fields in features.FEATURES.values():
            assert load.throughput(server, 1, 0, 2, features.PLAIN | fields) > 0
        assert features._scoring_seconds(server, 8) > 0
        assert features._turn_seconds(server, 8) > 0
        assert load.chat(server, speculation.EDITS["fix the typos"], 4, {}).output_tokens > 0


def test_every_transport_is_pulled_from_another_process(monkeypatch):
    monkeypatch.setattr(transports, "SECONDS", 0)
    for name, value in transports.LOOPBACK_TCP.items():  # so that they are unset afterwards
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(transports, "SHAPES", [transports.Shape("tiny", 2, 1, 16, 16, (1, 10))])
    *rows, gpu = transports.rows(None)
    assert len(rows) == 8 and all(row.ratio for row in rows)
    assert "needs a GPU" in gpu.verdict
