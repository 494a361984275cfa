"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

import asyncio
from collections.abc import Sequence

from aiohttp import web

from orchestrator.api.errors import check_size, check_token_ids
from orchestrator.api.http.app_keys import SERVICE
from orchestrator.api.http.body import read_fields
from orchestrator.api.http.responses import json_response
from orchestrator.api.openai.conversation import read_prompt
from orchestrator.text.chat import ImageInput
from wire_protocol.config import limits
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

routes = web.RouteTableDef()


@routes.post("/tokenize")
async def tokenize(http: web.Request) -> web.Response:
    service, body = http.app[SERVICE], await read_fields(http)
    service.check_model(body.take("model", str))
    images: Sequence[ImageInput] = ()
    if "messages" in body:
        prompt = await read_prompt(body, service.chat)
        field, text, images = "messages", prompt.text, prompt.conversation.images
    else:
        field, text = "prompt", body.require("prompt", str)
    add_special_tokens = body.take("add_special_tokens", bool, field == "prompt")
    with_pieces = body.take("return_token_strs", bool, False)
    body.finish()

    ids = await service.tokenize(text, field, add_special_tokens)
    if images:
        marked = TokenizedGenerateReqInput(input_ids=ids, sampling_params=SamplingParams())
        (request,) = await service.inputs.with_images([(marked, images)], field)
        ids = request.input_ids or []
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
