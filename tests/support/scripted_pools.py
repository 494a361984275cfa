"""The real HTTP front endpoint over pools that say what a test tells them to."""

import asyncio
import http.client
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import openai
import uvloop
from aiohttp import web

from engine_core.config.model import ModelConfig
from engine_core.loading.model_files import fetch_model
from orchestrator.api.core.service import Service
from orchestrator.api.http.access import Access
from orchestrator.api.http.monitoring import observe
from orchestrator.api.http_app import build_app
from orchestrator.router.contract import Route
from orchestrator.text.tokenizer import Tokenizer
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Finish, PromptReport, Token

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 2
CACHED_TOKENS = 1


@cache
def model_folder():
    return fetch_model(MODEL)


@cache
def model_tokenizer():
    return Tokenizer(model_folder())


def ids_of(text, tokenizer=None):
    return asyncio.run((tokenizer or model_tokenizer()).encode(text, add_special_tokens=False))


def logprob_of(token_id):
    return -(token_id % 16 + 1) / 8


def scripted_token(request, token_id):
    token = Token(token_id)
    if request.return_logprob:
        token.logprob = logprob_of(token_id)
        others = range(token_id, token_id + request.top_logprobs_num)
        token.top = [(other, token.logprob - rank) for rank, other in enumerate(others)] or None
        token.probed = [logprob_of(probe) for probe in request.token_ids_logprob or ()] or None
    if request.return_hidden_states:
        token.hidden = [float(token_id)]
    return token


@dataclass
class Script:
    """Choice i says `replies[i]`, or the last of them, then EOS. `ignore_eos` repeats it."""

    replies: list[list[int]]
    pause_after: int | None = None  # tokens, after which nothing more comes
    error: RequestError | None = None  # comes in place of the pause
    step_tokens: int = 1  # that come in one turn of the loop


@dataclass
class ScriptedHandle:
    request: object
    listener: object
    script: Script
    running: set[int]
    cancelled: bool = False
    stopped: list[int] = field(default_factory=list)

    def stop(self, choice):
        self.stopped.append(choice)
        self.running.discard(choice)

    def cancel(self):
        self.cancelled = True
        self.running.clear()

    def route(self, choice):
        rank = self.request.data_parallel_rank or 0
        return Route(bootstrap_room=str(2**62 + choice), decode_dp_rank=rank)

    def step(self, position=0):
        if position == self.script.pause_after:
            if self.script.error and self.running:
                self.running.clear()
                self.listener.on_error(self.script.error)
            return
        if position == 0 and self.running:
            self.listener.on_prompt(self._prompt_report())
        for choice in sorted(self.running):
            if choice in self.running:
                token, finish = self._next(choice, position)
                if finish:
                    self.running.discard(choice)
                self.listener.on_token(choice, token, finish)
        if self.running and (position + 1) % self.script.step_tokens:
            self.step(position + 1)
        elif self.running:
            asyncio.get_running_loop().call_soon(self.step, position + 1)

    def _prompt_report(self):
        request, report = self.request, PromptReport("replaced", CACHED_TOKENS)
        if request.logprob_start_len >= 0:
            first, *rest = request.input_ids[request.logprob_start_len :]
            report.scored = [Token(first), *(scripted_token(request, id) for id in rest)]
        if request.return_hidden_states:
            report.hidden = [[float(id)] for id in request.input_ids]
        return report

    def _next(self, choice, position):
        params, replies = self.request.sampling_params, self.script.replies
        if params.max_new_tokens == 0:
            return None, Finish.LENGTH
        reply = replies[min(choice, len(replies) - 1)]
        ended = position == len(reply) and not params.ignore_eos
        token = scripted_token(self.request, EOS if ended else reply[position % len(reply)])
        if ended or token.id in (params.stop_token_ids or ()):
            return token, Finish.STOP
        return token, Finish.LENGTH if position + 1 == params.max_new_tokens else None


class ScriptedPools:
    RANKS = 2

    def __init__(self):
        self.reset()

    def reset(self):
        self.context_length = 8192
        self.ready = True
        self.capacity = None  # how many more submissions succeed
        self.script = Script([ids_of("Hello there, world")])
        self.handles = []
        self.flushes = 0

    @property
    def last(self):
        return self.handles[-1].request

    def check(self, request):
        if (request.data_parallel_rank or 0) >= self.RANKS:
            raise RequestError("data_parallel_rank is out of range.", "data_parallel_rank")

    def submit(self, request, listener):
        if self.capacity is not None and len(self.handles) >= self.capacity:
            raise RequestError("The queue is full.", status=429)
        choices = set(range(request.sampling_params.n))
        self.handles.append(ScriptedHandle(request, listener, self.script, choices))
        asyncio.get_running_loop().call_soon(self.handles[-1].step)
        return self.handles[-1]

    def workers(self):
        return [{"id": "decode-0", "dp_rank": rank} for rank in range(self.RANKS)]

    def rooms(self):
        return []

    async def flush_cache(self):
        self.flushes += 1


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        *events, done, rest = self.body.split(b"\n\n")
        assert (done, rest) == (b"data: [DONE]", b"")
        return [json.loads(event.removeprefix(b"data: ")) for event in events]


class HttpEndpoint:
    def __init__(self, service, port, api_key):
        self.service = service
        self.pools = service.pools
        self.port = port
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=api_key or "none", max_retries=0
        )

    def say(self, *texts, **options):
        """Scripts the replies, as text or as token ids."""
        tokenizer = self.service.tokenizer
        replies = [ids_of(text, tokenizer) if isinstance(text, str) else text for text in texts]
        self.pools.script = Script(replies, **options)

    def send(self, path, body=None, headers=None):
        """Returns the connection with the response unread. There is no content type."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None):
        connection = self.send(path, body, headers)
        try:
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            connection.close()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def scripted_service(folder=None):
    folder = folder or model_folder()
    return Service(ScriptedPools(), folder, ModelConfig.load(folder), MODEL)


@contextmanager
def http_endpoint(
    service, api_key=None, admin_key=None, loopback_only=True, monitor=None, origins=()
):
    """Serves on a free loopback port, from a loop on its own thread."""
    keys = (api_key,) if isinstance(api_key, str) else api_key or ()
    app = build_app(service, Access(keys, admin_key, loopback_only, origins))
    if monitor:
        observe(app, monitor, service.pools.workers)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    loop = uvloop.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    endpoint = HttpEndpoint(service, runner.addresses[0][1], keys[0] if keys else None)
    try:
        yield endpoint
    finally:
        endpoint.client.close()
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
