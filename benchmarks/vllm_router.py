"""`twinpool route` beside `vllm-router`: `python -m benchmarks.vllm_router VENV turns|lone`.

Both route over the same real vLLM workers on the CPU. VENV is a virtual environment with vLLM, NIXL
and vllm-router. One request runs at a time, so that workers do not compete for a core. Download the
model first, and run this in a network namespace with only loopback.
"""

import asyncio
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import aiohttp
import psutil

from benchmarks.texts import text_of
from engine_core.loading.model_files import fetch_model
from tests.support.ports import free_ports
from tests.support.server import START_SECONDS, wait_until
from tests.support.standalone import route, wait_ready
from tests.support.tiny_models import make_tiny_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BLOCK_TOKENS = 32  # This is the least that vLLM takes on CPUs, and the nearest to its 16 on GPUs.
CONVERSATIONS, LATER_TURNS, ANSWER_TOKENS = 4, 3, 6
DOCUMENT_CHARS, QUESTION_CHARS = 1500, 100
TEMPERATURES = (0, 0.7)
POLICIES = ("cache_aware", "consistent_hash", "kv_aware")  # The first is the default.
LONE_ROUNDS = 150
TINY_SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
ENVIRONMENT = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "UCX_NET_DEVICES"), "lo"),
    "AWS_EC2_METADATA_DISABLED": "true",
    "UCX_TLS": "tcp,self",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "0",
}


def get(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5) as answer:
        return answer.read() or True


@contextlib.contextmanager
def child(url, *words, **variables):
    """Yields a function that waits until the program answers at `url`, and returns its process."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            list(map(str, words)),
            env=os.environ | ENVIRONMENT | variables,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

        def until_up():
            wait_until(lambda: process.poll() is not None or get(f"{url}/health"), START_SECONDS)
            assert process.poll() is None, Path(log.name).read_text()[-4000:]
            return psutil.Process(process.pid)

        try:
            yield until_up
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def share_cores(server):
    """NIXL pins every worker to one core, and polls there without pause. This undoes both."""
    family = server.children(recursive=True)
    before = {t.id: t.user_time + t.system_time for each in family for t in each.threads()}
    time.sleep(1)
    for process in family:
        for thread in process.threads():
            os.sched_setaffinity(thread.id, os.sched_getaffinity(0))
            spent = thread.user_time + thread.system_time - before.get(thread.id, 0)
            if thread.id != process.pid and spent > 0.05:
                os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))


@contextlib.contextmanager
def workers(environment, model, prefill):
    """Yields the URLs of the prefill workers, and then of one decode worker."""
    with contextlib.ExitStack() as stack:
        started = {}
        for role in ["kv_producer"] * prefill + ["kv_consumer"]:
            url = f"http://127.0.0.1:{(port := free_ports(1)[0])}"
            transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
            events = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0"}
            worker = child(
                url,
                *(environment / "bin/python", "-m", "vllm.entrypoints.openai.api_server"),
                *("--model", model, "--served-model-name", "m", "--host", "127.0.0.1"),
                *("--port", port, "--dtype", "float32", "--enforce-eager", "--max-num-seqs", 16),
                *("--max-model-len", 2048, "--block-size", BLOCK_TOKENS, "--enable-scale-out"),
                *("--enable-prompt-tokens-details", "--disable-uvicorn-access-log"),
                *("--kv-transfer-config", json.dumps(transfer)),
                *("--kv-events-config", json.dumps(events)),
                VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_ports(1)[0]),
                LD_PRELOAD=str(environment / "lib/libiomp5.so"),
            )
            started[url] = stack.enter_context(worker)
        for server in [until_up() for until_up in started.values()]:
            share_cores(server)
        yield list(started)


@contextlib.contextmanager
def theirs(environment, urls, policy):
    *prefill, decode = urls
    url = f"http://127.0.0.1:{(port := free_ports(1)[0])}"
    words = ["--prefill-policy", policy, *(w for each in prefill for w in ("--prefill", each))]
    with child(
        url,
        *(environment / "bin/vllm-router", "--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_ports(1)[0]),
        *("--log-level", "warning", "--vllm-pd-disaggregation", "--decode", decode, *words),
    ) as until_up:
        until_up()
        time.sleep(1)  # `kv_aware` finds the KV events by itself, and subscribes meanwhile.
        yield url


@contextlib.contextmanager
def ours(urls, *options):
    with route(urls[:-1], urls[-1:], *options) as server:
        wait_ready(server)
        yield server.url


async def stream(session, url, body, headers=None):
    """Returns the time of the first event with text, all the text, and the usage."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    first, text, usage = None, "", None
    async with session.post(url, json=body, headers=headers) as answer:
        assert answer.status == 200, await answer.text()
        async for line in answer.content:
            now = time.perf_counter()
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                usage = event.get("usage") or usage
                for choice in event["choices"]:
                    text += choice.get("text") or choice.get("delta", {}).get("content") or ""
                    first = first or (text and now)
    assert usage["completion_tokens"] == body["max_tokens"]
    return first or now, text, usage


