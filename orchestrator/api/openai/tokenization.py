"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

import asyncio

from aiohttp import web

from orchestrator.api.core.chat.prepare import tokenize_chat
from orchestrator.api.errors import check_size, check_token_ids
from orchestrator.api.http.app_keys import SERVICE
from orchestrator.api.http.body import read_fields
from orchestrator.api.http.responses import json_response
from orchestrator.api.openai.conversation import read_chat
from wire_protocol.config import limits

routes = web.RouteTableDef()


@routes.post("/tokenize")
async def tokenize(http: web.Request) -> web.Response:
    service, body = http.app[SERVICE], await read_fields(http)
    service.check_model(body.take("model", str))
    with_pieces = body.take("return_token_strs", bool, False)
    if "messages" in body:
        chat = await read_chat(http, body)
        body.finish()
        ids = await tokenize_chat(service, chat)
    else:
        text = body.require("prompt", str)
        add_special_tokens = body.take("add_special_tokens", bool, True)
        body.finish()
        ids = await service.tokenize(text, "prompt", add_special_tokens)
    pieces = None
    if with_pieces:
        pieces = await asyncio.to_thread(lambda: [service.tokenizer.piece(id) for id in ids])
    return json_response(
        {
            "count": len(ids),
            "max_model_len": service.pools.context_length,
            "tokens": ids,
            "token_strs": pieces,
        }
    )


@routes.post("/detokenize")
async def detokenize(http: web.Request) -> web.Response:
    service, body = http.app[SERVICE], await read_fields(http)
    service.check_model(body.take("model", str))
    ids = body.require("tokens", list[int])
    body.finish()
    check_size("tokens", len(ids), limits.MAX_DETOKENIZE_IDS, "ids")
    check_token_ids("tokens", ids, service.config.vocab_size)
    return json_response({"prompt": await asyncio.to_thread(service.tokenizer.decode, ids)})
