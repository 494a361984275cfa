"""Refuses a request's field by name, and respells that name as the client wrote it.

Each message starts with the field's name, so that a dialect can put its own spelling there.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec

from wire_protocol.config import limits
from wire_protocol.errors import RequestError


def invalid(field: str, problem: str) -> RequestError:
    return RequestError(f"{field} {problem}.", field)


def check_size(field: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise invalid(field, f"has {size} {unit}, and the limit is {limit}")


def check_token_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        raise invalid(field, f"has a token id outside the vocabulary, 0 to {vocab_size - 1}")


def check_free_form(field: str, value: Any, is_sent: bool = False) -> None:
    """Bounds the size and depth of any JSON. One that `is_sent` to workers must fit msgpack."""
    too_deep = f"is nested more than {limits.MAX_NESTING} levels deep"
    try:
        try:
            encoded = msgspec.msgpack.encode(value)
        except OverflowError:
            if is_sent:
                raise invalid(field, "has an integer of more than 64 bits") from None
            encoded = msgspec.json.encode(value)
        check_size(field, len(encoded), limits.MAX_SCHEMA_BYTES, "bytes")
    except RecursionError:
        raise invalid(field, too_deep) from None
    level = [value]
    for _ in range(limits.MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [
            child
            for container in containers
            for child in (container.values() if isinstance(container, dict) else container)
        ]
    raise invalid(field, too_deep)


def respelled(error: RequestError, spelling: Mapping[str, str]) -> RequestError:
    """Returns the error with its field renamed. `spelling` maps our names to the client's."""
    field = (error.field or "").removeprefix("sampling_params.")
    if field not in spelling:
        return error
    name, message = spelling[field], error.message
    if message.startswith(f"{field} "):
        return RequestError(name + message.removeprefix(field), name, error.status)
    return RequestError(f"{name}: {message}", name, error.status)


@contextmanager
def spelled_as(spelling: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise respelled(error, spelling) from None
