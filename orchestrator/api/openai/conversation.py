"""Translates the messages and tools of OpenAI's chat to a `ChatRequest`."""

import asyncio
from typing import Any, Literal

from aiohttp import web

from orchestrator.api.core.chat.request import ChatRequest, ToolChoice
from orchestrator.api.core.chat.tools import read_tools, tool_call
from orchestrator.api.core.fields import Fields
from orchestrator.api.errors import invalid
from orchestrator.api.http.body import read_body
from orchestrator.text.chat import ImageInput
from orchestrator.text.messages import Content, Message, joined
from wire_protocol.config import limits

_Role = Literal["system", "developer", "user", "assistant", "tool"]
_ToolMode = Literal["auto", "none", "required"]
# Clients send our replies back with whatever their own types and stores added.
_MESSAGE_LABELS = (
    *("id", "status", "timestamp", "created_at", "metadata", "annotations", "parsed"),
    *("provider_specific_fields", "cache_control"),
)
_EMPTY_IN_MESSAGE: dict[str, Any] = {
    name: []
    for name in (
        *("images", "videos", "files", "attachments"),
        *("tool_calls", "thinking_blocks", "reasoning_details"),
    )
} | {"tool_call_id": "", "reasoning_content": "", "refusal": ""}
_INLINE_BODY_BYTES = 16 << 10  # A larger body is read in a thread, so that streams go on.


async def read_chat(http: web.Request, body: Fields, parallel: bool = True) -> ChatRequest:
    """Takes the fields that shape the prompt, which `/tokenize` also has."""
    if len(await read_body(http)) <= _INLINE_BODY_BYTES:
        return _read_chat(body, parallel)
    return await asyncio.to_thread(_read_chat, body, parallel)


def _read_chat(body: Fields, parallel: bool) -> ChatRequest:
    images: list[ImageInput] = []
    continues = body.take("continue_final_message", bool, False)
    return ChatRequest(
        [_read_message(each, images) for each in body.each("messages", limits.MAX_MESSAGES)],
        images,
        read_tools(body),
        _read_tool_choice(body, parallel),
        reasoning_effort=body.take("reasoning_effort", str),
        add_generation_prompt=body.take("add_generation_prompt", bool, not continues),
        continue_final_message=continues,
        template_variables=body.take_free_form("chat_template_kwargs") or {},
        add_special_tokens=body.take("add_special_tokens", bool, False),
    )


def _read_message(fields: Fields, images: list[ImageInput]) -> Message:
    role = fields.require("role", _Role)
    if role != "assistant" and "content" not in fields:
        raise invalid(fields.path("content"), "is required")
    message: Message = {
        "role": "system" if role == "developer" else role,
        "content": _read_content(fields, images),
    }
    if "name" in fields:
        message["name"] = fields.take("name", str)
    if role == "tool":
        message["tool_call_id"] = fields.require("tool_call_id", str)
    elif role == "assistant":
        refusal = fields.take("refusal", str, "")
        message["content"] = message["content"] or refusal
        if reasoning := fields.take(fields.spelling("reasoning_content", "reasoning"), str):
            message["reasoning_content"] = reasoning
        if calls := fields.each("tool_calls", limits.MAX_TOOLS):
            message["tool_calls"] = [_read_call(call) for call in calls]
    fields.finish(_MESSAGE_LABELS, _EMPTY_IN_MESSAGE)
    return message


def _read_content(message: Fields, images: list[ImageInput]) -> Content:
    """Returns one string, unless there are images among the parts."""
    if not isinstance(message.peek("content"), list):
        return str(message.take("content", str, ""))
    parts: list[Content] = []
    for part in message.each("content", limits.MAX_MESSAGES):
        kind = part.require("type", Literal["text", "refusal", "image_url"])
        if kind == "image_url":
            image = part.nested("image_url")
            detail = image.take("detail", Literal["auto", "low", "high", "original"])
            images.append(ImageInput(image.require("url", str), close_ups=detail != "low"))
            image.finish()
            parts.append([{"type": "image"}])
        else:
            parts.append(part.require(kind, str))
        part.finish(harmless=("cache_control", "prompt_cache_breakpoint", "annotations"))
    # Two halves can spell a special token, so neighbouring texts are never left apart.
    return joined(parts, "\n")


def _read_call(call: Fields) -> dict[str, Any]:
    call_id, function = call.require("id", str), call.nested("function")
    name = function.require("name", str)
    if isinstance(function.peek("arguments"), dict):
        arguments = function.take_free_form("arguments") or {}
    else:
        arguments = function.take("arguments", str, "")
    function.finish(harmless=["parsed_arguments"])
    call.finish(harmless=["index"], neutral={"type": "function"})
    return tool_call(call_id, name, arguments)


def _read_tool_choice(body: Fields, parallel: bool) -> ToolChoice:
    if not isinstance(body.peek("tool_choice"), dict):
        return ToolChoice(body.take("tool_choice", _ToolMode, "auto"), parallel=parallel)
    choice = body.nested("tool_choice")
    if choice.peek("type") != "allowed_tools":
        # A named function is called once, as at OpenAI.
        return ToolChoice("required", {_read_function_name(choice)}, parallel=False)
    allowed = choice.nested("allowed_tools")
    mode = allowed.require("mode", Literal["auto", "required"])
    if "tools" not in allowed:
        raise invalid(allowed.path("tools"), "is required")
    names = set(map(_read_function_name, allowed.each("tools", limits.MAX_TOOLS)))
    allowed.finish()
    choice.finish(harmless=["type"])
    return ToolChoice(mode, names, parallel)


def _read_function_name(entry: Fields) -> str:
    entry.require("type", Literal["function"])
    function = entry.nested("function")
    name: str = function.require("name", str)
    # Some clients repeat the whole definition.
    function.finish(harmless=("description", "parameters", "strict"))
    entry.finish()
    return name
