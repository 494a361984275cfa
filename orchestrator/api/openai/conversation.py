"""Reads a chat's messages and tools, and renders them as a prompt."""

import asyncio
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from orchestrator.api.core.fields import Fields
from orchestrator.api.errors import check_free_form, check_size, invalid
from orchestrator.api.multimodal.model_inputs import text_only
from orchestrator.api.openai.tools import read_tool_choice, read_tools
from orchestrator.per_turn import next_stage
from orchestrator.text.chat import ChatFormat, Conversation, ImageInput
from orchestrator.text.harmony import EFFORTS
from orchestrator.text.messages import Content, Message, joined
from orchestrator.text.tool_formats import Tool, ToolFormat
from wire_protocol.config import limits
from wire_protocol.errors import RequestError

_Role = Literal["system", "developer", "user", "assistant", "tool"]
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
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "self")
# A chat within these two sizes is rendered sooner than a thread would start.
_INLINE_ITEMS = 32
_INLINE_CHARS = 16_384


@dataclass
class ChatPrompt:
    text: str
    conversation: Conversation
    callable_tools: list[Tool]
    must_call: bool
    calls_once: bool

    @property
    def holds_calls(self) -> bool:
        """Whether even optional calls need a grammar: to keep to a schema, or off other tools."""
        is_narrowed = len(self.callable_tools) < len(self.conversation.tools)
        return is_narrowed or any(tool.strict for tool in self.callable_tools)


async def read_prompt(body: Fields, chat: ChatFormat) -> ChatPrompt:
    messages = body.peek("messages")
    is_small = (
        "tools" not in body
        and isinstance(messages, list)
        and len(messages) <= _INLINE_ITEMS
        and all(_is_plain(message) for message in messages)
    )
    if is_small:
        await next_stage()
        return _read_prompt(body, chat)
    return await asyncio.to_thread(_read_prompt, body, chat)


def _is_plain(message: Any) -> bool:
    return isinstance(message, dict) and not any(
        isinstance(value, list) or (isinstance(value, str) and len(value) > _INLINE_CHARS)
        for value in message.values()
    )


def _read_prompt(body: Fields, chat: ChatFormat) -> ChatPrompt:
    images: list[ImageInput] = []
    messages = [
        _read_message(message, chat.tool_format, images)
        for message in body.each("messages", limits.MAX_MESSAGES)
    ]
    if not messages:
        raise invalid("messages", "must have at least one message")
    check_size("messages", sum(map(_text_length, messages)), limits.MAX_TEXT_CHARS, "characters")
    if images and not chat.takes_images:
        raise text_only("messages")

    tools = read_tools(body)
    choice = read_tool_choice(body, tools)
    continues = body.take("continue_final_message", bool, False)
    conversation = Conversation(
        messages,
        tools if choice.callable_tools else (),
        images,
        add_generation_prompt=body.take("add_generation_prompt", bool, not continues),
        continue_final_message=continues,
        template_variables=_read_variables(body, chat),
    )
    if continues and conversation.add_generation_prompt:
        raise invalid("continue_final_message", "cannot be combined with add_generation_prompt")
    return ChatPrompt(chat.render(conversation), conversation, *choice)


def _text_length(message: Message) -> int:
    content = message["content"]
    return (
        len(content) if isinstance(content, str) else sum(len(p.get("text", "")) for p in content)
    )


def _read_message(fields: Fields, format: ToolFormat, images: list[ImageInput]) -> Message:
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
        message["tool_call_id"] = format.template_id(fields.require("tool_call_id", str))
    elif role == "assistant":
        refusal = fields.take("refusal", str, "")
        message["content"] = message["content"] or refusal
        if reasoning := fields.take(fields.spelling("reasoning_content", "reasoning"), str):
            message["reasoning_content"] = reasoning
        if calls := fields.each("tool_calls", limits.MAX_TOOLS):
            message["tool_calls"] = [_read_call(call, format) for call in calls]
    fields.finish(_MESSAGE_LABELS, _EMPTY_IN_MESSAGE)
    return message


def _read_content(message: Fields, images: list[ImageInput]) -> Content:
    """One string, unless there are images among the parts."""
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


def _read_call(call: Fields, format: ToolFormat) -> dict[str, Any]:
    call_id = format.template_id(call.require("id", str))
    function = call.nested("function")
    name, arguments = function.require("name", str), _read_arguments(function)
    function.finish(harmless=["parsed_arguments"])
    call.finish(harmless=["index"], neutral={"type": "function"})
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _read_arguments(function: Fields) -> dict[str, Any] | str:
    """An object, or else the text. Models write broken JSON, and the chat must be able to go on."""
    if isinstance(function.peek("arguments"), dict):
        return function.take_free_form("arguments") or {}
    text: str = function.take("arguments", str, "")
    try:
        arguments = msgspec.json.decode(text.strip() or "null")
        check_free_form("arguments", arguments)
    except (msgspec.DecodeError, RecursionError, RequestError):
        return text
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict | str) else text


def _read_variables(body: Fields, chat: ChatFormat) -> dict[str, Any]:
    variables = body.take_free_form("chat_template_kwargs") or {}
    for name in _RESERVED_VARIABLES:
        if name in variables:
            raise invalid("chat_template_kwargs", f"cannot set {name}")
    if (effort := body.take("reasoning_effort", str)) is None:
        return variables
    if chat.is_harmony and effort not in EFFORTS:
        raise invalid("reasoning_effort", f"must be one of {', '.join(EFFORTS)} for this model")
    if "reasoning_effort" in chat.variables:
        return {"reasoning_effort": effort} | variables
    if "enable_thinking" not in chat.variables and effort != "none":
        raise invalid("reasoning_effort", "has no effect on this model's chat template")
    return {"enable_thinking": effort != "none"} | variables
