"""A chat's messages, in the shape that templates take."""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

Message = dict[str, Any]
Part = dict[str, str]
Content = str | list[Part]  # a list only where there are images among the parts


def as_parts(content: Content) -> list[Part]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(contents: Iterable[Content], separator: str) -> Content:
    """Joins contents, and merges neighbouring texts, which a template would run together."""
    parts: list[Part] = []
    given = (part for content in contents for part in as_parts(content))
    for is_text, run in groupby(given, key=lambda part: "text" in part):
        if is_text:
            parts += as_parts(separator.join(part["text"] for part in run))
        else:
            parts += run
    if all("text" in part for part in parts):
        return parts[0]["text"] if parts else ""
    return parts


def images_in(messages: list[Message]) -> list[Part]:
    return [part for each in messages for part in as_parts(each["content"]) if "text" not in part]


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of a JSON value, with each of its strings changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): map_texts(each, change) for key, each in value.items()}
    return [map_texts(each, change) for each in value] if isinstance(value, list) else value


def turns(messages: list[Message]) -> list[list[Message]]:
    """Groups each message with the tool results that follow it."""
    groups: list[list[Message]] = []
    for message in messages:
        if message["role"] == "tool" and groups:
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups
