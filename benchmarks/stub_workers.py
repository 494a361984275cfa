"""Workers with no model, for Twinpool's router and for `smg`, over one source of tokens.

A first token comes at once, and the others with each step. A stream says consecutive words of a
list from the place that its seed names, so a client can check every one.
"""

import asyncio
import contextlib
import os
import re
import time
from dataclasses import dataclass

import msgspec
import zmq
import zmq.asyncio
from aiohttp import web

from orchestrator.api.engine_wire.outputs import BatchTokenIDOutSlim
from orchestrator.backends.twinpool.membership import WorkerInfo, secret_tag
from orchestrator.router.fleet import State
from orchestrator.text.tokenizer import Tokenizer
from wire_protocol.config.limits import MAX_N
from wire_protocol.costs import Costs
from wire_protocol.dispatch import Dispatch, Phase
from wire_protocol.mailbox import Mailbox
from wire_protocol.outputs import (
    Finish,
    HandoffReport,
    PromptReport,
    StepOutput,
    Token,
    TokenReport,
)
from wire_protocol.ranks import (
    HEARTBEAT_SECONDS,
    PROTOCOL_VERSION,
    Abort,
    Claim,
    Heartbeat,
    Link,
    PageCounts,
    PeerList,
    Role,
)
from wire_protocol.request import Peer, WireRequest

SECRET = "the secret of the stub workers"
CONTEXT_LENGTH = 8192
PAGES = 1 << 20
MAX_STREAMS = 1 << 14
COSTS = Costs(step=0.02, token=1e-6, draw=1e-6, pair=0, context=0, copy=0, chunk_tokens=8192)

encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode


class Words:
    """Lower-case words that are one token each."""

    def __init__(self, folder):
        tokenizer = Tokenizer(folder)
        texts = {id: tokenizer.token_text(id) for id in range(1000, 4000)}
        self._texts = {id: text for id, text in texts.items() if re.fullmatch(" [a-z]{3,}", text)}
        self._ids = list(self._texts)

    def id(self, seed, position):
        return self._ids[(seed + position) % len(self._ids)]

    def text(self, seed, count):
        return "".join(self._texts[self.id(seed, position)] for position in range(count))


@dataclass(slots=True)
class _Stream:
    request: WireRequest
    phase: Phase | None
    position: int


class _Source:
    """Subclasses put its tokens on their wire."""

    def __init__(self, words, step_seconds, step_tokens):
        self.streams = {}  # by (rid, choice)
        self.is_paused = False
        self._words = words
        self._step_seconds = step_seconds
        self._step_tokens = step_tokens
        self._arrivals = []

    async def step_for_ever(self):
        due = time.monotonic()
        while True:
            due = max(due + self._step_seconds, time.monotonic())
            await asyncio.sleep(due - time.monotonic())
            if self.streams and not self.is_paused:
                self._step(list(self.streams), self._step_tokens)

    def _add(self, request, position, phase=None):
        keys = [(request.rid, choice) for choice in range(request.sampling_params.n)]
        self.streams |= {key: _Stream(request, phase, position) for key in keys}
        if phase != Phase.DECODE:
            if not self._arrivals:
                asyncio.get_running_loop().call_soon(self._prefill)
            self._arrivals += keys

    def _prefill(self):
        keys, self._arrivals = self._arrivals, []
        self._step([key for key in keys if key in self.streams], 1)

    def _step(self, keys, tokens):
        rows = []
        for key in keys:
            stream = self.streams[key]
            request, start, choice = stream.request, stream.position, key[1]
            params = request.sampling_params
            stream.position = min(start + tokens, params.max_new_tokens)
            seed = (params.seed or 0) + choice
            ids = [self._words.id(seed, position) for position in range(start, stream.position)]
            is_last = stream.position == params.max_new_tokens
            if is_last or stream.phase == Phase.PREFILL:
                del self.streams[key]
            rows.append((stream, choice, start, ids, is_last))
        self._send(rows)


class StubRank(_Source):
    """A `twinpool worker` of one rank, as `twinpool route` sees it."""

    def __init__(self, role, model, *source):
        super().__init__(*source)
        self.mailbox = Mailbox("127.0.0.1", SECRET.encode())
        self.url = None
        self._model = model
        self._peer = Peer(role.value, self.mailbox.address, "stub", (), 0, b"")
        self._claim = None
        self._peer_list = 0
        self._links = {}

    async def server_info(self, _):
        info = WorkerInfo(
            protocol=PROTOCOL_VERSION,
            incarnation=self._peer.incarnation,
            state=State.READY,
            secret_tag=secret_tag(SECRET.encode()),
            bootstrap=self.mailbox.address,
            router=self._claim and self._claim.incarnation,
            model=self._model,
            model_name=self._model,
            fingerprint=self._peer.fingerprint,
            context_length=CONTEXT_LENGTH,
            dp_size=1,
        )
        return web.json_response({"twinpool": msgspec.to_builtins(info)})

    def receive(self, message):
        match message:
            case Claim():
                self._claim = message
            case PeerList():
                self._peer_list = message.serial
                self._links |= {peer.incarnation: Link("stub") for peer in message.probe}
            case Abort():
                for choice in range(MAX_N) if message.choice is None else [message.choice]:
                    self.streams.pop((message.rid, choice), None)
            case Dispatch(request=request, phase=phase):
                self._add(request, len(request.output_ids) + (phase == Phase.DECODE), phase)

    async def beat_for_ever(self):
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if claim := self._claim:
                self.mailbox.send(claim.router, self._heartbeat(claim))

    def _heartbeat(self, claim):
        return Heartbeat(
            group=claim.group,
            dp_rank=0,
            role=claim.role,
            pid=os.getpid(),
            started=0.0,
            peer=self._peer,
            pages=PageCounts(PAGES, PAGES, 0, 0),
            page_tokens=16,
            max_streams=MAX_STREAMS,
            costs=COSTS,
            running=len(self.streams),
            waiting=0,
            step_seconds=0.0,
            peer_list=self._peer_list,
            rids=list({rid for rid, _ in self.streams}),
            links=self._links,
        )

    def _send(self, rows):
        events = []
        for stream, choice, start, ids, is_last in rows:
            request, is_decode = stream.request, stream.phase == Phase.DECODE
            if not choice and start == len(request.output_ids) + is_decode:
                handoff = HandoffReport(request.rid, "stub", len(request.input_ids), 0.0)
                events.append(handoff if is_decode else PromptReport(request.rid, 0))
            for position, id in enumerate(ids, start):
                events.append(TokenReport(request.rid, choice, position, Token(id)))
            if is_last:
                events[-1].finish = Finish.LENGTH
        self.mailbox.send(self._claim.router, StepOutput(self._peer.incarnation, events, 0, {}))


class StubEngine(_Source):
    """An engine of `smg`."""

    async def serve(self, handshake_address):
        with zmq.asyncio.Context() as context:
            context.setsockopt(zmq.LINGER, 0)
            handshake, inlet = context.socket(zmq.DEALER), context.socket(zmq.DEALER)
            handshake.identity = inlet.identity = bytes(2)
            handshake.connect(handshake_address)
            await handshake.send(encode({"status": "HELLO", "local": True, "headless": True}))
            addresses = decode(await handshake.recv())["addresses"]
            await handshake.send(encode({"status": "READY", "local": True, "headless": True}))
            inlet.connect(addresses["inputs"][0])
            await inlet.send(encode(self._registration()))
            self._outlet = context.socket(zmq.PUSH, socket_class=zmq.Socket)
            self._outlet.connect(addresses["outputs"][0])
            with handshake, inlet, self._outlet:
                while True:
                    kind, payload = await inlet.recv_multipart()
                    if kind == b"\x00":
                        self._add(decode(payload, type=WireRequest), 0)

    def _registration(self):
        sizes = {"max_model_len": CONTEXT_LENGTH, "num_gpu_blocks": PAGES, "prefix_granularity": 16}
        alone = {"world_size": 1, "data_parallel_size": 1}
        return sizes | alone | {"dtype": "float32", "vllm_version": "stub"}

    def _send(self, rows):
        batch = BatchTokenIDOutSlim()
        for stream, _, start, ids, is_last in rows:
            request = stream.request
            batch.rids.append(request.rid)
            batch.output_ids.append(ids)
            batch.finished_reasons.append("length" if is_last else "")
            batch.prompt_tokens.append(len(request.input_ids))
            batch.completion_tokens.append(start + len(ids))
        batch.cached_tokens = [0] * len(rows)
        batch.output_token_logprobs_val = batch.output_token_logprobs_idx = [[]] * len(rows)
        self._outlet.send(encode(batch))


@contextlib.asynccontextmanager
async def _running(*coroutines):
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@contextlib.asynccontextmanager
async def stub_ranks(model, words, step_seconds, step_tokens=1):
    """Yields a prefill worker and a decode worker."""
    ranks = [StubRank(role, model, words, step_seconds, step_tokens) for role in Role]
    async with contextlib.AsyncExitStack() as stack:
        for rank in ranks:
            stack.callback(rank.mailbox.close)
            app = web.Application()
            app.router.add_get("/server_info", rank.server_info)
            runner = web.AppRunner(app, access_log=None)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            rank.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            loops = rank.mailbox.deliver(rank.receive), rank.beat_for_ever(), rank.step_for_ever()
            await stack.enter_async_context(_running(*loops))
        yield ranks


@contextlib.asynccontextmanager
async def stub_engine(handshake_address, words, step_seconds):
    engine = StubEngine(words, step_seconds, 1)
    async with _running(engine.serve(handshake_address), engine.step_for_ever()):
        yield
