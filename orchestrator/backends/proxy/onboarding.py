"""Brings a healthy worker into service: measures it, follows its cache, and tries its handoffs."""

import asyncio
import logging
import secrets
from typing import Any
from weakref import WeakKeyDictionary

import aiohttp

from engine_core.runner.cost_model import FittedCostModel
from orchestrator.backends.proxy.channel import HttpChannel
from orchestrator.backends.proxy.fan_out import COMPLETIONS
from orchestrator.backends.proxy.handoff import HandoffProtocol, HttpHandoff
from orchestrator.backends.proxy.upstream import Refused, Upstream
from orchestrator.backends.proxy.worker import HttpWorker
from orchestrator.backends.tokens import kv_events
from orchestrator.backends.tokens.costs import calibrate
from orchestrator.backends.tokens.protocol import TokenCall, TokenProtocol, TokenSink
from orchestrator.backends.tokens.sample import TRANSPORT
from orchestrator.observability import request_ids
from orchestrator.router.contract import Route
from orchestrator.router.policy.pins import Pins
from orchestrator.router.router import Router
from wire_protocol.errors import RequestError
from wire_protocol.ranks import HEARTBEAT_SECONDS, Link, Role
from wire_protocol.request import TokenizedGenerateReqInput

log = logging.getLogger(__name__)

PROBE_SECONDS = 120.0  # The first handoff between two workers also connects them.
RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.5, 10.0
FAILURES_IN_A_ROW = 3  # This many are reported, and stop a start.


class Onboarding:
    def __init__(
        self,
        json: HandoffProtocol,
        tokens: TokenProtocol,
        channel: HttpChannel,
        session: aiohttp.ClientSession,
        model_name: str,
    ) -> None:
        self._json = json
        self._tokens = tokens
        self._channel = channel
        self._upstream = Upstream(session, COMPLETIONS, {})
        self._model_name = model_name
        self._models = WeakKeyDictionary[HttpWorker, FittedCostModel]()
        self._one_pair_at_a_time = asyncio.Lock()

    async def run(self, router: Router, worker: HttpWorker) -> None:
        """The caller cancels this when the worker goes down."""
        channel, takes_tokens = self._channel, self._channel.dispatcher is not None
        if takes_tokens and worker not in self._models:
            self._models[worker] = await self._measure(worker)
        if not worker.is_healthy or not worker.info:
            return
        channel.set_up(router.fleet, worker, self._models.get(worker))
        async with asyncio.TaskGroup() as tasks:
            endpoints = worker.info.kv_events if takes_tokens else ()
            for rank, endpoint in zip(channel.ranks_of(worker), endpoints, strict=False):
                address = kv_events.dialable(endpoint, worker.listed.host)
                tasks.create_task(kv_events.follow(address, rank.on_kv_events))
            linking: dict[HttpWorker, asyncio.Task[None]] = {}
            while worker.listed.role is Role.DECODE and router.lifecycle.placer.hands_off:
                linking = {source: task for source, task in linking.items() if not task.done()}
                for source in channel.workers.values():
                    if source not in linking and self._lacks_link(source, worker):
                        linking[source] = tasks.create_task(self._link(source, worker))
                await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _measure(self, worker: HttpWorker) -> FittedCostModel:
        failures = 0
        while True:
            try:
                if self._channel.traits.does_both_phases:
                    return await self._calibrate(worker, worker)
                async with self._one_pair_at_a_time:  # Two could share a partner.
                    for other in list(self._channel.workers.values()):
                        if other.is_healthy and other.listed.role is not worker.listed.role:
                            is_prefill = worker.listed.role is Role.PREFILL
                            pair = (worker, other) if is_prefill else (other, worker)
                            return await self._calibrate(*pair)
            except (RequestError, TimeoutError) as error:
                failures += 1
                if failures == FAILURES_IN_A_ROW:
                    problem = f"{worker.listed.url} fails a trial request: {_described(error)}"
                    self._channel.problem = problem
                    log.warning("%s", problem)
            await _back_off(failures)

    async def _calibrate(self, prefill: HttpWorker, decode: HttpWorker) -> FittedCostModel:
        async def generate(request: TokenizedGenerateReqInput, sink: TokenSink) -> None:
            call = TokenCall(self._upstream, request, prefill, decode, Pins(0, 0), sink)
            await self._tokens.generate(call)

        assert prefill.info and decode.info
        return await calibrate(
            generate, min(prefill.info.context_length, decode.info.context_length)
        )

    def _lacks_link(self, prefill: HttpWorker, decode: HttpWorker) -> bool:
        if prefill.listed.role is not Role.PREFILL:
            return False
        sources, receivers = map(self._channel.ranks_of, (prefill, decode))
        return bool(sources and receivers) and not receivers[0].can_pull(sources[0])

    async def _link(self, prefill: HttpWorker, decode: HttpWorker) -> None:
        """Until this succeeds, no request is handed off between the two."""
        failures = 0
        while self._lacks_link(prefill, decode):
            try:
                async with asyncio.timeout(PROBE_SECONDS):
                    await self._probe(prefill, decode)
            except (RequestError, TimeoutError) as error:
                failures += 1
                if failures == FAILURES_IN_A_ROW:
                    problem, names = _described(error), (decode.listed.id, prefill.listed.id)
                    log.warning("%s cannot read KV from %s: %s", *names, problem)
                    self._channel.link(prefill, decode, Link(None, problem))
                await _back_off(failures)
            else:
                self._channel.link(prefill, decode, Link(TRANSPORT))

    async def _probe(self, prefill: HttpWorker, decode: HttpWorker) -> None:
        """Hands off a prompt that no cache holds."""
        name, prefilled = f"probe-{secrets.token_hex(8)}", list[Any]()
        body = {"model": self._model_name, "prompt": name, "max_tokens": 2, "temperature": 0}

        async def ignore(_: Any) -> None:
            pass

        upstream = self._upstream.with_headers({request_ids.HEADER: name})
        handoff = HttpHandoff(
            upstream, body, prefill, decode, Pins(0, 0), Route(), prefilled.append, ignore
        )
        await self._json.hand_off(handoff)
        await self._json.confirm_handoff(handoff, prefilled[0] if prefilled else None)


async def _back_off(failures: int) -> None:
    await asyncio.sleep(min(RETRY_SECONDS * max(failures, 1), LONGEST_RETRY_SECONDS))


def _described(error: RequestError | TimeoutError) -> str:
    if isinstance(error, Refused):
        return f"{error.message}: {' '.join(error.reason[0].split())[:300]}"
    return error.message if isinstance(error, RequestError) else "there was no answer in time"
