"""Tracks whose request is being handled. The tenant is set once, where the key is checked."""

import hashlib
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tenant:
    """The holder of one key. On a server with no key, every client is the default one."""

    name: str = ""
    among: int = 1  # how many API keys the server has
    is_admin: bool = False

    def oversees(self, owner: str) -> bool:
        """Whether this tenant may list and abort the requests of the tenant named `owner`."""
        # The engine wire has no key, so its requests go to the API key if there is only one.
        return self.is_admin or owner == self.name or (not owner and self.among == 1)


_ANYONE = Tenant()
_tenant: ContextVar[Tenant] = ContextVar("tenant", default=_ANYONE)
current = _tenant.get
begin = _tenant.set  # The tenant holds in the calling task, and in the tasks that it starts.


def name_of(key: str) -> str:
    """Returns a key's tenant name, a digest that all processes share and that hides the key."""
    data = key.encode(errors="surrogateescape")
    return hashlib.blake2b(data, digest_size=8, person=b"twinpool tenant").hexdigest()


def is_over(limit: int, total: int, own: Callable[[], int], among: int) -> bool:
    """Whether to refuse a tenant: `total > limit and own > ceil(limit / among)`.

    Both amounts include the new request. One tenant may fill the limit, but each other can still
    have an equal share. So the API keys together hold about twice the limit at most.
    """
    return total > limit and own() > math.ceil(limit / among)
