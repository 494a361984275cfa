"""Runs the two legs of a request on SGLang's workers. Both are sent at once, and meet in a room."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.backends.proxy.fan_out import batch_size
from orchestrator.backends.proxy.handoff import unstreamed
from orchestrator.backends.proxy.shapes import details, results
from orchestrator.backends.proxy.upstream import Json, Receive, Refused, Upstream, together
from orchestrator.backends.proxy.worker import HttpWorker
from orchestrator.router.attempts import mint_room
from orchestrator.router.contract import Route
from orchestrator.router.policy.pins import Pins
from wire_protocol.rooms import DEFAULT_BOOTSTRAP_PORT

_RANDOM = secrets.SystemRandom()


@dataclass(frozen=True)
class Legs:
    """If `prefill` is `decode`, that worker has no mode, and runs the request whole."""

    upstream: Upstream
    prefill: HttpWorker
    decode: HttpWorker
    dp_ranks: Pins
    route: Route  # This is given the room.

    async def run(
        self,
        body: Json,
        on_prefilled: Callable[[Any], None],
        receive: Receive,
        in_order: bool,
    ) -> None:
        """With `in_order`, decode's answers wait for prefill's. Otherwise that may never come."""
        prefilled = asyncio.Event()

        async def run_prefill() -> None:
            leg = unstreamed(body) | {"routed_dp_rank": self.dp_ranks.prefill}
            answer = await self.upstream.fetch(self.prefill, leg)
            if reason := abort_reason(answer):
                raise Refused(self.prefill, {"error": reason}, reason.get("status_code"))
            on_prefilled(answer)
            prefilled.set()

        async def check(answer: Any) -> None:
            reason = abort_reason(answer)
            if reason and reason.get("status_code"):
                raise Refused(self.decode, {"error": reason}, reason["status_code"])
            if prefilling and in_order and not reason:
                await prefilled.wait()
            await receive(answer)

        # A decode worker never hears that prefill has refused, so either failure ends both legs.
        async with together() as legs:
            prefilling = None
            if self.prefill is not self.decode:
                body = body | self._bootstrap_fields(body)
                prefilling = legs.create_task(run_prefill())
            leg = body | {"routed_dp_rank": self.dp_ranks.decode}
            await self.upstream.relay(self.decode, leg, check)
            if prefilling:
                prefilling.cancel()

    def _bootstrap_fields(self, body: Json) -> Json:
        """Names the prefill rank by a field and by the room, as a worker may go by either."""
        info, dp_rank, route = self.prefill.info, self.dp_ranks.prefill, self.route
        assert info and dp_rank is not None
        host = self.prefill.listed.host
        port = info.server_info.disaggregation_bootstrap_port or DEFAULT_BOOTSTRAP_PORT
        size = batch_size(self.upstream.path, body)
        rooms = [mint_room(_RANDOM, info.dp_size, dp_rank) for _ in range(size or 1)]
        route.bootstrap_host, route.bootstrap_port, route.bootstrap_room = host, port, str(rooms[0])
        return {
            "bootstrap_host": [host] * size if size else host,
            "bootstrap_port": [port] * size if size else port,
            "bootstrap_room": rooms if size else rooms[0],
            "disagg_prefill_dp_rank": dp_rank,
        }


def abort_reason(answer: Any) -> Json | None:
    """Finds an abort in an answer, as SGLang can abort a request and still answer 200."""
    for result in results(answer):
        reason = details(result).get("finish_reason")
        if isinstance(reason, dict) and reason.get("type") == "abort":
            return reason
        if reason == "abort":
            return {"type": "abort"}
    return None
