"""The SGLang backend. Both legs are sent at once, and meet in a room."""

import secrets
from typing import Any

import msgspec
from aiohttp import web

from orchestrator import tenants
from orchestrator.api.core.fields import Fields
from orchestrator.api.http.audiences import Audience, add_routes
from orchestrator.api.http.body import read_fields, read_object
from orchestrator.api.http.responses import json_response
from orchestrator.backends.base import ListedWorker, UnfitWorker
from orchestrator.backends.proxy.backend import HttpBackend
from orchestrator.backends.proxy.fan_out import GENERATE, batch_size
from orchestrator.backends.proxy.handoff import HttpHandoff, prefixed, scores_echo, unstreamed
from orchestrator.backends.proxy.shapes import details, numbered, results
from orchestrator.backends.proxy.upstream import Json, Refused, together
from orchestrator.backends.proxy.worker import HttpWorkerInfo
from orchestrator.backends.tokens.protocol import TokenCall, unsupported
from orchestrator.observability import request_ids
from orchestrator.router.attempts import mint_room
from orchestrator.router.router import Router
from wire_protocol.config.settings import Count, Port
from wire_protocol.request import TokenizedGenerateReqInput
from wire_protocol.rooms import DEFAULT_BOOTSTRAP_PORT

_PROMPT_SCORES = ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs")
_RANDOM = secrets.SystemRandom()


class ServerInfo(msgspec.Struct, frozen=True):
    """The fields of SGLang's `/server_info` that the router reads."""

    dp_size: Count | None = None
    attn_dp_size: Count | None = None
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: Port | None = None
    incremental_streaming_output: bool | None = None


class SglangBackend(HttpBackend):
    name, owners = "SGLang", ("sglang",)
    flush_path = "/flush_cache"
    passed_paths = (*HttpBackend.passed_paths, GENERATE)
    reports_dp_size = hands_off_batches = True

    async def identify(self, worker: ListedWorker) -> HttpWorkerInfo | None:
        if not (info := await super().identify(worker)):
            return None
        given = await self.ask_object(worker, "/server_info")
        given = given or await self.ask_object(worker, "/get_server_info")
        own = msgspec.convert(given, ServerInfo)
        return info._replace(dp_size=(own.dp_size or 1) * (own.attn_dp_size or 1), server_info=own)

    def check(self, worker: ListedWorker, info: HttpWorkerInfo) -> bool:
        if info.server_info.disaggregation_mode not in (None, worker.role):
            raise UnfitWorker(
                f"{worker.url} was not started with --disaggregation-mode {worker.role}."
            )
        return super().check(worker, info)

    def add_routes(self, app: web.Application, router: Router) -> None:
        super().add_routes(app, router)
        add_routes(app, Audience.TENANTS, [web.post("/abort_request", self._abort)])

    def check_request(self, request: TokenizedGenerateReqInput) -> None:
        raise unsupported("input_ids")

    async def generate(self, call: TokenCall) -> None:
        raise unsupported("input_ids")

    async def take_tokens(self, template: str | None) -> str | None:
        return "SGLang's workers are not sent token ids."

    async def hand_off(self, handoff: HttpHandoff) -> None:
        upstream, prefill, decode = handoff.upstream, handoff.prefill, handoff.decode
        body = handoff.body | _bootstrap_fields(handoff)
        scores = _PromptScores(handoff)

        async def run_prefill() -> Any:
            leg = unstreamed(body) | {"routed_dp_rank": handoff.dp_ranks.prefill}
            answer = await upstream.fetch(prefill, leg)
            if reason := _abort_reason(answer):
                raise Refused(prefill, {"error": reason}, reason.get("status_code"))
            handoff.on_prefilled(answer)
            return answer

        async def receive(answer: Any) -> None:
            reason = _abort_reason(answer)
            if reason and reason.get("status_code"):
                raise Refused(decode, {"error": reason}, reason["status_code"])
            if scores.wanted and not reason:
                scores.merge(await prefilling, answer)
            await handoff.receive(answer)

        async with together() as legs:
            prefilling = legs.create_task(run_prefill())
            leg = body | {"routed_dp_rank": handoff.dp_ranks.decode}
            await upstream.relay(decode, leg, receive)
            prefilling.cancel()

    def tenant_fields(self, body: Fields, tenant: str) -> Json:
        fields = {
            key: body.take(key, str | list[str]) for key in ("cache_salt", "extra_key", "rid")
        }
        fields["rid"] = fields["rid"] or request_ids.mint()
        return {key: prefixed(tenant, value) for key, value in fields.items()}

    async def _abort(self, http: web.Request) -> web.Response:
        tenant = tenants.current()
        if tenant.among == 1 or tenant.is_admin:
            return await self._tell_every_worker(http)
        body, rids = await read_fields(http), set()
        if body.take("abort_all", bool):
            for part, owner in self.gateway.open_parts.items():
                if owner == tenant.name:
                    rid = part.body["rid"]
                    rids.update(rid if isinstance(rid, list) else [rid])
        else:  # The client may give the id that it chose, or the one that its reply showed.
            rids.add(
                prefixed(tenant.name, body.require("rid", str).removeprefix(f"{tenant.name}-"))
            )
        for rid in rids:
            await self.gateway.broadcast(http, {"rid": rid})
        return json_response({"status": "sent"})

    async def _tell_every_worker(self, http: web.Request) -> web.Response:
        await self.gateway.broadcast(http, await read_object(http) if http.body_exists else {})
        return json_response({"status": "sent"})


