"""The SGLang backend. A worker's `--disaggregation-mode` fixes the one phase that it can run."""

import contextlib
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from orchestrator import tenants
from orchestrator.api.core.fields import Fields
from orchestrator.api.http.audiences import Audience, add_routes
from orchestrator.api.http.body import read_fields, read_object
from orchestrator.api.http.responses import json_response
from orchestrator.backends.base import ListedWorker, UnfitWorker
from orchestrator.backends.proxy.backend import HttpBackend
from orchestrator.backends.proxy.fan_out import GENERATE
from orchestrator.backends.proxy.handoff import HttpHandoff, prefixed
from orchestrator.backends.proxy.upstream import Json
from orchestrator.backends.proxy.worker import HttpWorkerInfo, RankStats
from orchestrator.backends.sglang import generate
from orchestrator.backends.sglang.legs import Legs
from orchestrator.backends.sglang.prompt_scores import PromptScores
from orchestrator.backends.sglang.server_info import NO_MODE, ServerInfo, parse_loads
from orchestrator.backends.tokens.protocol import TokenCall, set_fields
from orchestrator.observability import request_ids
from orchestrator.router.contract import Route
from orchestrator.router.router import Router
from wire_protocol.ranks import Role
from wire_protocol.request import TokenizedGenerateReqInput

ABORT = "/abort_request"


class _Stopped(Exception):
    """The sample has ended, at a token that SGLang would go on past."""


class SglangBackend(HttpBackend):
    name, owners = "SGLang", ("sglang",)
    flush_path = "/flush_cache"
    passed_paths = (*HttpBackend.passed_paths, GENERATE)
    foreign_fields = generate.FOREIGN_FIELDS
    reports_dp_size = hands_off_batches = True

    @property
    def does_both_phases(self) -> bool:
        """Only a worker with no mode can, and it cannot hand off. So all do or none does."""
        return Role.PREFILL not in self.roles or self.settings.disaggregate == "never"

    async def identify(self, worker: ListedWorker) -> HttpWorkerInfo | None:
        if not (info := await super().identify(worker)):
            return None
        given = await self.ask_object(worker, "/server_info")
        given = given or await self.ask_object(worker, "/get_server_info")
        info = msgspec.convert(given, ServerInfo).added_to(info)
        stats = await self.read_stats(worker)
        return info._replace(stats=stats if len(stats) == info.dp_size else ())

    async def read_stats(self, worker: ListedWorker) -> list[RankStats]:
        return parse_loads(await self.ask(worker, "/v1/loads?include=core"))

    def check(self, worker: ListedWorker, info: HttpWorkerInfo) -> bool:
        mode = info.server_info.disaggregation_mode
        if self.does_both_phases and mode not in (None, NO_MODE):
            raise UnfitWorker(
                f"{worker.url} was started with --disaggregation-mode, so it cannot do both "
                "phases. Give --prefill, and leave out --disaggregate never."
            )
        if not self.does_both_phases and mode not in (None, worker.role):
            raise UnfitWorker(
                f"{worker.url} was not started with --disaggregation-mode {worker.role}."
            )
        return super().check(worker, info)

    def check_request(self, request: TokenizedGenerateReqInput) -> None:
        infos = (worker.info for worker in self.channel.workers.values())
        generate.check_request(request, [info.server_info for info in infos if info])

    def obstacle_to_continuing(self, request: TokenizedGenerateReqInput) -> str | None:
        """SGLang's repetition penalty counts only the output."""
        own = set_fields(request, ["repetition_penalty"])
        return super().obstacle_to_continuing(request) or next(iter(own), None)

    async def generate(self, call: TokenCall) -> None:
        reader, body = generate.TokenReader(call), generate.generate_body(call.request)

        async def receive(event: Json) -> None:
            reader.receive(event)
            if reader.is_finished and not event["meta_info"].get("finish_reason"):
                raise _Stopped

        legs = Legs(call.upstream.at(GENERATE), call.prefill, call.decode, call.dp_ranks, Route())
        with contextlib.suppress(_Stopped):
            await legs.run(body, reader.on_prefilled, receive, in_order=reader.scores_prompt)

    async def hand_off(self, handoff: HttpHandoff) -> None:
        scores = PromptScores(handoff)

        def on_prefilled(answer: Any) -> None:
            scores.on_prefilled(answer)
            handoff.on_prefilled(answer)

        async def receive(answer: Any) -> None:
            scores.merge_into(answer)
            await handoff.receive(answer)

        workers = handoff.prefill, handoff.decode
        legs = Legs(handoff.upstream, *workers, handoff.dp_ranks, handoff.route)
        await legs.run(handoff.body, on_prefilled, receive, in_order=scores.wanted)

    def tenant_fields(self, body: Fields, tenant: str) -> Json:
        fields = {
            key: body.take(key, str | list[str]) for key in ("cache_salt", "extra_key", "rid")
        }
        fields["rid"] = fields["rid"] or request_ids.mint()
        return {key: prefixed(tenant, value) for key, value in fields.items()}

    def add_routes(self, app: web.Application, router: Router) -> None:
        super().add_routes(app, router)
        add_routes(app, Audience.TENANTS, [web.post(ABORT, self._abort)])

    def add_fallback(self, app: web.Application, router: Router) -> None:
        super().add_fallback(app, router)

        @web.middleware
        async def abort_passed(request: web.Request, handler: Handler) -> web.StreamResponse:
            """The router aborts its own first, or it would continue those that the engine ends."""
            response = await handler(request)
            if request.path == ABORT and response.status == 200 and self.gateway.open_parts:
                await self._abort(request)
            return response

        app.middlewares.append(abort_passed)

    async def _abort(self, http: web.Request) -> web.Response:
        tenant = tenants.current()
        if tenant.among == 1 or tenant.is_admin:
            await self.gateway.broadcast(http, await read_object(http) if http.body_exists else {})
            return json_response({"status": "sent"})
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
