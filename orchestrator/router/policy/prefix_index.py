"""Tracks which ranks hold which prefixes, from their cache events. It is only ever a hint."""

from bisect import bisect_left
from collections.abc import Hashable
from typing import Generic, TypeVar

Holder = TypeVar("Holder", bound=Hashable)


class PrefixIndex(Generic[Holder]):
    """Ranks evict a prefix from its end, so one that holds a page also holds those before it."""

    def __init__(self) -> None:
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
        held = self._keys.get(holder, ())
        if not limit or keys[0] not in held:
            return 0
        return bisect_left(keys, True, hi=limit, key=lambda key: key not in held)

    def deepest(self, keys: list[bytes]) -> tuple[int, dict[Holder, None]]:
        """Returns the length of the longest held prefix, and its holders, the latest last."""
        depth = bisect_left(keys, True, key=lambda key: key not in self._holders)
        return depth, self._holders.get(keys[depth - 1], {}) if depth else {}

    def _remove(self, holder: Holder, key: bytes) -> None:
        del self._holders[key][holder]
        if not self._holders[key]:
            del self._holders[key]
