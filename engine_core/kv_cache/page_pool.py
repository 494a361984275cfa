"""Page accounting: who holds each page of the KV pool, and which pages are worth keeping."""

from collections import OrderedDict

from engine_core.batch import PAGE_TOKENS, Sequence, hide_from_collector
from engine_core.kv_cache.page_keys import extend_keys, page_key
from wire_protocol.ranks import PageCounts


class PagePool:
    """A page is free, cached (findable by its key, and evictable) or held by counted references."""

    def __init__(self, total: int, fingerprint: str, page_tokens: int = PAGE_TOKENS) -> None:
        self.total = total
        self.page_tokens = page_tokens
        self.generation = 0  # This advances whenever a cached page is forgotten.
        self._changed_at = [0] * total
        self._cache_changes: dict[bytes, bool] = {}
        self._fingerprint = fingerprint
        self._references = [0] * total
        self._free = list(reversed(range(total)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # The first is the next to be evicted.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._copies: list[tuple[int, int]] = []

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def counts(self) -> PageCounts:
        held = self.total - self.available
        return PageCounts(self.total, len(self._free), len(self._cached), held)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def keys(self, sequence: Sequence) -> list[bytes]:
        return extend_keys(
            sequence.page_keys,
            sequence.tokens,
            sequence.request,
            self._fingerprint,
            self.page_tokens,
        )

    def find(self, keys: list[bytes]) -> list[int]:
        """Returns the pages for the leading keys that are known."""
        found = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            found.append(page)
        return found

    def lookup(self, sequence: Sequence, limit: int) -> list[int]:
        """Returns the pages that already hold the start of `sequence`, up to `limit` tokens."""
        return self.find(self.keys(sequence)[: limit // self.page_tokens])

    def unchanged_since(self, pages: list[int], generation: int) -> bool:
        return all(0 <= p < self.total and self._changed_at[p] <= generation for p in pages)

    def take_cache_changes(self) -> dict[bytes, bool]:
        changes, self._cache_changes = self._cache_changes, {}
        return changes

    def retell_cache(self) -> None:
        """Makes the next changes list every cached page, for a router that has missed some."""
        self._cache_changes = dict.fromkeys(self._page_of, True)

    def admit(self, sequence: Sequence, reuse_limit: int, spare: int) -> bool:
        """Gives `sequence` pages for all its tokens, if that leaves `spare` available."""
        reused = self.lookup(sequence, reuse_limit)
        missing = self.pages_for(len(sequence.tokens)) - len(reused)
        if missing + spare + sum(page in self._cached for page in reused) > self.available:
            return False
        self.hold(reused)
        sequence.pages = reused + [self._allocate() for _ in range(missing)]
        sequence.computed = len(reused) * self.page_tokens
        return True

    def share(self, source: Sequence, target: Sequence, tokens: int) -> None:
        """Starts `target` on the KV of the first `tokens` of `source`."""
        target.pages = source.pages[: self.pages_for(tokens)]
        target.page_keys = source.page_keys[: tokens // self.page_tokens]
        hide_from_collector(target.pages)
        hide_from_collector(target.page_keys)
        target.computed = tokens
        self.hold(target.pages)

    def grow(self, sequence: Sequence, position: int) -> bool:
        """Makes room to write the KV of the first position that has none yet, if there is any."""
        index = position // self.page_tokens
        if index < len(sequence.pages) and self._is_private(sequence.pages[index]):
            return True
        if not self.available:
            return False
        page = self._allocate()
        if index == len(sequence.pages):
            sequence.pages.append(page)
        else:
            # Copy on write. The copy inherits the reference to its source, and takes one of its
            # own to its target, so neither can be reused before it has run.
            self._copies.append((sequence.pages[index], page))
            self.hold([page])
            sequence.pages[index] = page
        return True

    def extend(self, sequence: Sequence, end: int, drafted: int, spare: int) -> int:
        """Makes room, after `grow`, for draft tokens from `end` on, and returns how many fit."""
        needed = self.pages_for(end + drafted)
        while len(sequence.pages) < needed and self.available > spare:
            sequence.pages.append(self._allocate())
        return min(drafted, len(sequence.pages) * self.page_tokens - end)

    def take_copies(self) -> list[tuple[int, int]]:
        """Returns the pending page copies. Release both pages of each once it has run."""
        copies, self._copies = self._copies, []
        return copies

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records that the KV up to `computed` is right, and opens its full pages to reuse."""
        index = sequence.computed // self.page_tokens
        while index < computed // self.page_tokens:
            self._publish(sequence.pages[index], self.keys(sequence)[index])
            index += 1
        sequence.computed = computed

    def keep_tail(self, sequence: Sequence) -> None:
        """Opens a finished sequence's last, partly filled page to the turn that continues it."""
        index, filled = divmod(sequence.computed, self.page_tokens)
        if index and 0 < filled < PAGE_TOKENS and self._is_private(page := sequence.pages[index]):
            self._publish(page, self._tail_key(sequence, index, filled))

    def reuse_tail(self, sequence: Sequence, reuse_limit: int) -> None:
        """Starts a sequence that was just admitted on a copy of a page from `keep_tail`."""
        index = sequence.computed // self.page_tokens
        most = min(PAGE_TOKENS - 1, reuse_limit - sequence.computed) if index else 0
        for filled in range(most, 0, -1):
            if (tail := self._page_of.get(self._tail_key(sequence, index, filled))) is not None:
                self.hold([tail, sequence.pages[index]])
                self._copies.append((tail, sequence.pages[index]))
                sequence.computed += filled
                return

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._references[page] += 1
            self._cached.pop(page, None)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A prefix then outlives its continuations.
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

    def _tail_key(self, sequence: Sequence, index: int, filled: int) -> bytes:
        start = index * self.page_tokens
        tokens = sequence.tokens[start : start + filled]
        return page_key(self.keys(sequence)[index - 1], tokens, start, sequence.request)

    def _publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key
            self._cache_changes[key] = True

    def _is_private(self, page: int) -> bool:
        return self._references[page] == 1 and page not in self._key_of

    def _forget(self, page: int) -> None:
        key = self._key_of.pop(page)
        del self._page_of[key]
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
