"""Reads the keys of a config.json, and gathers all that is wrong with them into one refusal."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

import msgspec

from wire_protocol.errors import StartupError

Count = Annotated[int, msgspec.Meta(gt=0)]
Size = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

_NESTED_CONFIGS = ("text_config", "vision_config")
_ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")


class ConfigKeys:
    """A bad value is replaced by a stand-in, so that reading goes on and finds other bad keys."""

    def __init__(self, family: str, content: dict[str, Any]) -> None:
        self.family = family
        self._unread = content
        self._problems: dict[str, str] = {}

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        stand_in = 1 if default is None and not _allows_none(kind) else default
        return self.convert(key, self._unread.pop(key, default), kind, stand_in)

    def peek(self, key: str) -> Any:
        return self._unread.get(key)

    def skip(self, *names: str) -> None:
        """Accepts keys that have no effect, given the values of others."""
        for key in names:
            self._unread.pop(key, None)

    def convert(self, key: str, value: Any, kind: Any, stand_in: Any = None) -> Any:
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            self.refuse(key, str(error))
            return stand_in

    def refuse(self, key: str, reason: str, given: Collection[str] = ()) -> None:
        """Records a problem, unless one of the keys `given`, on which it rests, was itself bad."""
        if self._problems.keys().isdisjoint(given):
            self._problems.setdefault(key, reason)

    def finish(self, harmless: Collection[str], neutral: Mapping[str, Any]) -> None:
        """Raises if a key was bad, or if an unread key would change the forward pass."""
        for key, value in self._unread.items():
            if value is None or key in harmless or key.startswith("_"):
                continue
            if key not in neutral:
                self.refuse(key, f"Twinpool does not apply it to a {self.family} model")
            elif value != neutral[key]:
                self.refuse(key, f"it is {value!r}, and only {neutral[key]!r} is supported")
        if self._problems:
            (key, reason), *others = self._problems.items()
            more = "".join(f" Nor `{other}`: {why}." for other, why in others)
            raise StartupError(f"Cannot honour `{key}` in the model's config: {reason}.{more}")


def overridden(content: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies `--hf-overrides` as vLLM does: keys are replaced, and nested configs updated."""
    content = dict(content)
    # An override of RoPE replaces the file's RoPE under either spelling, but keeps its theta.
    for spelling in _ROPE_SPELLINGS:
        if isinstance(rope := content.get(spelling), dict):
            if not overrides.keys().isdisjoint(_ROPE_SPELLINGS):
                del content[spelling]
                content |= {"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {}
            elif "rope_theta" in overrides:
                content[spelling] = rope | {"rope_theta": overrides["rope_theta"]}
    for key, value in overrides.items():
        nested = content.get(key) if key in _NESTED_CONFIGS else None
        updates = isinstance(nested, dict) and isinstance(value, dict)
        content[key] = overridden(content[key], value) if updates else value
    return content


def _allows_none(kind: Any) -> bool:
    return kind is Any or type(None) in getattr(kind, "__args__", ())
