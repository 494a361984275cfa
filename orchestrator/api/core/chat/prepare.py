"""Turns a chat request into a request for the workers, and a way to parse its output."""

from typing import NamedTuple

from msgspec.structs import replace

from engine_core.sampling.grammars import grammar_fields
from orchestrator.api.core.chat.grammar import constrain
from orchestrator.api.core.chat.parser import ReplyFormat
from orchestrator.api.core.chat.prompt import render_chat
from orchestrator.api.core.chat.request import ChatRequest
from orchestrator.api.core.service import Service
from orchestrator.api.errors import spelled_as
from wire_protocol.request import TokenizedGenerateReqInput


class PreparedChat(NamedTuple):
    """Start `request` with `format.markers` shown, and give each choice a `format.parser`."""

    request: TokenizedGenerateReqInput
    format: ReplyFormat


async def prepare_chat(service: Service, chat: ChatRequest) -> PreparedChat:
    """Raises `RequestError` in the client's spelling. It changes `chat.base`, so call it once."""
    params = chat.base.sampling_params
    chat.spelling.setdefault("input_ids", chat.spelling.get("messages", "messages"))
    is_free = grammar_fields(params)[:1] in ([], ["json_schema"])
    with spelled_as(chat.spelling):
        prompt = await render_chat(chat, service.chat)
        constrain(service, chat, prompt)
        chat.base.input_text = prompt.text
        (raw,) = await service.inputs.with_images(
            [(chat.base, chat.images)], "messages", chat.add_special_tokens
        )
        request = await service.prepare(
            raw, clamp_length=chat.clamp_length, add_special_tokens=chat.add_special_tokens
        )
    return PreparedChat(request, ReplyFormat(service, chat, prompt, is_free))


async def tokenize_chat(service: Service, chat: ChatRequest) -> list[int]:
    """Returns the prompt's ids, with those of its images. They need not fit in the context."""
    with spelled_as(chat.spelling):
        prompt = await render_chat(chat, service.chat)
        ids = await service.tokenize(prompt.text, "messages", chat.add_special_tokens)
        marked = replace(chat.base, input_ids=ids)
        (request,) = await service.inputs.with_images([(marked, chat.images)], "messages")
    return request.input_ids or []
