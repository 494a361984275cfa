"""Writes tools, calls and results as Hermes-format text, for a template that has no tools."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from orchestrator.text.messages import Message, joined

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{definitions}
</tools>

To call one, write its name and arguments as JSON, like this:
<tool_call>
{{"name": <function name>, "arguments": <object of arguments>}}
</tool_call>"""


def tools_as_text(messages: list[Message], definitions: Sequence[dict[str, Any]]) -> list[Message]:
    rewritten: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        if role == "tool":
            pieces = (("<tool_response>", each["content"], "</tool_response>") for each in run)
            results = joined((piece for result in pieces for piece in result), "\n")
            rewritten.append({"role": "user", "content": results})
        else:
            rewritten += map(_calls_as_text, run)
    if not definitions:
        return rewritten

    listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in definitions)
    system = [_INSTRUCTIONS.format(definitions=listed)]
    if rewritten[0]["role"] == "system":
        system.insert(0, rewritten.pop(0)["content"])
    return [{"role": "system", "content": joined(system, "\n\n")}, *rewritten]


def _calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
        for call in message["tool_calls"]
    ]
    content = joined(filter(None, [message["content"], *calls]), "\n")
    return {"role": "assistant", "content": content}
