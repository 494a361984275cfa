"""Runs a client's request on a pair of the other engine's workers."""

import asyncio
import contextlib
import time
from functools import partial

import aiohttp
from aiohttp import web

from orchestrator import tenants
from orchestrator.api.core.fields import Fields
from orchestrator.api.errors import invalid
from orchestrator.api.http.body import read_body, read_object
from orchestrator.api.http.responses import encode
from orchestrator.api.http.routing_fields import take_rank
from orchestrator.backends import sglang, vllm
from orchestrator.backends.discovery import Engine
from orchestrator.backends.proxy import tenancy
from orchestrator.backends.proxy.fan_out import Part, batch_size, split
from orchestrator.backends.proxy.fleet import Fleet, Prompt
from orchestrator.backends.proxy.handoff import Handoff, Pins
from orchestrator.backends.proxy.reply import ClientLeft, Reply
from orchestrator.backends.proxy.upstream import Json, Unreachable, Upstream, together
from orchestrator.observability import request_ids
from orchestrator.observability.monitor import Monitor
from orchestrator.observability.record import Outcome, RequestRecord
from orchestrator.router.contract import Route
from orchestrator.router.policy.targets import Targets
from orchestrator.router.router import MAX_OPEN_REQUESTS
from wire_protocol.errors import RequestError
from wire_protocol.ranks import Role
from wire_protocol.request import BOOTSTRAP_FIELDS

MAX_ATTEMPTS = 3

# A client's own values would choose which host a worker dials.
_PLACING = (
    *BOOTSTRAP_FIELDS,
    *("kv_transfer_params", "data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank"),
)
# What decides a prompt's KV, in the order that it does.
_PROMPT_KEYS = ("model", "cache_salt", "tools", "messages", "prompt", "text", "input_ids")
_FORWARDED_HEADERS = ("traceparent", "tracestate", "X-Correlation-Id")


