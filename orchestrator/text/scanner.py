"""Finds stop strings and markers in text that arrives in pieces."""

from collections.abc import Sequence
from functools import lru_cache


class _State:
    """A prefix of some patterns, in an Aho-Corasick automaton that grows only where text leads."""

    __slots__ = ("_following", "_longer", "depth", "fallback", "match")

    def __init__(self, depth: int, patterns: Sequence[str], fallback: "_State | None") -> None:
        self.depth = depth
        self.fallback = fallback  # the longest proper suffix that is also a state
        self.match: str | None = fallback.match if fallback else None  # the longest that ends here
        self._longer: dict[str, list[str]] = {}  # by their next character
        self._following: dict[str, _State] = {}
        for pattern in patterns:
            if len(pattern) == depth:
                self.match = pattern
            else:
                self._longer.setdefault(pattern[depth], []).append(pattern)

    def after(self, char: str) -> "_State":
        state = self
        while char not in state._longer:
            if not state.fallback:
                return state
            state = state.fallback
        if char not in state._following:
            fallback = state.fallback.after(char) if state.fallback else state
            state._following[char] = _State(state.depth + 1, state._longer[char], fallback)
        return state._following[char]


@lru_cache(maxsize=16)
def _automaton(patterns: tuple[str, ...]) -> _State:
    return _State(0, patterns, None)


class Scanner:
    """Finds the pattern that ends first, however the text is split, in linear time."""

    def __init__(self, *patterns: str) -> None:
        self._root = self._state = _automaton(patterns)
        self._held = ""

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """Returns the text known to precede any match, the match, and the unscanned rest."""
        state = self._state
        for end, char in enumerate(text, 1):
            state = state.after(char)
            if state.match:
                scanned = self.flush() + text[:end]
                return scanned[: -len(state.match)], state.match, text[end:]
        scanned = self._held + text
        cut = len(scanned) - state.depth
        self._state, self._held = state, scanned[cut:]
        return scanned[:cut], None, ""

    def flush(self) -> str:
        """Returns the text that was held because a pattern might have begun in it."""
        held, self._held, self._state = self._held, "", self._root
        return held
