"""Page accounting: who holds each page of the KV pool, and which pages are worth keeping."""

from collections import OrderedDict
from collections.abc import Iterable

from engine_core.batch import NO_PAGE
from engine_core.kv_cache.page_keys import KEY_BYTES
from wire_protocol.cache_groups import CacheGroups
from wire_protocol.ranks import PageCounts


class PageAllocator:
    """A page is free, cached (findable by its key, and evictable) or held by counted references."""

    def __init__(self, total: int, groups: CacheGroups) -> None:
        self.total = total
        self.groups = groups
        self.generation = 0  # This advances whenever a cached page is forgotten.
        self._changed_at = [0] * total
        self._cache_changes: dict[bytes, bool] = {}
        self._references = [0] * total
        self._free = list(reversed(range(total)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # The first is the next to be evicted.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def counts(self) -> PageCounts:
        held = self.total - self.available
        return PageCounts(self.total, len(self._free), len(self._cached), held)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Returns the pages for the leading keys that are known."""
        found = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            found.append(page)
        return found

    def unchanged_since(self, pages: list[int], generation: int) -> bool:
        return all(0 <= p < self.total and self._changed_at[p] <= generation for p in pages)

    def take_cache_changes(self) -> dict[bytes, bool]:
        changes, self._cache_changes = self._cache_changes, {}
        return changes

    def retell_cache(self) -> None:
        """Makes the next changes list every cached page, for a router that has missed some."""
        self._cache_changes = dict.fromkeys(filter(self._is_indexed, self._page_of), True)

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            if page != NO_PAGE:
                self._references[page] += 1
                self._cached.pop(page, None)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A prefix then outlives its continuations.
            if page == NO_PAGE:
                continue
            assert self._references[page] > 0, f"page {page} was released twice"
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page in self._key_of:
                self._cached[page] = None
            else:
                self._free.append(page)

    def flush(self) -> None:
        """Forgets every cached prefix. Held pages stay with their holders."""
        self._free.extend(self._cached)
        self._cached.clear()
        for page in list(self._key_of):
            self._forget(page)

    def _publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key
            if self._is_indexed(key):
                self._cache_changes[key] = True

    def _is_indexed(self, key: bytes) -> bool:
        """Whether the router hears of this page."""
        return len(key) == KEY_BYTES or key[-1] in self.groups.indexed

    def _is_private(self, page: int) -> bool:
        return self._references[page] == 1 and page not in self._key_of

    def _forget(self, page: int) -> None:
        key = self._key_of.pop(page)
        del self._page_of[key]
        if self._is_indexed(key):
            self._cache_changes[key] = False
        self.generation += 1
        self._changed_at[page] = self.generation

    def _allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            self._forget(page)
        self._references[page] = 1
        return page
