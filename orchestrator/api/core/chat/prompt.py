"""Renders a chat request as the text of a prompt."""

import asyncio
from dataclasses import dataclass
from typing import Any

from engine_core.sampling.grammars import grammar_fields
from orchestrator.api.core.chat.request import ChatRequest
from orchestrator.api.errors import check_size, invalid
from orchestrator.api.multimodal.model_inputs import text_only
from orchestrator.text.chat import ChatFormat, Conversation
from orchestrator.text.harmony import EFFORTS
from orchestrator.text.messages import Message, as_parts
from orchestrator.text.tool_formats import Tool
from wire_protocol.config import limits

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "self")
# A chat of plain messages within these two sizes is rendered sooner than a thread would start.
_INLINE_MESSAGES = 32
_INLINE_MESSAGE_CHARS = 16_384


@dataclass
class ChatPrompt:
    text: str
    callable_tools: list[Tool]
    holds_calls: bool  # whether even optional calls need a grammar
    has_grammar: bool  # whether there are tools, and a grammar of any kind


async def render_chat(chat: ChatRequest, format: ChatFormat) -> ChatPrompt:
    messages = chat.messages
    if not chat.tools and len(messages) <= _INLINE_MESSAGES and all(map(_is_plain, messages)):
        return _render(chat, format)
    return await asyncio.to_thread(_render, chat, format)


def _is_plain(message: Message) -> bool:
    return all(
        isinstance(value, str) and len(value) <= _INLINE_MESSAGE_CHARS for value in message.values()
    )


def _render(chat: ChatRequest, format: ChatFormat) -> ChatPrompt:
    messages = chat.messages
    if not messages:
        raise invalid("messages", "must have at least one message")
    parts = (part for message in messages for part in as_parts(message["content"]))
    chars = sum(len(part.get("text", "")) for part in parts)
    check_size("messages", chars, limits.MAX_TEXT_CHARS, "characters")
    if chat.images and not format.takes_images:
        raise text_only("messages")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise invalid("continue_final_message", "cannot be combined with add_generation_prompt")

    callable_tools = chat.tool_choice.callable_among(chat.tools)
    # A grammar keeps calls to a schema, or off the other tools.
    is_narrowed = len(callable_tools) < len(chat.tools)
    is_strict = any(tool.strict for tool in callable_tools)
    holds_calls = chat.tool_choice.always_constrained or is_narrowed or is_strict
    has_format = bool(grammar_fields(chat.base.sampling_params))
    has_grammar = bool(callable_tools) and (
        holds_calls or has_format or chat.tool_choice.mode == "required"
    )
    conversation = Conversation(
        messages,
        chat.tools if callable_tools else (),
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        template_variables=_template_variables(chat, format),
        has_grammar=has_grammar,
    )
    return ChatPrompt(format.render(conversation), callable_tools, holds_calls, has_grammar)


def _template_variables(chat: ChatRequest, format: ChatFormat) -> dict[str, Any]:
    variables, effort = chat.template_variables, chat.reasoning_effort
    for name in _RESERVED_VARIABLES:
        if name in variables:
            raise invalid("chat_template_kwargs", f"cannot set {name}")
    if effort is None:
        return variables
    if format.is_harmony and effort not in EFFORTS:
        raise invalid("reasoning_effort", f"must be one of {', '.join(EFFORTS)} for this model")
    if "reasoning_effort" in format.variables:
        return {"reasoning_effort": effort} | variables
    if "thinking" in format.variables and "enable_thinking" not in format.variables:
        return {"thinking": effort != "none"} | variables  # DeepSeek's name for it
    if "enable_thinking" not in format.variables and effort != "none":
        raise invalid("reasoning_effort", "has no effect on this model's chat template")
    return {"enable_thinking": effort != "none"} | variables
