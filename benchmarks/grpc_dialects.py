"""What Daisi and Vertex cost the router: `python -m benchmarks.grpc_dialects`.

The pools are scripted and the clients are in another process, so this process's CPU time is that
of the front door alone.
"""

import asyncio
import json
import multiprocessing
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import grpc
import uvloop
from aiohttp import web

from orchestrator.api.app import build_app
from orchestrator.api.vertex.methods import SCHEMA
from tests.support.rpc import Chat, daisi_client, grpc_server
from tests.support.scripted_pools import Script, ScriptedTicket, scripted_service

STEP_SECONDS = 0.01
ROUNDS = 5


def post(port, path, body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode()) as reply:
        reply.read()


def daisi(port, streams, requests, tokens):
    def converse(chats):
        for chat in chats:
            chat.send(max_tokens=tokens)

    with daisi_client(port) as client, ThreadPoolExecutor(streams) as threads:
        chats = [[Chat(client)] * requests for _ in range(streams)]
        list(threads.map(converse, chats))


def openai(port, streams, requests, tokens):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": tokens, "stream": True}
    with ThreadPoolExecutor(streams) as threads:
        for _ in range(streams * requests):
            threads.submit(post, port, "/v1/chat/completions", body)


def megabyte():
    pages = "".join(path.read_text() for path in sorted(Path("docs").glob("*.md"))).encode()
    return (pages * (1 + 10**6 // len(pages)))[: 10**6].decode(errors="ignore")


def vertex_rest(port, verb):
    body = {"contents": [{"parts": [{"text": megabyte()}]}]}
    started = time.perf_counter()
    post(port, f"/v1/endpoints/0:{verb}", body)
    return time.perf_counter() - started


def vertex_grpc(port, verb):
    contents = [{"parts": [{"text": megabyte()}]}]
    request = SCHEMA.message(f"{verb}Request")(endpoint="endpoints/0", contents=contents)
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        call = channel.unary_unary(f"/google.cloud.aiplatform.v1.LlmUtilityService/{verb}")
        started = time.perf_counter()
        call(request.SerializeToString())
        return time.perf_counter() - started


def pace_tickets():
    """One token a step for every stream, as from a batch."""
    step, due = ScriptedTicket.step, []

    def paced(ticket, position=0):
        if not position:
            step(ticket)
            return
        if not due:
            asyncio.get_running_loop().call_later(STEP_SECONDS, run_due)
        due.append((ticket, position))

    def run_due():
        batch, due[:] = list(due), []
        for ticket, position in batch:
            step(ticket, position)

    ScriptedTicket.step = paced


async def cpu_micros(run, client, port, streams, requests, tokens):
    started = time.process_time()
    await run(client, port, streams, requests, tokens)
    return (time.process_time() - started) * 1e6 / (streams * requests * tokens)


async def longest_pause(work):
    longest = 0.0
    while not work.done():
        started = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - started)
    return work.result(), longest


async def main(service):
    service.pools.script = Script([await service.tokenizer.encode(" word") * 1000])
    pace_tickets()
    app = build_app(service, api_key=None, admin_key=None, loopback_only=True)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    http_port = runner.addresses[0][1]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:

        def run(*call):
            return asyncio.wrap_future(clients.submit(*call))

        async with grpc_server(service) as grpc_port:
            for client, port in ((daisi, grpc_port), (openai, http_port)):
                await run(client, port, 1, 1, 1)
                request = await cpu_micros(run, client, port, 16, 10, 1)
                one, many = [await cpu_micros(run, client, port, n, 1, 200) for n in (1, 16)]
                print(
                    f"{client.__name__}: {request:.0f} µs a request; "
                    f"{one:.0f} µs a token at 1 stream, {many:.0f} at 16"
                )
            for client, port, verb in (
                (vertex_rest, http_port, "countTokens"),
                (vertex_rest, http_port, "computeTokens"),
                (vertex_grpc, grpc_port, "ComputeTokens"),
            ):
                runs = [await longest_pause(run(client, port, verb)) for _ in range(ROUNDS)]
                seconds, pause = (sorted(column)[ROUNDS // 2] for column in zip(*runs, strict=True))
                print(
                    f"{client.__name__} {verb}, 1 MB: {seconds * 1e3:.0f} ms; "
                    f"the loop's longest pause {pause * 1e3:.0f} ms"
                )
    await runner.cleanup()


if __name__ == "__main__":
    uvloop.run(main(scripted_service()))
