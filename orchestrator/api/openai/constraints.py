"""Sets the grammar of a chat, from its tools and the format that it asks for."""

import json
from collections.abc import Collection
from typing import Any

import msgspec

from engine_core.sampling.grammars import grammar_fields
from engine_core.sampling.notations import bounded_schema
from orchestrator.api.core.service import Service
from orchestrator.api.errors import invalid
from orchestrator.api.openai.conversation import ChatPrompt
from orchestrator.api.openai.options import Options
from orchestrator.text.harmony import MARKERS, awaits_header
from orchestrator.text.reasoning import ThinkingTags
from orchestrator.text.tool_grammar import HarmonyGrammar, answer_after_thinking, tool_grammar


def constrain(
    service: Service,
    options: Options,
    prompt: ChatPrompt,
    *,
    parallel: bool,
    forbids_calls: bool,
    splits_reasoning: bool,
) -> None:
    if service.chat.is_harmony:
        _constrain_harmony(service, options, prompt, forbids_calls)
    elif not prompt.callable_tools and not options.grammar_field:
        return
    thinking = service.chat.optional_thinking(prompt.conversation, prompt.text)
    # Reasoning that stays in the content would break the format that the client asked for.
    may_think_first = splits_reasoning or prompt.must_call or not options.grammar_field
    thinking = thinking if may_think_first and not service.chat.is_harmony else None
    if prompt.callable_tools and _constrain_calls(service, options, prompt, parallel, thinking):
        return
    if thinking:
        by_id = f"<[{service.tokenizer.added_ids[thinking.opener]}]>"
        if part := _take_answer_format(options, (*thinking, by_id)):
            options.request.sampling_params.structural_tag = answer_after_thinking(thinking, part)


def _constrain_harmony(
    service: Service, options: Options, prompt: ChatPrompt, forbids_calls: bool
) -> None:
    """In Harmony a client's grammar is for the final message, which the reasoning precedes."""
    params, tools = options.request.sampling_params, prompt.callable_tools
    if params.thinking_budget is not None:
        raise invalid("thinking_budget", "cannot be kept by this model. Use reasoning_effort")
    fields = grammar_fields(params)
    if not awaits_header(prompt.text):
        if tools and (prompt.must_call or fields or prompt.holds_calls):
            raise invalid("tools", "need add_generation_prompt for a grammar on this model")
        return

    grammar = HarmonyGrammar((), service.tokenizer.added_ids)
    if not fields and forbids_calls:
        # Earlier calls in the history lead the model to call tools that it was not shown.
        params.ebnf, options.spelling["ebnf"] = grammar.text_only(), "tool_choice"
    elif tools and fields == ["json_schema"]:
        return  # The grammar of the calls holds this answer too.
    elif part := _take_answer_format(options, MARKERS if fields == ["structural_tag"] else ()):
        params.structural_tag = grammar.answer_in(part)


def _take_answer_format(options: Options, markers: Collection[str]) -> dict[str, Any] | None:
    """Takes the client's grammar out of the request, as a part for a structural tag.

    A grammar that names one of `markers` describes the whole reply, and is left in place.
    """
    params = options.request.sampling_params
    fields = grammar_fields(params)
    part: dict[str, Any]
    match fields:
        case ["json_schema"]:
            name = options.spelling.get("json_schema", "json_schema")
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
    options.spelling["structural_tag"] = options.spelling.get(fields[0], fields[0])
    params.json_schema = params.regex = params.ebnf = None
    return part


def _constrain_calls(
    service: Service,
    options: Options,
    prompt: ChatPrompt,
    parallel: bool,
    thinking: ThinkingTags | None,
) -> bool:
    """False if the client's own grammar is left to hold the reply."""
    params, field, tools = (
        options.request.sampling_params,
        options.grammar_field,
        prompt.callable_tools,
    )
    ids = service.tokenizer.added_ids
    grammar = tool_grammar(service.chat.tool_format, tools, parallel, ids, thinking)
    if field not in (None, "json_schema"):
        if prompt.must_call:
            name = options.spelling.get(field, field)
            raise invalid("tool_choice", f"requires a call, so it cannot be combined with {name}")
        return False

    options.spelling["ebnf"] = "tools"
    if prompt.must_call:
        params.ebnf = grammar.calls_only()
    elif params.json_schema is not None:
        name = options.spelling.get("json_schema", "json_schema")
        options.spelling["ebnf"] = name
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
    """None for a tag that is to be left as it is, which includes one that will be refused."""
    try:
        tag = msgspec.json.decode(structural_tag)
    except (ValueError, RecursionError):
        return None
    match tag:
        case {"type": "structural_tag", "format": dict(format), **others} if not others:
            return format
    return None
