"""One rank behind the real HTTP front, under the closed loop of a published measurement."""

import socket
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec
import uvloop
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.gpu.models import LLAMA_8B, write_config
from benchmarks.gpu.ranks import Ranks
from benchmarks.gpu.report import Report
from engine_core.config.model import ModelConfig
from orchestrator.api.core.service import Service
from orchestrator.api.http.access import Access
from orchestrator.api.http.site import serving, settle_collector
from orchestrator.api.http_app import build_app
from orchestrator.tools.bench.load import Endpoint, run_load
from orchestrator.tools.bench.report import GoodputTargets
from orchestrator.tools.bench.workload import WORDS
from orchestrator.tools.workloads import Item
from wire_protocol.ranks import Role

REQUEST_SECONDS = 40
WARM_UP_TOKENS = 16
NO_TARGETS = GoodputTargets(ttft_s=REQUEST_SECONDS, gap_s=REQUEST_SECONDS)


class Load(NamedTuple):
    streams: int
    rounds: int
    published_ms: float  # TensorRT-LLM's on an H100, from NVIDIA's ai-dynamo/aiconfigurator
    request: Item = Item(0.0, 1024, 512)


LOADS = (Load(8, 4, 7.4), Load(64, 3, 13.1))
TOY_LOADS = (Load(2, 2, 7.4, Item(0.0, 20, 8)),)


def run(report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(_serve(report, write_config(LLAMA_8B, Path(folder), report.emulated)))


async def _serve(report: Report, folder: Path) -> None:
    config, loads = ModelConfig.load(folder), TOY_LOADS if report.emulated else LOADS
    _write_tokenizer(folder, config.vocab_size)
    tokens = 1024 if report.emulated else None
    # Random weights repeat themselves, so every draft would be right.
    ranks = Ranks(folder, [Role.DECODE], report.emulated, kv_cache_tokens=tokens, draft_tokens=0)
    service = Service(ranks.router, folder, config, "random")
    app = build_app(service, Access())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        endpoint = Endpoint(
            url=url, model=None, api_key=None, chat=False, ignore_eos=True, timeout=REQUEST_SECONDS
        )
        async with serving(app, listener, None), ranks.running():
            settle_collector()
            most, brief = (
                loads[-1].streams,
                loads[-1].request._replace(output_tokens=WARM_UP_TOKENS),
            )
            await run_load(endpoint, [brief] * most, most, NO_TARGETS)
            for load in loads:
                ranks.check()
                await _measure(report, endpoint, load)


async def _measure(report: Report, endpoint: Endpoint, load: Load) -> None:
    count, (_, inputs, outputs, *_) = load.streams * load.rounds, load.request
    figure = f"{load.streams} streams over HTTP, {inputs:,} in and {outputs} out"
    found = await run_load(endpoint, [load.request] * count, load.streams, NO_TARGETS)
    report.detail(figure, msgspec.to_builtins(found))
    if (found.input_tokens, found.output_tokens) != (count * inputs, count * outputs):
        measured = f"{found.input_tokens} in, {found.output_tokens} out; {found.failures}"
        report.verdict(figure, measured[:200], "every token", False)
        return
    assert found.latency_s and found.ttft_s and found.gap_s
    ms = 1e3 * (found.latency_s.mean - found.ttft_s.mean) / (outputs - 1)
    measured = (
        f"{ms:.2f} ms a token; TTFT {found.ttft_s.mean * 1e3:.0f} ms, "
        f"p99 gap {found.gap_s.p99 * 1e3:.1f} ms"
    )
    report.row(figure, measured, f"under {load.published_ms} ms", ms < load.published_ms)


def _write_tokenizer(folder: Path, size: int) -> None:
    """Each of the client's words is one token, and every token has text to stream."""
    words = [*WORDS, *(f"w{number}" for number in range(size - len(WORDS)))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[-1]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
