"""Reads a chat's tools, and which of them the model may call."""

from typing import Annotated, Literal, NamedTuple

import msgspec

from orchestrator.api.core.fields import Fields
from orchestrator.api.errors import check_free_form, invalid
from orchestrator.text.schemas import tidied
from orchestrator.text.tool_formats import Tool
from wire_protocol.config import limits

_ToolName = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_.-]{1,128}\Z")]


class ToolChoice(NamedTuple):
    callable_tools: list[Tool]
    must_call: bool
    calls_once: bool = False


def read_tools(body: Fields) -> list[Tool]:
    definitions = body.peek("tools")
    if definitions is None:
        return []
    check_free_form("tools", definitions)
    tools: dict[str, Tool] = {}
    for entry, definition in zip(body.each("tools", limits.MAX_TOOLS), definitions, strict=True):
        entry.require("type", Literal["function"])
        function = entry.nested("function")
        name = function.require("name", _ToolName)
        if name in tools:
            raise invalid(function.path("name"), "repeats an earlier tool's name")
        function.take("description", str)
        parameters, strict = function.take("parameters", dict), function.take("strict", bool, False)
        tools[name] = Tool(name, parameters and tidied(parameters, strict), strict, definition)
        function.finish()
        entry.finish(harmless=["cache_control"])
    return list(tools.values())


def read_tool_choice(body: Fields, tools: list[Tool]) -> ToolChoice:
    if isinstance(body.peek("tool_choice"), dict):
        choice = body.nested("tool_choice")
        if choice.peek("type") != "allowed_tools":
            # A named function is called once, as at OpenAI.
            return ToolChoice(_named([choice], tools), must_call=True, calls_once=True)
        allowed = choice.nested("allowed_tools")
        mode = allowed.require("mode", Literal["auto", "required"])
        if "tools" not in allowed:
            raise invalid(allowed.path("tools"), "is required")
        tools = _named(allowed.each("tools", limits.MAX_TOOLS), tools)
        allowed.finish()
        choice.finish(harmless=["type"])
    else:
        mode = body.take("tool_choice", Literal["auto", "none", "required"], "auto")
    if mode == "required" and not tools:
        raise invalid("tool_choice", "requires a call, but there are no tools")
    return ToolChoice([] if mode == "none" else tools, must_call=mode == "required")


def _named(entries: list[Fields], tools: list[Tool]) -> list[Tool]:
    names = set()
    for entry in entries:
        entry.require("type", Literal["function"])
        function = entry.nested("function")
        names.add(function.require("name", str))
        # Some clients repeat the whole definition.
        function.finish(harmless=("description", "parameters", "strict"))
        entry.finish()
    named = [tool for tool in tools if tool.name in names]
    if len(named) < len(names):
        raise invalid("tool_choice", "names a function that is not in tools")
    return named
