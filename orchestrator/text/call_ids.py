"""Gives tool calls the ids that a format's templates and models insist on."""

import hashlib
import secrets
from collections import defaultdict, deque

from orchestrator.text.messages import Message, turns
from orchestrator.text.tool_formats import ToolFormat


def new_id(format: ToolFormat, name: str, number: int) -> str:
    """`number` counts the calls before this one, in the whole chat."""
    return _fitted(format, f"call_{secrets.token_hex(12)}", name, number)


def fit_ids(messages: list[Message], format: ToolFormat) -> list[Message]:
    """Rewrites the ids of calls and results, which another server or the client may have made."""
    if format.ids == "any":
        return messages
    fitted: list[Message] = []
    count = 0
    for message, *results in turns(messages):
        calls: list[Message] = []
        places: dict[str, deque[int]] = defaultdict(deque)  # Some clients repeat one id.
        for call in message.get("tool_calls", ()):
            places[call["id"]].append(len(calls))
            name = call["function"]["name"]
            calls.append(call | {"id": _fitted(format, call["id"], name, count)})
            count += 1
        if message["role"] == "tool":
            results.insert(0, message)
        else:
            fitted.append(message | {"tool_calls": calls} if calls else message)
        answers: list[tuple[int, Message]] = []
        for result in results:
            given = result["tool_call_id"]
            place = places[given].popleft() if places[given] else len(calls)
            own = calls[place]["id"] if place < len(calls) else given
            answers.append((place, result | {"tool_call_id": _shortened(format, own)}))
        if format.ids == "numbered":  # Some of these templates number the results themselves.
            answers.sort(key=lambda answer: answer[0])
        fitted += (result for _, result in answers)
    return fitted


def _fitted(format: ToolFormat, call_id: str, name: str, number: int) -> str:
    return f"functions.{name}:{number}" if format.ids == "numbered" else _shortened(format, call_id)


def _shortened(format: ToolFormat, call_id: str) -> str:
    if format.ids != "short" or (len(call_id) == 9 and call_id.isalnum()):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
