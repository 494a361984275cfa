"""Finds stop strings and markers in text that arrives in pieces."""

from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache


@dataclass(slots=True, eq=False)
class _State:
    """A prefix of some pattern, in an Aho-Corasick automaton."""

    depth: int
    following: dict[str, "_State"] = field(default_factory=dict)
    fallback: "_State | None" = None  # the longest proper suffix that is also a state
    match: str | None = None  # the longest pattern that ends here

    def after(self, char: str) -> "_State":
        state = self
        while char not in state.following and state.fallback:
            state = state.fallback
        return state.following.get(char, state)


@lru_cache(maxsize=16)
def _automaton(patterns: tuple[str, ...]) -> _State:
    root = _State(0)
    for pattern in patterns:
        state = root
        for char in pattern:
            state = state.following.setdefault(char, _State(state.depth + 1))
        state.match = pattern

    queue = deque([root])
    while queue:
        parent = queue.popleft()
        for char, state in parent.following.items():
            state.fallback = parent.fallback.after(char) if parent.fallback else root
            state.match = state.match or state.fallback.match
            queue.append(state)
    return root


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
        """Gives up the text that was held because a pattern might have begun in it."""
        held, self._held, self._state = self._held, "", self._root
        return held
