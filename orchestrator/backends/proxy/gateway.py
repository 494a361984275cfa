"""Passes a client's request through a pair of another engine's workers, as JSON."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from orchestrator import tenants
from orchestrator.api.core.fields import Fields
from orchestrator.api.errors import spelled_as
from orchestrator.api.http.audiences import Audience, add_routes
from orchestrator.api.http.body import read_body, read_object
from orchestrator.api.http.responses import encode, json_response
from orchestrator.api.http.routing_fields import take_rank
from orchestrator.backends.proxy.channel import HttpChannel
from orchestrator.backends.proxy.fan_out import Part, batch_size, split
from orchestrator.backends.proxy.handoff import HandoffProtocol, HttpHandoff, prefixed
from orchestrator.backends.proxy.reply import ClientLeft, JoinedReply
from orchestrator.backends.proxy.upstream import Json, Refused, Unreachable, Upstream, together
from orchestrator.backends.proxy.worker import HttpWorker
from orchestrator.observability.record import Outcome
from orchestrator.router.contract import Route
from orchestrator.router.pass_through import Reservation, reserve
from orchestrator.router.policy.pins import Pins
from orchestrator.router.router import Router
from wire_protocol.errors import RequestError
from wire_protocol.request import BOOTSTRAP_FIELDS

MAX_ATTEMPTS = 3

# A client's own values for these would choose which host a worker dials.
_PLACING = (
    *BOOTSTRAP_FIELDS,
    *("kv_transfer_params", "ec_transfer_params", "encoder_urls"),
    *("data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank"),
)
# These fields decide a prompt's KV, in this order.
_PROMPT_KEYS = ("model", "cache_salt", "tools", "messages", "prompt", "text", "input_ids")


@dataclass
class Gateway:
    protocol: HandoffProtocol
    router: Router
    channel: HttpChannel
    session: aiohttp.ClientSession
    paths: Sequence[str]  # The engine generates on these routes.
    models: list[Json]
    open_parts: dict[Part, str] = field(default_factory=dict)  # Each maps to its tenant's name.

    @property
    def workers(self) -> Mapping[str, HttpWorker]:
        return self.channel.workers

    def post_handlers(self) -> dict[str, Handler]:
        tokenizing = dict.fromkeys(("/tokenize", "/detokenize"), self._ask_any_worker)
        return {**dict.fromkeys(self.paths, self.generate), **tokenizing}

    def add_routes(self, app: web.Application) -> None:
        posts = (web.post(path, handler) for path, handler in self.post_handlers().items())
        add_routes(app, Audience.TENANTS, [web.get("/v1/models", self.list_models), *posts])

    async def list_models(self, _: web.Request) -> web.Response:
        return json_response({"object": "list", "data": self.models})

    async def generate(self, http: web.Request) -> web.StreamResponse:
        given, protocol, tenant = await read_object(http), self.protocol, tenants.current()
        Fields(given).take("stream", bool)
        protocol.check_body(given)
        pins = self._pins(Fields(given), http)
        body = {key: value for key, value in given.items() if key not in _PLACING}
        if tenant.among > 1:
            body.pop("priority", None)  # The engine would obey it across keys.
            body |= protocol.tenant_fields(Fields(dict(body)), tenant.name)
        if epoch := self.channel.salts.epoch:
            body["cache_salt"] = prefixed(epoch, Fields(body).take("cache_salt", str | list[str]))
        size = len(await read_body(http))
        parts = split(http.path, body, size, by_prompt=not protocol.hands_off_batches)
        choices = parts[0].samples * (batch_size(http.path, body) or 1)
        if protocol.runs_whole(body):
            parts = [Part(body)]

        monitor = self.router.monitor
        with self.router.passing_through(tenant.name, len(parts)):
            record = monitor.open(choices=choices)
            record.tenant = tenant.name
            self.open_parts |= dict.fromkeys(parts, tenant.name)
            try:
                return await self._answer(http, parts, pins, JoinedReply(http, parts, record))
            except ClientLeft:
                return web.Response(status=408)  # Nobody reads it.
            except Exception:
                monitor.close(record, Outcome.FAILED)
                raise
            finally:
                for part in parts:
                    del self.open_parts[part]
                monitor.close(record, Outcome.CANCELLED)

    async def broadcast(self, http: web.Request, body: Json) -> None:
        """Posts `body` to the request's own path, on every worker that is up."""
        async with together() as calls:
            for worker in self.workers.values():
                if worker.is_healthy:
                    calls.create_task(Upstream.of(self.session, http).send(worker, body))

    async def _ask_any_worker(self, http: web.Request) -> web.Response:
        body, upstream = await read_object(http), Upstream.of(self.session, http)
        for rank in self.router.fleet.pool(None, None):
            return json_response(await upstream.fetch(self.workers[rank.group.id], body))
        raise RequestError("no worker is up to take this request", status=503)

    async def _answer(
        self, http: web.Request, parts: list[Part], pins: Pins, reply: JoinedReply
    ) -> web.StreamResponse:
        monitor, targets = self.router.monitor, self.router.fleet.targets
        upstream = Upstream.of(self.session, http)
        try:
            async with asyncio.timeout(targets.timeout), together() as group:
                for part in parts:
                    group.create_task(self._run(upstream, part, pins, reply))
        except TimeoutError:
            failure = targets.timeout_error()
        except RequestError as error:
            failure = error
        else:
            monitor.metrics.output_tokens.inc(reply.untimed_tokens)
            monitor.close(reply.record, Outcome.COMPLETED)
            return await reply.finish()
        monitor.close(reply.record, failure)
        return await reply.fail(failure)

    async def _run(self, upstream: Upstream, part: Part, pins: Pins, reply: JoinedReply) -> None:
        """Runs one part. A lost worker costs the client nothing if it has seen none of the part."""
        prompt = encode([part.body.get(key) for key in _PROMPT_KEYS])
        whole, record = self.protocol.runs_whole(part.body), reply.record
        placed_by = pins if self.protocol.reports_dp_size else Pins(None, None)
        for attempt in range(1, MAX_ATTEMPTS + 1):
            now = time.monotonic()
            try:
                with reserve(self.router.lifecycle.placer, prompt, placed_by, whole, now) as ranks:
                    record.dispatched = record.dispatched or now
                    record.place(ranks.prefill.name, ranks.decode.name)
                    handoff = self._handoff(upstream, part, pins, ranks, reply)
                    handoff.route.attempts = attempt
                    await self.protocol.hand_off(handoff)
                    return
            except Unreachable:
                if attempt == MAX_ATTEMPTS or part in reply.begun:
                    raise
                record.recoveries += 1

    def _handoff(
        self, upstream: Upstream, part: Part, pins: Pins, ranks: Reservation, reply: JoinedReply
    ) -> HttpHandoff:
        if self.protocol.reports_dp_size:
            pins = Pins(ranks.prefill.dp_rank, ranks.decode.dp_rank)
        prefill, decode = (self.workers[rank.group.id] for rank in (ranks.prefill, ranks.decode))
        route = Route(
            prefill_worker=prefill.listed.id,
            prefill_dp_rank=pins.prefill,
            decode_worker=decode.listed.id,
            decode_dp_rank=pins.decode,
        )

        def on_prefilled(answer: Json) -> None:
            ranks.end_prefill()
            reply.on_prefilled(part, answer)

        receive = partial(reply.receive, part, route=route)
        return HttpHandoff(upstream, part.body, prefill, decode, pins, route, on_prefilled, receive)

    def _pins(self, body: Fields, http: web.Request) -> Pins:
        spelling: dict[str, str] = {}
        decode = take_rank(body, http, spelling)
        pins = Pins(body.take("disagg_prefill_dp_rank", int), decode)
        if self.protocol.reports_dp_size:
            with spelled_as(spelling):
                pins.check(self.router.fleet, hands_off=True)
        return pins


@web.middleware
async def relay_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refused as refused:
        return json_response(refused.body, refused.status)
