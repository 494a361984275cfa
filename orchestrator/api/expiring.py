"""State that clients open and may never close."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from wire_protocol.errors import RequestError

T = TypeVar("T")


class ExpiringStore(Generic[T]):
    """At most `capacity` values by id. One that goes unused for `idle_seconds` is dropped.

    A full store refuses the newcomer, so that no client can push out another's state.
    """

    def __init__(
        self,
        what: str,
        capacity: int,
        idle_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._what = what  # plural, for errors
        self._capacity = capacity
        self._idle_seconds = idle_seconds
        self._clock = clock
        self._entries: OrderedDict[str, tuple[float, T]] = OrderedDict()  # longest idle first

    def add(self, key: str, value: T) -> None:
        self._expire()
        if key not in self._entries and len(self._entries) >= self._capacity:
            problem = f"The server holds its limit of {self._capacity} {self._what}. Close one."
            raise RequestError(problem, status=429)
        self._use(key, value)

    def get(self, key: str) -> T | None:
        """Counts as a use."""
        value = self.pop(key)
        if value is not None:
            self._use(key, value)
        return value

    def pop(self, key: str) -> T | None:
        self._expire()
        entry = self._entries.pop(key, None)
        return entry[1] if entry else None

    def values(self) -> Iterator[T]:
        self._expire()
        return (value for _, value in self._entries.values())

    def _use(self, key: str, value: T) -> None:
        self._entries[key] = self._clock(), value
        self._entries.move_to_end(key)

    def _expire(self) -> None:
        cutoff = self._clock() - self._idle_seconds
        while self._entries and next(iter(self._entries.values()))[0] <= cutoff:
            self._entries.popitem(last=False)