class Gateway:
    def __init__(
        self, fleet: Fleet, session: aiohttp.ClientSession, monitor: Monitor, timeout: float | None
    ) -> None:
        self.fleet = fleet
        self.is_sglang = fleet.model.engine is Engine.SGLANG
        self.closing = False
        self.open_parts: dict[Part, str] = {}  # to the name of its tenant
        self._session = session
        self._monitor = monitor
        self._timeout = timeout

    def upstream(self, http: web.Request) -> Upstream:
        headers = {name: http.headers[name] for name in _FORWARDED_HEADERS if name in http.headers}
        headers = {name: value for name, value in headers.items() if value.isascii()}
        return Upstream(
            self._session, http.path, headers | {request_ids.HEADER: request_ids.log_name()}
        )

    def parts_of(self, tenant: tenants.Tenant) -> list[Part]:
        return [part for part, owner in self.open_parts.items() if owner == tenant.name]

    async def generate(self, http: web.Request) -> web.StreamResponse:
        given = await read_object(http)
        Fields(given).take("stream", bool)
        pins = self._pins(Fields(given), http)
        body = {key: value for key, value in given.items() if key not in _PLACING}
        if (tenant := tenants.current()).among > 1:
            body = tenancy.as_tenant(body, tenant, self.is_sglang)
        parts = split(http.path, body, len(await read_body(http)), by_prompt=not self.is_sglang)
        choices = parts[0].samples * (batch_size(http.path, body) or 1)
        if self._runs_whole(body):
            parts = [Part(body)]
        if self.closing:
            raise self._monitor.refuse("the server is shutting down", 503, tenants.current().name)
        if tenants.is_over(
            MAX_OPEN_REQUESTS,
            len(self.open_parts) + len(parts),
            lambda: len(self.parts_of(tenant)) + len(parts),
            tenant.among,
        ):
            raise self._monitor.refuse(
                f"{MAX_OPEN_REQUESTS} requests are open already", 429, tenant.name
            )

        record = self._monitor.open(choices=choices)
        record.tenant = tenant.name
        reply = Reply(http, parts, record)
        self.open_parts |= dict.fromkeys(parts, tenant.name)
        try:
            return await self._answer(self.upstream(http), parts, pins, reply, record)
        except ClientLeft:
            return web.Response(status=408)  # which nobody reads
        except Exception:
            self._monitor.close(record, Outcome.FAILED)
            raise
        finally:
            for part in parts:
                del self.open_parts[part]
            self._monitor.close(record, Outcome.CANCELLED)

    async def _answer(
        self, upstream: Upstream, parts: list[Part], pins: Pins, reply: Reply, record: RequestRecord
    ) -> web.StreamResponse:
        try:
            async with asyncio.timeout(self._timeout), together() as group:
                for part in parts:
                    group.create_task(self._run(upstream, part, pins, reply, record))
        except TimeoutError:
            failure = Targets(timeout=self._timeout).timeout_error()
        except RequestError as error:
            failure = error
        else:
            self._monitor.metrics.output_tokens.inc(reply.untimed_tokens)
            self._monitor.close(record, Outcome.COMPLETED)
            return await reply.finish()
        self._monitor.close(record, failure)
        return await reply.fail(failure)

    async def _run(
        self, upstream: Upstream, part: Part, pins: Pins, reply: Reply, record: RequestRecord
    ) -> None:
        """A lost worker costs the client nothing, so long as it has seen none of this part."""
        prompt = Prompt(encode([part.body.get(key) for key in _PROMPT_KEYS]))
        for attempt in range(1, MAX_ATTEMPTS + 1):
            try:
                with contextlib.ExitStack() as leases:
                    handoff = self._place(upstream, part, pins, prompt, reply, leases)
                    handoff.route.attempts = attempt
                    record.dispatched = record.dispatched or time.monotonic()
                    record.place(handoff.prefill.name, handoff.decode.name)
                    await (sglang if self.is_sglang else vllm).hand_off(handoff)
                    return
            except Unreachable:
                if attempt == MAX_ATTEMPTS or part in reply.begun:
                    raise
                record.recoveries += 1

    def _place(
        self,
        upstream: Upstream,
        part: Part,
        pins: Pins,
        prompt: Prompt,
        reply: Reply,
        leases: contextlib.ExitStack,
    ) -> Handoff:
        ranks = pins if self.is_sglang else Pins()  # vLLM does not say how many ranks it has
        prefill = decode = self.fleet.place_decode(prompt, ranks.decode)
        leases.callback(decode.end)
        if not self._runs_whole(part.body):
            prefill = self.fleet.place_prefill(prompt, ranks.prefill)
            leases.callback(prefill.end)
        route = Route(
            prefill_worker=prefill.rank.worker.listed.id,
            prefill_dp_rank=prefill.rank.dp_rank if self.is_sglang else pins.prefill,
            decode_worker=decode.rank.worker.listed.id,
            decode_dp_rank=decode.rank.dp_rank if self.is_sglang else pins.decode,
        )

        def on_prefilled(answer: Json) -> None:
            prefill.end()
            reply.on_prefilled(part, answer)

        receive = partial(reply.receive, part, route=route)
        return Handoff(
            upstream, part.body, pins, prefill.rank, decode.rank, route, on_prefilled, receive
        )

    def _runs_whole(self, body: Json) -> bool:
        return not self.is_sglang and vllm.runs_whole(body)

    def _pins(self, body: Fields, http: web.Request) -> Pins:
        spelling: dict[str, str] = {}
        decode = take_rank(body, http, spelling)
        prefill = body.take("disagg_prefill_dp_rank", int)
        if not self.is_sglang:
            return Pins(prefill, decode)
        for name, pin, role in (
            (spelling["data_parallel_rank"], decode, Role.DECODE),
            ("disagg_prefill_dp_rank", prefill, Role.PREFILL),
        ):
            if pin is not None and not 0 <= pin < (size := self.fleet.dp_size(role)):
                raise invalid(name, f"must be from 0 to {size - 1}, not {pin}")
        if prefill is None and decode is not None:
            prefill = decode % self.fleet.dp_size(Role.PREFILL)
        return Pins(prefill, decode)
