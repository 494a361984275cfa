"""Mirrors one rank's prefix cache under the router's own page keys. It is only ever a hint.

A rank is assumed to keep the sequences that it ran last, as far as its pool holds them. Its KV
events, if it has any, add what other routers sent it, and remove what it has really evicted.
"""

import base64
from collections import Counter, OrderedDict
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from engine_core.kv_cache.page_keys import page_key, root_key
from orchestrator.backends.tokens.kv_events import BlockHash, KvEvent
from orchestrator.router.pass_through import BLOCK_BYTES, BYTES_PER_TOKEN, REMEMBERED_BLOCKS
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

# Pages have one size, whatever the engine's blocks, as one index serves all workers and prompts.
PAGE_TOKENS = BLOCK_BYTES // BYTES_PER_TOKEN
FINGERPRINT = ""

_NO_OTHER_INPUTS = TokenizedGenerateReqInput(sampling_params=SamplingParams())


class Salts:
    """The engine's `cache_salt` is the root of a prompt's page keys, which covers its tenant.

    So tenants never share a block, and a KV event says which chain of keys it begins.
    """

    def __init__(self) -> None:
        self.epoch = ""  # Each flush changes this, which puts all earlier blocks out of reach.

    def of(self, request: TokenizedGenerateReqInput) -> str:
        return f"{base64.urlsafe_b64encode(root_key(request, FINGERPRINT)).decode()}.{self.epoch}"

    def root(self, salt: Any) -> bytes | None:
        encoded, dot, epoch = str(salt).partition(".")
        try:
            return base64.urlsafe_b64decode(encoded) if dot and epoch == self.epoch else None
        except ValueError:  # A request that passed through has a salt of its client's choice.
            return None


@dataclass(slots=True)
class _Block:
    """One of the engine's blocks. The tokens from `start` to `end` follow the last full page."""

    key: bytes  # This names the last full page up to the block's end, or the root.
    tokens: list[int]
    start: int
    end: int
    pages: tuple[bytes, ...] = ()  # These end within the block.
    copies: int = 1  # An engine may hold a block twice, and reports each.


class CacheMirror:
    def __init__(self, salts: Salts, kv_tokens: int | None, block_tokens: int) -> None:
        self._salts = salts
        self._most_pages = kv_tokens // PAGE_TOKENS if kv_tokens else REMEMBERED_BLOCKS
        self._block_tokens = block_tokens
        self._pages: OrderedDict[bytes, None] = OrderedDict()  # The oldest comes first.
        self._blocks: dict[BlockHash, _Block] = {}
        # Blocks that are longer than a page may differ only after it, and so both hold it.
        self._holders = Counter[bytes]()
        self._group: int | None = None  # This group's layers attend to the whole prefix.
        self._changes: dict[bytes, bool] = {}

    def __len__(self) -> int:
        return len(self._pages)

    def take_changes(self) -> dict[bytes, bool]:
        changes, self._changes = self._changes, {}
        return changes

    def cached_tokens(self, keys: list[bytes]) -> int:
        return PAGE_TOKENS * len(list(takewhile(self._pages.__contains__, keys)))

    def assume(self, keys: list[bytes], tokens: int) -> None:
        """Notes that the rank has computed the first `tokens` of the sequence with these keys."""
        if self._block_tokens:
            self._add(keys[: (tokens - tokens % self._block_tokens) // PAGE_TOKENS])

    def apply(self, events: list[KvEvent], follows_gap: bool) -> None:
        if follows_gap:  # Their removal may have been missed. Their pages age like assumed ones.
            self._blocks.clear()
            self._holders.clear()
        for event in events:
            if event.type == "AllBlocksCleared":
                self.clear()
            elif event.medium not in (None, "GPU"):  # The engines call the main pool this on CPUs.
                continue
            elif event.type == "BlockStored":
                self._store(event)
            elif event.type == "BlockRemoved" and (event.group_idx or 0) == self._group:
                self._remove(event.block_hashes)

    def clear(self) -> None:
        self._changes |= dict.fromkeys(self._pages, False)
        self._pages.clear()
        self._blocks.clear()
        self._holders.clear()

    def _store(self, event: KvEvent) -> None:
        is_partial = event.kv_cache_spec_sliding_window or event.kv_cache_spec_kind == "mamba"
        if self._group is None and not is_partial:
            self._group = event.group_idx or 0
        is_whole = len(event.token_ids) == event.block_size * len(event.block_hashes)
        if (event.group_idx or 0) != self._group or not is_whole:
            return
        if event.parent_block_hash is not None:
            parent = self._blocks.get(event.parent_block_hash)
        else:
            root = self._salts.root(event.salt)
            parent = _Block(root, [], 0, 0) if root else None
        if parent is None:
            return
        key, start, end = parent.key, 0, parent.end - parent.start
        tokens, added = parent.tokens[parent.start : parent.end] + event.token_ids, list[bytes]()
        for block_hash in event.block_hashes:
            end, count = end + event.block_size, len(added)
            while start + PAGE_TOKENS <= end:
                key = page_key(key, tokens[start : start + PAGE_TOKENS], 0, _NO_OTHER_INPUTS)
                added.append(key)
                start += PAGE_TOKENS
            if known := self._blocks.get(block_hash):
                known.copies += 1
            else:
                self._blocks[block_hash] = _Block(key, tokens, start, end, tuple(added[count:]))
                self._holders.update(added[count:])
        self._add(added)

    def _remove(self, hashes: list[BlockHash]) -> None:
        for block_hash in hashes:
            if not (block := self._blocks.get(block_hash)):
                continue
            block.copies -= 1
            if not block.copies:
                del self._blocks[block_hash]
                for key in block.pages:
                    self._holders[key] -= 1
                    if not self._holders[key]:
                        del self._holders[key]
                        self._pages.pop(key, None)
                        self._changes[key] = False

    def _add(self, keys: list[bytes]) -> None:
        for key in reversed(keys):  # In this order, a prefix outlives its continuations.
            if key not in self._pages:
                self._pages[key], self._changes[key] = None, True
            self._pages.move_to_end(key)
        while len(self._pages) > self._most_pages:
            self._changes[self._pages.popitem(last=False)[0]] = False
