"""Passes a request through to the engine if the dialects cannot answer it as the engine would."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from orchestrator.api.errors import invalid
from orchestrator.api.http.app_keys import SERVICE
from orchestrator.api.http.body import read_object
from orchestrator.backends.proxy.gateway import Gateway
from orchestrator.backends.proxy.tokenizer import WorkersModel
from wire_protocol.errors import RequestError

_ENGINE_MAY_ANSWER = (400, 404)
# The engine would refuse these too, but only once a prefill worker had read the prompt.
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "min_tokens")


def fall_back(gateway: Gateway, model: WorkersModel, foreign: Mapping[str, Any]) -> Middleware:
    """The dialects refuse whatever they do not know, so a refusal is the sign to ask the engine."""
    passing = gateway.post_handlers()

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "GET" and request.path == "/v1/models":  # It lists LoRA adapters too.
            return await gateway.list_models(request)
        if request.method != "POST" or request.path not in passing:
            return await handler(request)
        if not await _is_the_engines_chat(request, model):
            try:
                return await handler(request)
            except RequestError as error:
                # The client has seen none of a reply that could not be continued.
                if error.status == 502:
                    return await handler(request)
                is_final = error.status not in _ENGINE_MAY_ANSWER or error.field in _LENGTH_FIELDS
                # A session's history is in the router, so the engine would answer without it.
                if is_final or (await read_object(request)).get("session_params") is not None:
                    raise
        body = await read_object(request)
        for name, neutral in foreign.items():
            if body.get(name) not in (None, neutral):
                problem = "is not supported by this server's engine, alone or with these fields"
                raise invalid(name, problem)
        return await passing[request.path](request)

    return middleware


async def _is_the_engines_chat(http: web.Request, model: WorkersModel) -> bool:
    """Whether the dialect would take a chat whose prompt or reply only the engine can get right."""
    chat = http.app[SERVICE].chat
    if model.renders_chats and not (chat.has_unknown_tool_format or chat.may_reason):
        return False
    if "messages" not in (body := await read_object(http)):
        return False
    if not model.renders_chats or (body.get("tools") and chat.has_unknown_tool_format):
        return True
    # An engine decides for itself, by its own reasoning parser, at which token a grammar starts.
    forces_call = body.get("tool_choice") not in (None, "auto", "none")
    has_format = body.get("response_format") not in (None, {"type": "text"})
    return chat.may_reason and (forces_call or has_format or bool(body.get("structured_outputs")))