async def later_turns(url, temperature):
    """Returns the TTFT and the uncached tokens of each later turn, in the same order for all."""
    rng, results = random.Random(0), []
    # Each run's documents open differently, so that no cache holds them.
    openings = (
        f"{random.randrange(10**5, 10**6)} {text_of('prose', DOCUMENT_CHARS, 9000 * number)}"
        for number in range(CONVERSATIONS)
    )
    chats = [[{"role": "user", "content": opening}] for opening in openings]
    async with aiohttp.ClientSession() as session:
        for turn in range(1 + LATER_TURNS):
            for number in rng.sample(range(CONVERSATIONS), CONVERSATIONS):
                body = {"model": "m", "messages": chats[number], "temperature": temperature}
                body |= {"max_tokens": ANSWER_TOKENS, "ignore_eos": True}
                began, headers = time.perf_counter(), {"X-Session-Id": f"chat-{number}"}
                first, text, usage = await stream(session, url + CHAT, body, headers)
                if turn:
                    cached = usage["prompt_tokens_details"]["cached_tokens"]
                    results.append((first - began, usage["prompt_tokens"] - cached))
                question = text_of("prose", QUESTION_CHARS, rng.randrange(10**5))
                chats[number] += [
                    {"role": "assistant", "content": text},
                    {"role": "user", "content": question},
                ]
    return results


async def by_hand(session, prefill, decode, body):
    """Does the handoff with no router."""
    leg = body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    async with session.post(prefill + COMPLETIONS, json=leg) as answer:
        offered = (await answer.json())["kv_transfer_params"]
    return await stream(session, decode + COMPLETIONS, body | {"kv_transfer_params": offered})


async def lone_requests(prefill, decode, routers):
    """Returns the TTFTs with no router and with each. They take turns, in a random order."""
    rng, ttfts = random.Random(0), {name: [] for name in ("no router", *routers)}
    async with aiohttp.ClientSession() as session:
        for _ in range(LONE_ROUNDS):
            for name in rng.sample(list(ttfts), len(ttfts)):
                url, temperature = routers.get(name, (None, TEMPERATURES[-1]))
                body = {"model": "m", "prompt": "Once upon a", "temperature": temperature}
                body |= {"max_tokens": 2, "ignore_eos": True}
                began = time.perf_counter()
                if url:
                    first, *_ = await stream(session, url + COMPLETIONS, body)
                else:
                    first, *_ = await by_hand(session, prefill, decode, body)
                ttfts[name].append(first - began)
    return ttfts


def report_later_turns(environment, urls):
    print("| Router | Temperature | Later-turn TTFT, ms: mean | Median | Uncached tokens |")
    routers = {
        "twinpool route": ours(urls),
        "twinpool route --disaggregate always": ours(urls, "--disaggregate", "always"),
        **{f"vllm-router, {policy}": theirs(environment, urls, policy) for policy in POLICIES},
    }
    for name, router in routers.items():
        with contextlib.redirect_stdout(None), router as url:
            for temperature in TEMPERATURES:
                ttfts, uncached = zip(*asyncio.run(later_turns(url, temperature)), strict=True)
                mean, median = 1e3 * statistics.mean(ttfts), 1e3 * statistics.median(ttfts)
                cells = f"{mean:.0f} | {median:.0f} | {statistics.mean(uncached):.0f}"
                print(f"| {name} | {temperature} | {cells} |", file=sys.__stdout__, flush=True)


def report_lone_requests(environment, urls):
    with (
        contextlib.redirect_stdout(None),
        ours(urls, "--disaggregate", "always") as our_url,
        theirs(environment, urls, POLICIES[0]) as their_url,
    ):
        routers = {f"twinpool route, temperature {t}": (our_url, t) for t in TEMPERATURES}
        routers["vllm-router"] = their_url, TEMPERATURES[-1]
        ttfts = asyncio.run(lone_requests(*urls, routers))
    print("| Router | Lone TTFT, ms: median | Added, ms: median | 95% interval |")
    for name, each in ttfts.items():
        added = sorted(1e3 * (a - b) for a, b in zip(each, ttfts["no router"], strict=True))
        # A median's interval lies 0.98 * sqrt(n) places to either side of it.
        low, high = (added[round(len(added) / 2 + side * len(added) ** 0.5)] for side in (-1, 1))
        cells = f"{1e3 * statistics.median(each):.1f} | {statistics.median(added):.1f}"
        print(f"| {name} | {cells} | {low:.1f} to {high:.1f} |", flush=True)


def main(environment, part):
    environment = Path(environment).absolute()
    if part == "turns":
        with workers(environment, fetch_model(MODEL), prefill=2) as urls:
            report_later_turns(environment, urls)
        return
    # A real model's steps vary by more than a router adds.
    with tempfile.TemporaryDirectory() as folder:
        model = make_tiny_model("llama", Path(folder), **TINY_SHAPE)
        with workers(environment, model, prefill=1) as urls:
            report_lone_requests(environment, urls)


if __name__ == "__main__":
    main(*sys.argv[1:])
