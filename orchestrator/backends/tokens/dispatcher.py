"""Turns the router's `Dispatch`es and aborts into calls to another engine's workers."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import aiohttp

from orchestrator.backends.proxy.upstream import Refused, Upstream
from orchestrator.backends.proxy.worker import HttpWorker
from orchestrator.backends.tokens.cache import Salts
from orchestrator.backends.tokens.protocol import TokenCall, TokenProtocol, TokenSink
from orchestrator.backends.tokens.rank import EngineRank
from orchestrator.backends.tokens.sample import EngineAttempt, Sample
from orchestrator.router.policy.pins import Pins
from wire_protocol.dispatch import Dispatch, Phase
from wire_protocol.errors import RequestError
from wire_protocol.outputs import AnyEvent, Cause, Failed, Released
from wire_protocol.ranks import Abort
from wire_protocol.request import Address, TokenizedGenerateReqInput

log = logging.getLogger(__name__)

_BUSY = (429, 503)


class Dispatcher:
    def __init__(
        self,
        protocol: TokenProtocol,
        session: aiohttp.ClientSession,
        check_health: Callable[[HttpWorker], Awaitable[bool]],
        ranks: Mapping[Address, EngineRank],
        salts: Salts,
    ) -> None:
        self.protocol = protocol
        self._upstream = Upstream(session, "", {})
        self._check_health = check_health
        self._ranks = ranks
        self._salts = salts
        self._prefill_legs: dict[str, EngineRank] = {}  # The decode leg of each is sent next.
        self._running: dict[str, dict[int, asyncio.Task[None]]] = {}

    def dispatch(self, rank: EngineRank, dispatch: Dispatch, does_both_phases: bool) -> None:
        request, rid = dispatch.request, str(dispatch.request.rid)
        rank.rids.add(rid)
        if dispatch.phase is Phase.PREFILL:
            self._prefill_legs[rid] = rank
            return
        prefill, decode = self._prefill_legs.pop(rid, rank), rank
        if prefill is decode and not does_both_phases:  # It asks for one token.
            partners = (each for each in self._ranks.values() if each.can_pull(prefill))
            decode = min(partners, key=lambda each: each.load.streams, default=prefill)
        obstacle = self.protocol.obstacle_to_continuing(request)
        attempt = EngineAttempt(rid, request, prefill, decode, obstacle)
        tasks = self._running[rid] = {}
        for choice in range(request.sampling_params.n):
            tasks[choice] = asyncio.create_task(self._run(attempt, choice))
            tasks[choice].add_done_callback(partial(self._forget, attempt, choice))

    def abort(self, abort: Abort) -> None:
        if unpaired := self._prefill_legs.pop(abort.rid, None):  # Its decode rank had just gone.
            unpaired.rids.discard(abort.rid)
        for choice, task in self._running.get(abort.rid, {}).items():
            if abort.choice in (None, choice) and not task.cancelling():
                task.cancel()

    async def _run(self, attempt: EngineAttempt, choice: int) -> None:
        sample = Sample(attempt, choice, self._salts)
        try:
            await sample.run(self._generate)
        except RequestError as error:
            if not sample.is_finished:
                attempt.decode.report([await self._outcome(attempt, choice, error)])
        except Exception:
            log.exception("request %s could not be run", attempt.rid)
            attempt.decode.report([Failed(attempt.rid, "internal error", None, 500)])

    async def _generate(
        self,
        request: TokenizedGenerateReqInput,
        prefill: EngineRank,
        decode: EngineRank,
        sink: TokenSink,
    ) -> None:
        pins = Pins(prefill.dp_rank, decode.dp_rank)
        call = TokenCall(self._upstream, request, prefill.worker, decode.worker, pins, sink)
        await self.protocol.generate(call)

    async def _outcome(self, attempt: EngineAttempt, choice: int, error: RequestError) -> AnyEvent:
        is_refusal = isinstance(error, Refused) and (error.status < 500 or error.status in _BUSY)
        if error.status >= 500:
            # Otherwise the next attempts could all go to a worker that has just died.
            workers = {attempt.prefill.worker, attempt.decode.worker}
            is_refusal &= all(await asyncio.gather(*map(self._check_health, workers)))
        if is_refusal and isinstance(error, Refused):
            return Failed(attempt.rid, *error.reason, error.status)
        log.warning("request %s: %s", attempt.rid, error.message)
        return Released(attempt.rid, choice, Cause.HANDOFF_FAILED)

    def _forget(self, attempt: EngineAttempt, choice: int, _: object) -> None:
        tasks = self._running[attempt.rid]
        del tasks[choice]
        if not tasks:
            del self._running[attempt.rid]
            attempt.prefill.rids.discard(attempt.rid)
            attempt.decode.rids.discard(attempt.rid)
