"""Reads a JSON request key by key, so that each error names its field and no key goes unread."""

from collections.abc import Iterable, Mapping
from functools import cache
from types import UnionType
from typing import Any, Literal, Self, get_args, get_origin

import msgspec

from orchestrator.api.errors import check_free_form, check_size, invalid
from wire_protocol.config import limits
from wire_protocol.errors import RequestError

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode
# Parsing stalls every stream, so what makes it slow is counted first, by its punctuation.
_COUNTED = (
    (b"[{", limits.MAX_JSON_CONTAINERS, "arrays and objects"),
    (b":", limits.MAX_JSON_KEYS, "keys"),
    (b'"', limits.MAX_JSON_QUOTES, "quotation marks"),
    (b",", limits.MAX_JSON_VALUES, "values"),
)


def field_types(struct: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


def unknown_field(path: str) -> RequestError:
    return invalid(path[:200], "is not a field that this server supports")


def parse_object(body: bytes) -> dict[str, Any]:
    for marks, limit, what in _COUNTED:
        if len(body) > limit and sum(map(body.count, marks)) > limit:
            raise RequestError(f"The body has more than {limit} {what}.")
    try:
        return _decode_object(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The body is not a JSON object: {error}") from None


@cache
def _needs_no_check(kind: Any) -> frozenset[Any]:
    """Returns the types and literals that `kind` accepts, to skip the slow `msgspec.convert`."""
    return frozenset(get_args(kind) if get_origin(kind) in (UnionType, Literal) else [kind])


class Fields:
    """A JSON object whose keys are taken as they are understood. Null is the same as absent."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self._given = values
        self._values = {key: value for key, value in values.items() if value is not None}
        self._prefix = f"{path}." if path else ""

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def path(self, key: str) -> str:
        return self._prefix + key

    def is_null(self, key: str) -> bool:
        return self._given.get(key, False) is None

    def peek(self, key: str) -> Any:
        return self._values.get(key)

    def spelling(self, *aliases: str) -> str:
        """Returns the alias of one field that the client used, or else the first."""
        used = [key for key in aliases if key in self._values] or [aliases[0]]
        for other in used[1:]:
            if self._values.pop(other) != self._values[used[0]]:
                raise invalid(self.path(other), f"disagrees with {used[0]}")
        return used[0]

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        if key not in self._values:
            return default
        value = self._values.pop(key)
        if type(value) is kind:
            return value
        plain = _needs_no_check(kind)
        if type(value) in plain or (type(value) is str and value in plain):
            return value
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            problem = str(error)[:300].replace("`$", f"`{self.path(key)}")
            raise invalid(self.path(key), f"is not valid: {problem}") from None

    def require(self, key: str, kind: Any) -> Any:
        if key not in self._values:
            raise invalid(self.path(key), "is required")
        return self.take(key, kind)

    def take_present(self, kinds: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self.take(key, kinds[key]) for key in list(self._values) if key in kinds}

    def take_free_form(self, key: str) -> dict[str, Any] | None:
        """Takes an object of any shape, within the limits on size and nesting."""
        value: dict[str, Any] | None = self.take(key, dict)
        if value is not None:
            check_free_form(self.path(key), value)
        return value

    def nested(self, key: str) -> Self:
        return type(self)(self.take(key, dict, {}), self.path(key))

    def each(self, key: str, limit: int) -> list[Self]:
        given = self.peek(key)
        are_objects = isinstance(given, list) and {*map(type, given)} == {dict}
        items = self.take(key, list if are_objects else list[dict[str, Any]], [])
        check_size(self.path(key), len(items), limit, "entries")
        return [type(self)(item, f"{self.path(key)}[{i}]") for i, item in enumerate(items)]

    def finish(
        self, harmless: Iterable[str] = (), neutral: Mapping[str, Any] | None = None
    ) -> None:
        """Refuses every key not taken, except `harmless` ones and those at a `neutral` value."""
        for key, value in self._values.items():
            if key in harmless:
                continue
            if neutral is None or key not in neutral:
                raise unknown_field(self.path(key))
            if value != neutral[key]:
                only = msgspec.json.encode(neutral[key]).decode()
                raise invalid(self.path(key), f"is supported only as {only}")
