"""Spells a format's parts in llguidance's Lark, where a control token is not text."""

import json
import re
from collections.abc import Mapping

from orchestrator.text.tool_formats import Maybe, Parts, Slot, is_marker

ANY_TEXT = "/(?s:.*)/"


class Speller:
    def __init__(self, ids: Mapping[str, int]) -> None:
        """`ids` has the control tokens that stand in markers."""
        self._ids = ids
        longest_first = sorted(ids, key=len, reverse=True)
        self._tokens = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def spell(self, parts: Parts, name: str = "") -> str:
        """`name` is the tool's."""
        return " ".join(self._part(part, name) for part in parts)

    def has_token(self, marker: str) -> bool:
        return bool(self._tokens.search(marker))

    def up_to(self, text: str, marker: str, padding: str = "") -> tuple[str, str]:
        """Returns a terminal for `text` that runs on into `marker`, and the rest of that marker.

        The lexer never goes back, so the terminal takes in all of the marker that is not a token.
        """
        lead = self._tokens.split(marker)[0]
        if lead == marker:
            text = f"{text} & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})"
        ending = literal(padding + lead) if padding + lead else ""
        return f"({text}) {ending}", self._marker(marker.removeprefix(lead))

    def _part(self, part: str | Slot | Maybe, name: str) -> str:
        if isinstance(part, Maybe):
            return f"({self.spell(part.parts)})?"
        if isinstance(part, Slot):
            return literal(name) if part is Slot.NAME else f"/{part.value}/"
        return self._marker(part) if is_marker(part) else part and literal(part)

    def _marker(self, marker: str) -> str:
        pieces = filter(None, self._tokens.split(marker))
        return " ".join(f"<[{self._ids[p]}]>" if p in self._ids else literal(p) for p in pieces)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