def _bootstrap_fields(handoff: HttpHandoff) -> Json:
    """Names the prefill rank by a field and by the room, as a worker may go by either."""
    info, dp_rank, route = handoff.prefill.info, handoff.dp_ranks.prefill, handoff.route
    assert info and dp_rank is not None
    host = handoff.prefill.listed.host
    port = info.server_info.disaggregation_bootstrap_port or DEFAULT_BOOTSTRAP_PORT
    size = batch_size(handoff.upstream.path, handoff.body)
    rooms = [mint_room(_RANDOM, info.dp_size, dp_rank) for _ in range(size or 1)]
    route.bootstrap_host, route.bootstrap_port, route.bootstrap_room = host, port, str(rooms[0])
    return {
        "bootstrap_host": [host] * size if size else host,
        "bootstrap_port": [port] * size if size else port,
        "bootstrap_room": rooms if size else rooms[0],
        "disagg_prefill_dp_rank": dp_rank,
    }


def _abort_reason(answer: Any) -> Json | None:
    """Finds an abort in an answer, as SGLang can abort a request and still answer 200."""
    for result in results(answer):
        reason = details(result).get("finish_reason")
        if isinstance(reason, dict) and reason.get("type") == "abort":
            return reason
        if reason == "abort":
            return {"type": "abort"}
    return None


class _PromptScores:
    """Merges the prompt's logprobs, which only the prefill worker has, into decode's answers."""

    def __init__(self, handoff: HttpHandoff) -> None:
        body, info = handoff.body, handoff.decode.info
        assert info
        self._is_native = handoff.upstream.path == GENERATE
        self.wanted = bool(body.get("return_logprob") if self._is_native else scores_echo(body))
        self._is_cumulative = self._is_native and not info.server_info.incremental_streaming_output
        self._generated = 0 if body.get("max_tokens") == 0 else 1  # These tokens come from prefill.
        self._sent: set[int] = set()

    def merge(self, prefilled: Any, answer: Any) -> None:
        sources = dict(numbered(prefilled))
        for index, result in numbered(answer):
            if index in sources and (self._is_cumulative or index not in self._sent):
                self._sent.add(index)
                holder = "meta_info" if self._is_native else "logprobs"
                target = result[holder] = result.get(holder) or {}
                for key, scores in self._of_prompt(sources[index].get(holder) or {}).items():
                    target[key] = scores + (target.get(key) or [])

    def _of_prompt(self, source: Json) -> dict[str, list[Any]]:
        lists = {key: value for key, value in source.items() if isinstance(value, list)}
        if self._is_native:
            return {key: lists[key] for key in _PROMPT_SCORES if key in lists}
        return {key: value[: len(value) - self._generated] for key, value in lists.items()}
