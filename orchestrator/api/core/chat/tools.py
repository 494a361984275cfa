"""Builds a chat's tools and past calls, in the function shape that chat templates take."""

from typing import Annotated, Any, Literal

import msgspec

from orchestrator.api.core.fields import Fields
from orchestrator.api.errors import check_free_form, invalid
from orchestrator.text.schemas import tidied
from orchestrator.text.tool_formats import Tool
from wire_protocol.config import limits
from wire_protocol.errors import RequestError

_ToolName = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_.-]{1,128}\Z")]


def read_tools(body: Fields) -> list[Tool]:
    """Reads `tools`, each as `{"type": "function", "function": {...}}`."""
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


def tool_call(call_id: str, name: str, arguments: dict[str, Any] | str) -> dict[str, Any]:
    """Returns an entry for the `tool_calls` of an assistant's message."""
    if isinstance(arguments, str):
        arguments = _parse_arguments(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _parse_arguments(text: str) -> dict[str, Any] | str:
    """Broken JSON stays text, since models write it and the chat must be able to go on."""
    try:
        arguments = msgspec.json.decode(text.strip() or "null")
        check_free_form("arguments", arguments)
    except (msgspec.DecodeError, RecursionError, RequestError):
        return text
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict | str) else text
