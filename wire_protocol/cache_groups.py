"""Which pages a sequence needs, when some of its layers see only a sliding window.

A sequence has a page in each cache group for every `page_tokens` positions. They are listed by
position and then by group, so entry `index * count + group` of the list is called a cell.
"""

from collections.abc import Container, Sequence
from functools import cached_property
from typing import Self

import msgspec

EVERY_PAGE = 1 << 40


class CacheGroups(msgspec.Struct, array_like=True, frozen=True, dict=True):
    """A rank's cache groups, of which those with full attention come first."""

    # In each group, a query sees this many pages before its own.
    behind: tuple[int, ...] = (EVERY_PAGE,)
    ahead: int = 2  # A prompt holds a window's pages for this many more than it has computed.
    token_bytes: tuple[int, ...] = (0,)

    @classmethod
    def of(
        cls,
        windows: Sequence[int | None],
        page_tokens: int,
        step_tokens: int,
        token_bytes: Sequence[int] = (),
    ) -> Self:
        """A prompt gets room for two steps of `step_tokens`, as that many may be in flight."""
        behind = (max(-(-(w - 1) // page_tokens), 1) if w else EVERY_PAGE for w in windows)
        ahead = 2 * -(-step_tokens // page_tokens)
        return cls(tuple(behind), ahead, tuple(token_bytes or [0] * len(windows)))

    @cached_property
    def count(self) -> int:
        return len(self.behind)

    @cached_property
    def sliding(self) -> list[int]:
        return [group for group, pages in enumerate(self.behind) if pages != EVERY_PAGE]

    @cached_property
    def indexed(self) -> list[int]:
        """One group for each window, whose keys stand for the rest in the router's index."""
        return [*{self.behind[group]: group for group in self.sliding}.values()]

    @cached_property
    def allowance(self) -> int:
        """The most new pages that a prompt is admitted with, in each group that slides."""
        return max((self.behind[group] for group in self.sliding), default=0) + 1 + self.ahead

    def windows(self, page_tokens: int) -> tuple[int | None, ...]:
        """Returns each group's window in tokens, rounded to whole pages."""
        return tuple(None if pages == EVERY_PAGE else pages * page_tokens for pages in self.behind)

    def first_seen(self, group: int, index: int) -> int:
        """Returns the first page of a group that a query in page `index` sees."""
        return max(index - self.behind[group], 0)

    def cells(self, tokens: int, page_tokens: int) -> list[int]:
        """Returns, in order, the cells that a sequence needs to go on after `tokens`."""
        cells: list[int] = []
        end = -(-tokens // page_tokens) * self.count
        for group in range(self.count):
            first = self.first_seen(group, tokens // page_tokens)
            cells += range(first * self.count + group, end, self.count)
        return sorted(cells)

    def with_whole_windows(
        self, keys: list[bytes], depth: int, known: Container[bytes], groups: list[int]
    ) -> int:
        """Returns the longest prefix, of at most `depth` pages, whose last windows are known."""
        while True:
            gaps = (
                index
                for group in groups
                for index in range(self.first_seen(group, depth), depth)
                if group_key(keys[index], group) not in known
            )
            if (gap := next(gaps, None)) is None:
                return depth
            depth = gap  # Every longer prefix has that page in its window.

    def held_tokens(self, tokens: int, page_tokens: int, streams: int = 1) -> int:
        """Returns the KV that streams with `tokens` in all hold, as a sum over the groups."""
        return sum(min(tokens, streams * (pages + 1) * page_tokens) for pages in self.behind)

    def prompt_tokens(self, tokens: int, page_tokens: int) -> int:
        """Returns the same for a prompt while it is computed."""
        sliding = len(self.sliding)
        return (self.count - sliding) * tokens + sliding * min(tokens, self.allowance * page_tokens)

    def longest(self, pool_pages: int) -> int:
        """Returns the length, in pages, of the longest sequence that a pool can always compute."""
        left = pool_pages - sum(self.behind[group] + self.allowance for group in self.sliding)
        if full := self.count - len(self.sliding):
            return max(left // full, pool_pages // self.count)
        return EVERY_PAGE if left >= 0 else pool_pages // self.count


def group_key(key: bytes, group: int) -> bytes:
    """Returns the key of one group's page, from that of its tokens."""
    return key + bytes([group]) if group else key
