"""Sets the grammar of a chat, from its tools and the format that it asks for."""

import json
from collections.abc import Collection
from typing import Any

import msgspec

from engine_core.sampling.grammar_text import bounded_schema
from engine_core.sampling.grammars import grammar_fields
from orchestrator.api.core.chat.prompt import ChatPrompt
from orchestrator.api.core.chat.request import ChatRequest
from orchestrator.api.core.service import Service
from orchestrator.api.errors import invalid
from orchestrator.text.harmony import MARKERS, awaits_header
from orchestrator.text.reasoning import ThinkingTags
from orchestrator.text.tool_grammar import HarmonyGrammar, ToolGrammar, answer_after_thinking


def constrain(service: Service, chat: ChatRequest, prompt: ChatPrompt) -> None:
    """Rewrites the grammar in `chat.base`, so that it also allows reasoning and tool calls."""
    params, thinking = chat.base.sampling_params, None
    if service.chat.is_harmony:
        _constrain_harmony(service, chat, prompt)
    elif not prompt.callable_tools and not grammar_fields(params):
        return
    # Reasoning that stays in the text would break the format that the client asked for.
    elif chat.separate_reasoning or _must_call(chat) or not grammar_fields(params):
        thinking = service.chat.optional_thinking(prompt.text, chat.continue_final_message)
    if prompt.callable_tools and _constrain_calls(service, chat, prompt, thinking):
        return
    if thinking:
        by_id = f"<[{service.tokenizer.added_ids[thinking.opener]}]>"
        if part := _take_answer_format(chat, (*thinking, by_id)):
            params.structural_tag = answer_after_thinking(thinking, part)


def _must_call(chat: ChatRequest) -> bool:
    return chat.tool_choice.mode == "required"


def _constrain_harmony(service: Service, chat: ChatRequest, prompt: ChatPrompt) -> None:
    """In Harmony a client's grammar is for the final message, which the reasoning precedes."""
    params, tools = chat.base.sampling_params, prompt.callable_tools
    if params.thinking_budget is not None:
        raise invalid("thinking_budget", "cannot be kept by this model. Use reasoning_effort")
    fields = grammar_fields(params)
    if not awaits_header(prompt.text):
        if prompt.has_grammar:
            raise invalid("tools", "need add_generation_prompt for a grammar on this model")
        return

    grammar = HarmonyGrammar((), service.chat.marker_ids)
    if not fields and chat.tools and chat.tool_choice.mode == "none":
        # Earlier calls in the history lead the model to call tools that it was not shown.
        params.ebnf, chat.spelling["ebnf"] = grammar.text_only(), "tool_choice"
    elif tools and fields == ["json_schema"]:
        return  # The grammar of the calls holds this answer too.
    elif part := _take_answer_format(chat, MARKERS if fields == ["structural_tag"] else ()):
        params.structural_tag = grammar.answer_in(part)


def _take_answer_format(chat: ChatRequest, markers: Collection[str]) -> dict[str, Any] | None:
    """Takes the client's grammar out of the request, as a part for a structural tag.

    A grammar that names one of `markers` describes the whole reply, and is left in place.
    """
    params = chat.base.sampling_params
    fields = grammar_fields(params)
    part: dict[str, Any]
    match fields:
        case ["json_schema"]:
            name = chat.spelling.get("json_schema", "json_schema")
            schema = msgspec.json.decode(_embeddable(params.json_schema or "", name))
            part = {"type": "json_schema", "json_schema": schema}
        case ["regex"]:
            part = {"type": "regex", "pattern": params.regex}
        case ["ebnf"]:
            part = {"type": "grammar", "grammar": params.ebnf}
        case ["structural_tag"] if format := _format_of(params.structural_tag or ""):
            part = format
        case _:
            return None
    if fields != ["json_schema"] and any(map(json.dumps(part).__contains__, markers)):
        return None
    chat.spelling["structural_tag"] = chat.spelling.get(fields[0], fields[0])
    params.json_schema = params.regex = params.ebnf = None
    return part


def _constrain_calls(
    service: Service, chat: ChatRequest, prompt: ChatPrompt, thinking: ThinkingTags | None
) -> bool:
    """Returns False if the client's own grammar is left in place to constrain the reply."""
    params, tools = chat.base.sampling_params, prompt.callable_tools
    field = next(iter(grammar_fields(params)), None)
    ids, parallel = service.chat.marker_ids, chat.tool_choice.parallel
    grammar = (
        HarmonyGrammar(tools, ids)
        if service.chat.is_harmony
        else ToolGrammar(service.chat.tool_format, tools, parallel, ids, thinking)
    )
    if field not in (None, "json_schema"):
        if _must_call(chat):
            name = chat.spelling.get(field, field)
            raise invalid("tool_choice", f"requires a call, so it cannot be combined with {name}")
        return False

    chat.spelling["ebnf"] = chat.spelling.get("tools", "tools")
    if _must_call(chat):
        params.ebnf = grammar.calls_only()
    elif params.json_schema is not None:
        name = chat.spelling["ebnf"] = chat.spelling.get("json_schema", "json_schema")
        params.ebnf = grammar.calls_or_json(_embeddable(params.json_schema, name))
    elif prompt.holds_calls:
        params.ebnf = grammar.calls_or_text()
    # A schema describes the answer, and a reply that calls a tool has none.
    params.json_schema = None
    return True


def _embeddable(schema: str, field: str) -> str:
    """Parsing a schema makes sure that it is only JSON before it is set inside a grammar."""
    try:
        return bounded_schema(msgspec.json.decode(schema))
    except (ValueError, RecursionError) as error:
        raise invalid(field, f"is not a JSON schema: {error}") from None


def _format_of(structural_tag: str) -> dict[str, Any] | None:
    """Returns the tag's `format`, or None if the tag has another shape and must be left alone."""
    try:
        tag = msgspec.json.decode(structural_tag)
    except (ValueError, RecursionError):
        return None
    match tag:
        case {"type": "structural_tag", "format": dict(format), **others} if not others:
            return format
    return None
