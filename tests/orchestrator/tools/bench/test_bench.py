import asyncio
import json
import sys
from itertools import pairwise

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as MockHost

from orchestrator.tools.bench.client import Answer, Failure
from orchestrator.tools.bench.report import GoodputTargets, spread, summarize
from orchestrator.tools.bench.workload import parse_lengths, synthetic_mix
from wire_protocol.errors import StartupError


class Mock:
    """A small OpenAI server. `faults` maps a request's number, after the warm-up, to its fate."""

    def __init__(self, faults=None, usage=True, key=None):
        self.faults, self.usage, self.key = faults or {}, usage, key
        self.bodies = []
        self.running = self.most_running = 0

    async def models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        return web.json_response({"data": [{"id": "mock"}]})

    async def complete(self, request):
        body = await request.json()
        fault = self.faults.get(len(self.bodies))
        self.bodies.append(body)
        if fault == "refuse":
            return web.json_response({"error": {"message": "too\n\x1b[red]busy"}}, status=429)
        response = web.StreamResponse()
        await response.prepare(request)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        for chunk in self.chunks(body, fault):
            await asyncio.sleep(0.001)
            await response.write(f": ping\r\n\r\ndata:{chunk}\r\n\r\n".encode())
        self.running -= 1
        return response

    def chunks(self, body, fault):
        is_chat = "messages" in body
        if is_chat:
            yield json.dumps({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        piece = {"delta": {"content": "x"}} if is_chat else {"text": "x"}
        yield from [json.dumps({"choices": [piece]})] * body["max_tokens"]
        if fault:
            yield {"cut": "", "error": '{"error": {"message": "died"}}', "garbage": "<p>"}[fault]
            return
        yield json.dumps({"choices": [{"finish_reason": "length"}]})
        if self.usage:
            usage = {"prompt_tokens": 100, "completion_tokens": body["max_tokens"]}
            yield json.dumps({"choices": [], "usage": usage})
        yield "[DONE]"

    def bench(self, options, path=""):
        async def run():
            app = web.Application()
            app.router.add_get("/v1/models", self.models)
            app.router.add_post("/v1/completions", self.complete)
            app.router.add_post("/v1/chat/completions", self.complete)
            async with MockHost(app) as host:
                url = f"http://127.0.0.1:{host.port}{path}"
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", "orchestrator", "bench", url, *options.split()),
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.STDOUT,
                )
                output, _ = await process.communicate()
                return process.returncode, output.decode()

        return asyncio.run(run())


def test_a_run_counts_tokens_and_keeps_to_its_concurrency():
    mock = Mock(key="k")
    status, output = mock.bench(
        "--requests 9 --concurrency 3 --input-len 5 --output-len 20 --api-key k --json "
        "--ttft-target 600 --gap-target 600"
    )
    report = json.loads(output)
    assert status == 0
    assert (report["model"], report["completed"], report["met_targets"]) == ("mock", 9, 9)
    assert (report["input_tokens"], report["output_tokens"]) == (900, 180)
    assert 0 < report["ttft_s"]["p50"] <= report["ttft_s"]["p99"] <= report["latency_s"]["max"]
    assert mock.most_running <= 3
    assert [len(body["prompt"].split()) for body in mock.bodies[1:]] == [5] * 9


def test_a_chat_server_that_reports_no_usage():
    mock = Mock(usage=False)
    _, output = mock.bench(
        "--requests 4 --rate 500 --input-len 5 --output-len 3 --chat --no-ignore-eos --json", "/v1/"
    )
    report = json.loads(output)
    assert (report["input_tokens"], report["output_tokens"]) == (20, 12)
    assert all("messages" in body and "ignore_eos" not in body for body in mock.bodies)


def test_failures_are_counted_and_explained():
    mock = Mock({1: "refuse", 2: "refuse", 3: "cut", 4: "error", 5: "garbage"})
    _, output = mock.bench("--requests 6 --output-len 2")
    assert "1 of 6 requests completed" in output
    assert "2 failed: HTTP 429: too [red]busy" in output
    assert "1 failed: the stream ended with no finish_reason" in output
    assert "1 failed: error in the stream: died" in output
    assert "1 failed: the answer is not in OpenAI's shape" in output


def test_a_run_that_cannot_begin_is_one_line():
    status, output = Mock(key="k").bench("")
    assert (status, output.count("\n")) == (1, 1) and "HTTP 401: wrong key" in output


def test_goodput_counts_only_requests_that_meet_both_targets():
    outcomes = [
        Answer(10, 3, [1.0, 1.25, 1.5]),
        Answer(10, 1, [0.5]),
        Answer(10, 5, [1.0, 2.0]),  # five tokens in two pieces
        Answer(10, 2, [3.0, 3.25]),  # starts late
        Answer(10, 2, [1.0, 2.0]),  # writes slowly
        Failure("no"),
    ]
    report = summarize("m", outcomes, 10.0, GoodputTargets(ttft_s=2.0, gap_s=0.25))
    assert (report.goodput_per_s, report.requests_per_s, report.failed) == (0.3, 0.5, 1)
    assert (report.output_tokens_per_s, report.gap_s.p50, report.gap_s.max) == (1.3, 0.25, 1.0)


def test_percentiles_are_by_nearest_rank():
    figures = spread([float(value) for value in range(200, 0, -1)])
    assert (figures.p50, figures.p90, figures.p99, figures.max) == (100, 180, 198, 200)


def test_a_seed_fixes_the_mix_and_a_rate_only_paces_it():
    inputs, outputs = parse_lengths("4-6", "--input-len"), parse_lengths("7", "--output-len")
    paced, at_once = (synthetic_mix(2000, rate, inputs, outputs, seed=1) for rate in (4.0, None))
    assert [item[1:] for item in paced] == [item[1:] for item in at_once]
    assert {item[1:3] for item in paced} == {(4, 7), (5, 7), (6, 7)}
    assert all(first.arrival < second.arrival for first, second in pairwise(paced))
    assert paced[-1].arrival == pytest.approx(500, rel=0.1) and at_once[-1].arrival == 0


@pytest.mark.parametrize("text", ["", "0", "9-3", "1-2-3", "1.5", "-4"])
def test_a_bad_length_names_its_option(text):
    with pytest.raises(StartupError, match="--input-len"):
        parse_lengths(text, "--input-len")


def test_a_trace_is_sent_with_its_lengths_and_its_shared_prefixes(tmp_path):
    rows = [(0, 1100, 3, [1, 2, 3]), (9000, 1500, 4, [1, 2, 4]), (9900, 900, 5, [5, 6])]
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    (tmp_path / "t").write_text(json.dumps([dict(zip(names, row, strict=True)) for row in rows]))
    mock = Mock()
    status, _ = mock.bench(f"--trace {tmp_path}/t --time-scale 0.01 --input-scale 0.25")
    bodies = sorted(mock.bodies[1:], key=lambda body: body["max_tokens"])
    first, second, third = prompts = [body["prompt"].split() for body in bodies]
    assert status == 0 and list(map(len, prompts)) == [275, 375, 225]
    assert first[:256] == second[:256] and first[256:] != second[256:275]
    assert first[:20] != third[:20] and [body["max_tokens"] for body in bodies] == [3, 4, 5]
