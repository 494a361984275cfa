"""Keeps each sequence's list of pages on every shard's device, by sending only what has changed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from engine_core.batch import NO_PAGE, PAGE_TOKENS, Span, hide_from_collector


class TableWrite(NamedTuple):
    """From its entry `first` on, the page table holds `pages`."""

    table: int
    first: int
    pages: list[int]


@dataclass(slots=True)
class _Table:
    index: int
    pages: list[int]  # This is the sequence's own list, held so that its `id` is not reused.
    written: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        hide_from_collector(self.written)


class SequenceTables:
    """The leader's record of what the shards' page tables hold.

    A list of pages changes by growing, where a span starts and shared pages are replaced by their
    copies, or where it ends and a prompt's window has moved on. No kernel reads what a window has
    left behind. So a step's cost does not grow with its contexts.
    """

    def __init__(self, pool_pages: int, groups: int = 1) -> None:
        self._pool_pages = pool_pages
        self._groups = groups
        self._tables: dict[int, _Table] = {}

    def assign(self, spans: list[Span]) -> tuple[list[int], list[TableWrite]]:
        """Returns the table of each span, and the writes that must come before they are read."""
        keys = [id(span.sequence.pages) for span in spans]
        if keys != [*self._tables]:
            self._replace_tables({id(span.sequence.pages): span.sequence.pages for span in spans})
        indices, writes, groups = [], [], self._groups
        for span, key in zip(spans, keys, strict=True):
            table, place = self._tables[key], span.start // PAGE_TOKENS * groups
            pages, written = table.pages, table.written
            last = (span.end - 1) // PAGE_TOKENS * groups + groups - 1
            if (
                len(written) != len(pages)
                or written[place] != pages[place]
                or written[last] != pages[last]
            ):
                first = min(place, len(written))
                changed = pages[first:]
                writes.append(
                    TableWrite(table.index, first, self._checked(changed, pages[place : last + 1]))
                )
                written[first:] = changed
            indices.append(table.index)
        return indices, writes

    def forget(self) -> None:
        """Forgets what the shards hold, for when the last writes may not have been made."""
        self._tables = {}

    def _replace_tables(self, lists: dict[int, list[int]]) -> None:
        kept = {key: self._tables[key] for key in lists.keys() & self._tables.keys()}
        free = iter(sorted(set(range(len(lists))) - {table.index for table in kept.values()}))
        self._tables = {key: kept.get(key) or _Table(next(free), own) for key, own in lists.items()}

    def _checked(self, pages: list[int], own: list[int]) -> list[int]:
        # The kernels check no bounds, and a stray access would end the process.
        if not own or min(own) < 0 or min(pages) < NO_PAGE or max(pages) >= self._pool_pages:
            raise IndexError("A sequence names a page outside the pool.")
        return [max(page, 0) for page in pages] if NO_PAGE in pages else pages
