"""The vLLM backend. Prefill answers first, and says where decode can pull the KV from."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec

from orchestrator.api.core.fields import Fields
from orchestrator.api.errors import invalid
from orchestrator.backends.base import ASK_SECONDS, Connection, ListedWorker
from orchestrator.backends.proxy.backend import HttpBackend
from orchestrator.backends.proxy.fan_out import COMPLETIONS
from orchestrator.backends.proxy.handoff import HttpHandoff, prefixed, scores_echo, unstreamed
from orchestrator.backends.proxy.shapes import results
from orchestrator.backends.proxy.upstream import Json, Receive, Upstream
from orchestrator.backends.proxy.worker import HttpWorker, HttpWorkerInfo, RankStats
from orchestrator.backends.tokens.protocol import TokenCall
from orchestrator.backends.vllm import completions
from orchestrator.backends.vllm.stats import VllmStats, parse_stats
from orchestrator.observability import request_ids
from orchestrator.router.policy.pins import Pins
from wire_protocol.config.settings import RouteSettings
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Finish, Token
from wire_protocol.ranks import Role
from wire_protocol.request import TokenizedGenerateReqInput

_HOLD_FOR_DECODE = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}
# A decode worker that refuses a request tells the prefill worker to free that request's KV.
_TO_BE_REFUSED = {"prompt": [0], "max_tokens": 2**31 - 1}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


class _EventSource(msgspec.Struct):
    endpoint: str


class VllmBackend(HttpBackend):
    name, owners = "vLLM", ("vllm", "vllm-frontend-rs")
    flush_path = "/reset_prefix_cache"  # It exists only under VLLM_SERVER_DEV_MODE.
    foreign_fields = completions.FOREIGN_FIELDS
    reports_dp_size = hands_off_batches = False

    def __init__(
        self, settings: RouteSettings, session: aiohttp.ClientSession, roles: set[Role]
    ) -> None:
        super().__init__(settings, session, roles)
        self._releases: set[asyncio.Task[None]] = set()

    @property
    def does_both_phases(self) -> bool:
        return True

    async def identify(self, worker: ListedWorker) -> HttpWorkerInfo | None:
        if not (info := await super().identify(worker)):
            return None
        stats = await self._stats(worker)
        given = await self.ask_object(worker, "/kv_event_sources")
        sources = msgspec.convert(given, dict[int, _EventSource], str_keys=True)
        size = worker.dp_size or len(stats.ranks) or len(sources) or 1
        return info._replace(
            dp_size=size,
            block_tokens=stats.block_tokens,
            kv_events=[source.endpoint for _, source in sorted(sources.items())],
            stats=stats.ranks if len(stats.ranks) == size else (),
        )

    def connect(
        self, listed: list[ListedWorker], ready: dict[ListedWorker, HttpWorkerInfo]
    ) -> Connection:
        known = (worker.dp_size or info.stats or info.kv_events for worker, info in ready.items())
        self.reports_dp_size = all(known)
        return super().connect(listed, ready)

    async def read_stats(self, worker: ListedWorker) -> list[RankStats]:
        return (await self._stats(worker)).ranks

    async def hand_off(self, handoff: HttpHandoff) -> None:
        name = f"{handoff.upstream.request_id}-{secrets.token_hex(4)}"
        upstream = handoff.upstream.with_headers({request_ids.HEADER: name})
        workers = handoff.prefill, handoff.decode
        await self._run_legs(
            upstream, handoff.body, workers, handoff.dp_ranks, handoff.on_prefilled, handoff.receive
        )

    async def confirm_handoff(self, handoff: HttpHandoff, prefilled: Any) -> None:
        """A worker with no connector ignores `kv_transfer_params`, and reads the prompt itself."""
        advice = "Check its --kv-transfer-config."
        if not prefilled.get("kv_transfer_params"):
            raise RequestError(f"{handoff.prefill.listed.url} offers no KV. {advice}")
        with contextlib.suppress(ConnectionError):
            if (await self._stats(handoff.decode.listed)).pulled_tokens == 0:
                raise RequestError(f"{handoff.decode.listed.url} pulls no KV. {advice}")

    def tenant_fields(self, body: Fields, tenant: str) -> Json:
        fields = {"cache_salt": prefixed(tenant, body.take("cache_salt", str | list[str]))}
        if request_id := body.take("request_id", str):
            fields["request_id"] = prefixed(tenant, request_id)
        return fields

    def check_body(self, body: Json) -> None:
        """vLLM gives these to its connectors unchecked, and a bad one ends the engine."""
        extra = Fields(body.copy()).take("vllm_xargs", dict[str, Any]) or {}
        for name in extra.keys() & {"kv_transfer_params", "ec_transfer_params"}:
            raise invalid("vllm_xargs", f"cannot set {name}, which only the router may")

    def runs_whole(self, body: Json) -> bool:
        """A worker scores only a prompt that it prefilled. Beams and embeddings cannot be split."""
        is_scored = scores_echo(body) or body.get("prompt_logprobs") is not None
        return is_scored or bool(body.get("use_beam_search") or body.get("prompt_embeds"))

    def check_request(self, request: TokenizedGenerateReqInput) -> None:
        completions.check_request(request)

    async def generate(self, call: TokenCall) -> None:
        request, reader = call.request, _TokenReader(call)
        upstream = call.upstream.at(COMPLETIONS).with_headers(
            {request_ids.HEADER: str(request.rid)}
        )
        body = completions.completion_body(request) | _STREAMED | {"model": self.model_name}
        workers = call.prefill, call.decode
        await self._run_legs(
            upstream, body, workers, call.dp_ranks, reader.on_prefilled, reader.receive
        )
        reader.finish()

    async def _run_legs(
        self,
        upstream: Upstream,
        body: Json,
        workers: tuple[HttpWorker, HttpWorker],
        dp_ranks: Pins,
        on_prefilled: Callable[[Any], bool | None],
        receive: Receive,
    ) -> None:
        """`on_prefilled` returns True if the request has ended with the prefill worker's token."""
        (prefill, decode), offered = workers, None
        to_prefill, to_decode = (upstream.with_headers(_pin(rank)) for rank in dp_ranks)

        async def receive_pulled(answer: Any) -> None:
            nonlocal offered
            offered = None
            await receive(answer)

        try:
            if prefill is not decode:
                answer = await to_prefill.fetch(prefill, _prefill_leg(body))
                if offered := answer.get("kv_transfer_params"):
                    body = body | {"kv_transfer_params": offered}  # Its keys change with versions.
                if on_prefilled(answer):
                    return
            await to_decode.relay(decode, body, receive_pulled)
        finally:
            if offered:
                task = asyncio.create_task(self._release(offered, decode))
                self._releases.add(task)
                task.add_done_callback(self._releases.discard)

    async def _release(self, offered: Json, decode: HttpWorker) -> None:
        """Frees KV that no decode worker may have heard of. It would stay until its lease ended."""
        others = [w for w in self.channel.workers.values() if w.listed.role is Role.DECODE]
        body = _TO_BE_REFUSED | {"model": self.model_name, "kv_transfer_params": offered}
        for worker in dict.fromkeys([decode, *others]):
            try:
                if worker.is_healthy:
                    async with asyncio.timeout(ASK_SECONDS):
                        await Upstream(self.session, COMPLETIONS, {}).send(worker, body)
                    return
            except RequestError as error:
                if error.status < 500:
                    return
            except TimeoutError:
                pass

    async def _stats(self, worker: ListedWorker) -> VllmStats:
        return parse_stats(await self.ask(worker, "/metrics"))


