"""Tracks which ranks hold which prefixes, from their cache events. It is only ever a hint."""

from bisect import bisect_left
from collections.abc import Container, Hashable
from typing import Generic, TypeVar

from wire_protocol.cache_groups import CacheGroups, group_key

Holder = TypeVar("Holder", bound=Hashable)


class PrefixIndex(Generic[Holder]):
    """Ranks evict a prefix from its end, so one that holds a page also holds those before it.

    That is not so in a sliding window, where a prefix counts only if its last window is whole.
    """

    def __init__(self) -> None:
        self.groups = CacheGroups()  # Every rank runs the same model, and so has the same.
        self._holders: dict[bytes, dict[Holder, None]] = {}
        self._keys: dict[Holder, set[bytes]] = {}

    def update(self, holder: Holder, changes: dict[bytes, bool]) -> None:
        keys = self._keys.setdefault(holder, set())
        for key, cached in changes.items():
            if cached:
                keys.add(key)
                self._holders.setdefault(key, {})[holder] = None
            elif key in keys:
                keys.remove(key)
                self._remove(holder, key)

    def forget(self, holder: Holder) -> None:
        for key in self._keys.pop(holder, ()):
            self._remove(holder, key)

    def depth(self, holder: Holder, keys: list[bytes], limit: int) -> int:
        """Returns how many of the first `limit` keys the holder has."""
        return self._depth(self._keys.get(holder, ()), keys, limit)

    def deepest(self, keys: list[bytes]) -> tuple[int, dict[Holder, None]]:
        """Returns the length of the longest held prefix, and its holders, the latest last."""
        if not (depth := self._depth(self._holders, keys, len(keys))):
            return 0, {}
        group = max(self.groups.indexed, default=0)
        return depth, self._holders.get(group_key(keys[depth - 1], group), {})

    def _depth(self, held: Container[bytes], keys: list[bytes], limit: int) -> int:
        groups = self.groups
        if 0 not in groups.sliding:
            if not limit or keys[0] not in held:
                return 0
            limit = bisect_left(keys, True, hi=limit, key=lambda key: key not in held)
        if not groups.sliding:
            return limit
        return groups.with_whole_windows(keys, limit, held, groups.indexed)

    def _remove(self, holder: Holder, key: bytes) -> None:
        del self._holders[key][holder]
        if not self._holders[key]:
            del self._holders[key]
