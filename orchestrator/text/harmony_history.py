"""Fits messages and tools to the Harmony chat template, which drops or refuses other shapes."""

import json
from collections.abc import Callable
from typing import Any

from orchestrator.text.messages import Message, map_texts
from orchestrator.text.tool_formats import Tool


def fit_message(message: Message, as_plain_text: Callable[[str], str]) -> Message:
    if message["role"] != "assistant":
        return message
    # A reply may quote a marker, which must not come back as the token.
    message = dict(map_texts(message, as_plain_text))
    if "tool_calls" not in message:
        return message
    # The template refuses a call with both of these, and would write either one as analysis.
    thinking = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
    calls = message["tool_calls"]
    return {"role": "assistant", "content": "", "thinking": thinking, "tool_calls": calls}


def fit_tool(tool: Tool) -> dict[str, Any]:
    """Makes the description and some defaults strings, which the template assumes they are."""
    function = tool.definition["function"]
    function = function | {"description": function.get("description") or ""}
    if tool.parameters is not None:
        function["parameters"] = tool.parameters
    if tool.parameters and isinstance(properties := tool.parameters.get("properties"), dict):
        properties = {name: _default_as_text(schema) for name, schema in properties.items()}
        function["parameters"] = tool.parameters | {"properties": properties}
    return tool.definition | {"function": function}


def _default_as_text(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if not is_choice or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
