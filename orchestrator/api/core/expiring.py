"""A bounded store for state that clients open and may never close."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from orchestrator import tenants
from wire_protocol.errors import RequestError

T = TypeVar("T")


class ExpiringStore(Generic[T]):
    """Holds at most `capacity` values by id, and drops any that is unused for `idle_seconds`.

    Each tenant has ids of its own, and finds no other's value.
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
        # The keys are (tenant, id), and the entry that has been idle longest comes first.
        self._entries: OrderedDict[tuple[str, str], tuple[float, T]] = OrderedDict()

    def add(self, key: str, value: T) -> None:
        tenant = tenants.current()
        if self.pop(key) is None and tenants.is_over(
            self._capacity, len(self._entries) + 1, lambda: len([*self.values()]) + 1, tenant.among
        ):
            problem = f"The server holds its limit of {self._capacity} {self._what}. Close one."
            raise RequestError(problem, status=429)
        self._entries[tenant.name, key] = self._clock(), value

    def get(self, key: str, tenant: str | None = None) -> T | None:
        """Returns a value and renews it. Pass `tenant` only from outside its request's task."""
        self._expire()
        owned = tenants.current().name if tenant is None else tenant, key
        if (entry := self._entries.pop(owned, None)) is None:
            return None
        self._entries[owned] = self._clock(), entry[1]
        return entry[1]

    def pop(self, key: str) -> T | None:
        self._expire()
        entry = self._entries.pop((tenants.current().name, key), None)
        return entry[1] if entry else None

    def values(self, of_all_tenants: bool = False) -> Iterator[T]:
        self._expire()
        name, entries = tenants.current().name, self._entries.items()
        return (value for (owner, _), (_, value) in entries if of_all_tenants or owner == name)

    def _expire(self) -> None:
        cutoff = self._clock() - self._idle_seconds
        while self._entries and next(iter(self._entries.values()))[0] <= cutoff:
            self._entries.popitem(last=False)
