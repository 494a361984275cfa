"""Writes tools, calls and results as text, for a template that leaves some of them out."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from orchestrator.text.messages import Message, joined
from orchestrator.text.tool_formats import JsonArguments, Parts, Slot, ToolFormat

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{definitions}
</tools>

To call one, write its name and arguments as JSON, like this:
{example}"""


def can_write(format: ToolFormat) -> bool:
    return isinstance(format.arguments, JsonArguments)


def with_tools_described(
    messages: list[Message], definitions: Sequence[dict[str, Any]], format: ToolFormat
) -> list[Message]:
    listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in definitions)
    example = _written(format, [("<function name>", "<object of arguments>")])
    system = [_INSTRUCTIONS.format(definitions=listed, example=example)]
    if messages[0]["role"] == "system":
        system.insert(0, messages[0]["content"])
        messages = messages[1:]
    return [{"role": "system", "content": joined(system, "\n\n")}, *messages]


def results_as_text(messages: list[Message]) -> list[Message]:
    rewritten: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        if role == "tool":
            pieces = (("<tool_response>", each["content"], "</tool_response>") for each in run)
            results = joined((piece for result in pieces for piece in result), "\n")
            rewritten.append({"role": "user", "content": results})
        else:
            rewritten += run
    return rewritten


def calls_as_text(message: Message, format: ToolFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        (_json(name) if format.call_key else name, _json(call["function"]["arguments"]))
        for call in message["tool_calls"]
        for name in [call["function"]["name"]]
    ]
    content = joined(filter(None, [message["content"], _written(format, calls)]), "\n")
    return {"role": "assistant", "content": content}


def _written(format: ToolFormat, calls: list[tuple[str, str]]) -> str:
    """Each call is its name and its arguments, as they are to be spelled."""
    texts = (
        f'{{"name": {name}, "{format.call_key}": {arguments}}}'
        if format.call_key
        else _spelled(format.head, name, index) + arguments + _spelled(format.tail)
        for index, (name, arguments) in enumerate(calls)
    )
    between = _spelled(format.separator)
    return _spelled(format.opening) + between.join(texts) + _spelled(format.closing)


def _spelled(parts: Parts, name: str = "", index: int = 0) -> str:
    words: dict[object, str] = {Slot.NAME: name, Slot.INDEX: str(index)}
    return "".join(part if isinstance(part, str) else words.get(part, "") for part in parts)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