class _TokenReader:
    """Hands a call's sink what the workers answer."""

    def __init__(self, call: TokenCall) -> None:
        self._request, self._sink = call.request, call.sink
        self._is_whole = call.prefill is call.decode
        self._is_prefilled = False
        self._last: tuple[list[Token], Finish] | None = None

    def on_prefilled(self, answer: Json) -> bool:
        self._is_prefilled = True
        self._sink.on_prefilled(completions.cached_tokens(answer))
        # For recurrent layers, and for some drafters, prefill stops short of the prompt's end.
        read = (answer.get("kv_transfer_params") or {}).get("remote_num_tokens")
        for choice in results(answer) if read == len(self._request.input_ids or ()) else ():
            tokens, finish = completions.read_choice(choice, self._request.top_logprobs_num)
            if self._request.sampling_params.max_new_tokens != 1 and finish is Finish.LENGTH:
                finish = None
            if len(tokens) == 1:
                return self._sink.on_first_token(tokens[0], finish)
        return False

    async def receive(self, event: Json) -> None:
        for choice in results(event):
            tokens, finish = completions.read_choice(choice, self._request.top_logprobs_num)
            if not self._is_prefilled:
                self._is_prefilled = True
                self._sink.on_prefilled(None)
            if finish and self._is_whole:  # The count of cached tokens comes in the next event.
                self._last = tokens, finish
            else:
                self._sink.on_tokens(tokens, finish)
        if self._last and event.get("usage"):
            if (cached := completions.cached_tokens(event)) is not None:
                self._sink.on_prefilled(cached)
            self.finish()

    def finish(self) -> None:
        if last := self._last:
            self._last = None
            self._sink.on_tokens(*last)


def _prefill_leg(body: Json) -> Json:
    leg = unstreamed(body) | {"max_tokens": 1, "kv_transfer_params": _HOLD_FOR_DECODE}
    if leg.pop("min_tokens", None):
        leg["min_tokens"] = 1
    if "max_completion_tokens" in leg:
        leg["max_completion_tokens"] = 1
    return leg


def _pin(rank: int | None) -> dict[str, str]:
    return {} if rank is None else {"X-Data-Parallel-Rank": str(rank)}
