"""Gives each sequence its pages, from the prefix cache where it can, and moves its windows."""

from collections.abc import Iterable

from engine_core.batch import NO_PAGE, PAGE_TOKENS, Sequence, hide_from_collector
from engine_core.kv_cache.page_allocator import PageAllocator
from engine_core.kv_cache.page_keys import extend_keys, page_key
from wire_protocol.cache_groups import CacheGroups, group_key


class PagePool(PageAllocator):
    """A sequence holds the cells that its next query sees, and those that it is about to write.

    A page that a window has left stays cached, so a prefix of any length can still be a hit.
    """

    def __init__(
        self,
        total: int,
        fingerprint: str,
        page_tokens: int = PAGE_TOKENS,
        groups: CacheGroups = CacheGroups(),  # noqa: B008 (frozen)
    ) -> None:
        super().__init__(total, groups)
        self.page_tokens = page_tokens
        self._count = groups.count
        self.longest_tokens = groups.longest(total) * page_tokens
        self._fingerprint = fingerprint
        self._copies: list[tuple[int, int]] = []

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

    def cells(self, tokens: int) -> list[int]:
        return self.groups.cells(tokens, self.page_tokens)

    def cell_keys(self, sequence: Sequence, cells: Iterable[int]) -> list[bytes]:
        keys, count = self.keys(sequence), self._count
        return [group_key(keys[cell // count], cell % count) for cell in cells]

    def bytes_of(self, cells: Iterable[int], tokens: int) -> int:
        """Returns the size of the KV in those cells, of a sequence that has `tokens`."""
        size, count, each = self.page_tokens, self._count, self.groups.token_bytes
        return sum(min(size, tokens - cell // count * size) * each[cell % count] for cell in cells)

    def lookup(self, sequence: Sequence, limit: int) -> list[int]:
        """Returns the pages that already hold the start of `sequence`, up to `limit` tokens."""
        groups, keys = self.groups, self.keys(sequence)[: limit // self.page_tokens]
        full = range(groups.count - len(groups.sliding))
        depth = min((len(self._find_in(group, keys)) for group in full), default=len(keys))
        depth = groups.with_whole_windows(keys, depth, self._page_of, groups.sliding)
        pages = [NO_PAGE] * (depth * groups.count)
        for group in range(groups.count):
            first = groups.first_seen(group, depth)
            self._place(pages, group, first, self._find_in(group, keys[first:depth]))
        return pages

    def admit(self, sequence: Sequence, reuse_limit: int, spare: int) -> bool:
        """Gives a prompt the pages to compute all its tokens, if that leaves `spare` available.

        A sliding window gets only its allowance, which `advance` then moves along the prompt.
        """
        groups, end = self.groups, self.pages_for(len(sequence.tokens))
        reused = self.lookup(sequence, reuse_limit)
        depth = len(reused) // groups.count
        reserved = min(end, depth + groups.allowance) if groups.sliding else end
        new = [range(depth, reserved if g in groups.sliding else end) for g in range(groups.count)]
        if admitted := self._admit(sequence, reused, new, spare):
            sequence.unreserved = end - reserved
        return admitted

    def admit_handoff(self, sequence: Sequence, spare: int) -> bool:
        """Gives `sequence` the pages that decode needs, if that leaves `spare` available.

        Nothing is computed from them yet, so each group reuses whatever it has cached.
        """
        groups, keys, end = self.groups, self.keys(sequence), self.pages_for(len(sequence.tokens))
        reused, new = [NO_PAGE] * (end * groups.count), []
        for group in range(groups.count):
            first = groups.first_seen(group, len(sequence.tokens) // self.page_tokens)
            self._place(reused, group, first, found := self._find_in(group, keys[first:]))
            new.append(range(first + len(found), end))
        return self._admit(sequence, reused, new, spare)

    def reserved_tokens(self, sequence: Sequence) -> int:
        """Returns how far an admitted prompt can be computed with the pages that it has now."""
        reserved = self.pages_for(len(sequence.tokens)) - sequence.unreserved
        return min(len(sequence.tokens), reserved * self.page_tokens)

    def targets(self, sequence: Sequence, tokens: int) -> dict[int, int]:
        """Returns a page to pull into, for each cell that a new sequence lacks after `tokens`.

        A window lends its first new pages, which `arrive` moves into place. Until then, the
        sequence can still be computed from where it is.
        """
        count, end, targets = self._count, self.pages_for(tokens), {}
        for group in range(count):
            first, pages = self._after_pull(sequence, group, tokens)
            for index, page in zip(range(first, end), pages, strict=False):
                if page not in self._key_of:
                    targets[index * count + group] = page
        return targets

    def arrive(self, sequence: Sequence, tokens: int) -> None:
        """Records that the pages from `targets` now hold their KV."""
        if sliding := self.groups.sliding:
            start, end = sequence.computed // self.page_tokens, self.pages_for(len(sequence.tokens))
            moved = {group: self._after_pull(sequence, group, tokens) for group in sliding}
            reserved = min(end, *(first + len(pages) for first, pages in moved.values()))
            for group, (first, pages) in moved.items():
                self._place(sequence.pages, group, start, [NO_PAGE] * (end - start))
                self._place(sequence.pages, group, first, pages[: reserved - first])
                self.release(pages[reserved - first :])
            sequence.unreserved = end - reserved
        self.advance(sequence, tokens)

    def still_has(self, sequence: Sequence, tokens: int) -> bool:
        """Whether no window has moved past what it takes to go on after `tokens`."""
        return all(sequence.pages[cell] != NO_PAGE for cell in self.cells(tokens))

    def share(self, source: Sequence, target: Sequence, tokens: int) -> None:
        """Starts `target` on the KV of the first `tokens` of `source`."""
        target.pages = source.pages[: self.pages_for(tokens) * self._count]
        target.page_keys = source.page_keys[: tokens // self.page_tokens]
        hide_from_collector(target.pages)
        hide_from_collector(target.page_keys)
        target.computed = tokens
        self.hold(target.pages)

    def grow(self, sequence: Sequence, position: int) -> bool:
        """Makes room to write the KV of the first position that has none yet, if there is any."""
        pages, count = sequence.pages, self._count
        if (first := position // self.page_tokens * count) == len(pages):
            return self._append(sequence, spare=0)
        if self._is_private(pages[first]) and (
            count == 1 or all(map(self._is_private, pages[first : first + count]))
        ):
            return True
        if self.available < count:
            return False
        for cell in range(first, first + count):
            # Copy on write. The copy inherits the reference to its source, and takes one of its
            # own to its target, so neither can be reused before it has run.
            self._copies.append((pages[cell], page := self._allocate()))
            self.hold([page])
            pages[cell] = page
        return True

    def extend(self, sequence: Sequence, end: int, drafted: int, spare: int) -> int:
        """Makes room, after `grow`, for draft tokens from `end` on, and returns how many fit."""
        needed = self.pages_for(end + drafted) * self._count
        while len(sequence.pages) < needed and self._append(sequence, spare):
            pass
        return min(drafted, len(sequence.pages) // self._count * self.page_tokens - end)

    def take_copies(self) -> list[tuple[int, int]]:
        """Returns the pending page copies. Release both pages of each once it has run."""
        copies, self._copies = self._copies, []
        return copies

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records that the KV up to `computed` is right, caches its full pages, and slides."""
        start, end = sequence.computed // self.page_tokens, computed // self.page_tokens
        sequence.computed = computed
        if start == end:
            return
        for group in range(self._count):
            # Until a prompt has its last pages, no other may take a hold on its window, as the
            # pages that it leaves behind must pay for those ahead.
            if not sequence.unreserved or group not in self.groups.sliding:
                self._publish_range(sequence, group, start, end)
        if self.groups.sliding:
            self._slide(sequence, start, end)

    def keep_tail(self, sequence: Sequence) -> None:
        """Opens a finished sequence's last, partly filled page to the turn that continues it."""
        index, filled = divmod(sequence.computed, self.page_tokens)
        pages = self._pages_at(sequence, index)
        if index and 0 < filled < PAGE_TOKENS and all(map(self._is_private, pages)):
            for page, key in zip(pages, self._tail_keys(sequence, index, filled), strict=True):
                self._publish(page, key)

    def reuse_tail(self, sequence: Sequence, reuse_limit: int) -> None:
        """Starts a sequence that was just admitted on a copy of a page from `keep_tail`."""
        index = sequence.computed // self.page_tokens
        most = min(PAGE_TOKENS - 1, reuse_limit - sequence.computed) if index else 0
        for filled in range(most, 0, -1):
            tails = self.find(self._tail_keys(sequence, index, filled))
            if len(tails) == self._count:
                self.hold(tails + (own := self._pages_at(sequence, index)))
                self._copies += zip(tails, own, strict=True)
                sequence.computed += filled
                return

    def _admit(self, sequence: Sequence, pages: list[int], new: list[range], spare: int) -> bool:
        """Holds the cached `pages`, and adds those at the `new` indices of each group."""
        if sum(map(len, new)) + spare + sum(p in self._cached for p in pages) > self.available:
            return False
        self.hold(pages)
        pages += [NO_PAGE] * (self.pages_for(len(sequence.tokens)) * len(new) - len(pages))
        for group, indices in enumerate(new):
            self._place(pages, group, indices.start, [self._allocate() for _ in indices])
        sequence.pages = pages
        sequence.computed = min(indices.start for indices in new) * self.page_tokens
        return True

    def _slide(self, sequence: Sequence, start: int, end: int) -> None:
        """Lets go of the pages that the windows leave between those indices. They stay cached."""
        groups, pages = self.groups, sequence.pages
        left: list[int] = []
        for group in groups.sliding:
            first, last = groups.first_seen(group, start), groups.first_seen(group, end)
            if sequence.unreserved:
                self._publish_range(sequence, group, first, last)
            left += range(first * groups.count + group, last * groups.count, groups.count)
        self.release([pages[cell] for cell in sorted(left)])
        for cell in left:
            pages[cell] = NO_PAGE
        if sequence.unreserved:
            self._reserve_ahead(sequence, end)

    def _reserve_ahead(self, sequence: Sequence, computed_pages: int) -> None:
        groups, total = self.groups, self.pages_for(len(sequence.tokens))
        for index in range(total - sequence.unreserved, total):
            if index > computed_pages + groups.ahead or self.available < len(groups.sliding):
                return
            for group in groups.sliding:
                sequence.pages[index * groups.count + group] = self._allocate()
            sequence.unreserved -= 1
        for group in groups.sliding:
            first = groups.first_seen(group, computed_pages)
            self._publish_range(sequence, group, first, computed_pages)

    def _after_pull(self, sequence: Sequence, group: int, tokens: int) -> tuple[int, list[int]]:
        """Returns where a group's uncomputed pages will start once `tokens` are in, and those."""
        start, count = sequence.computed // self.page_tokens, self._count
        pages = [page for page in sequence.pages[start * count + group :: count] if page != NO_PAGE]
        return max(start, self.groups.first_seen(group, tokens // self.page_tokens)), pages

    def _append(self, sequence: Sequence, spare: int) -> bool:
        if fits := self.available >= self._count + spare:
            sequence.pages += [self._allocate() for _ in range(self._count)]
        return fits

    def _place(self, pages: list[int], group: int, first: int, own: list[int]) -> None:
        count = self._count
        pages[first * count + group : (first + len(own)) * count : count] = own

    def _pages_at(self, sequence: Sequence, index: int) -> list[int]:
        return sequence.pages[index * self._count : (index + 1) * self._count]

    def _find_in(self, group: int, keys: list[bytes]) -> list[int]:
        return self.find((group_key(key, group) for key in keys) if group else keys)

    def _tail_keys(self, sequence: Sequence, index: int, filled: int) -> list[bytes]:
        start = index * self.page_tokens
        tokens = sequence.tokens[start : start + filled]
        key = page_key(self.keys(sequence)[index - 1], tokens, start, sequence.request)
        return [group_key(key, group) for group in range(self._count)]

    def _publish_range(self, sequence: Sequence, group: int, start: int, end: int) -> None:
        keys, count = self.keys(sequence), self._count
        for index in range(start, end):
            if (page := sequence.pages[index * count + group]) != NO_PAGE:
                self._publish(page, group_key(keys[index], group))
