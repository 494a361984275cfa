"""Decides who may call a route."""

import hmac
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Self

from aiohttp import web

from orchestrator import tenants
from orchestrator.api.http import cors
from orchestrator.api.http.audiences import Audience, audience_of
from orchestrator.tenants import Tenant
from wire_protocol.config.settings import HttpOptions
from wire_protocol.errors import RequestError
from wire_protocol.loopback import is_loopback


def key_matches(offered: str, key: str | None) -> bool:
    """Compares in constant time, so that timing says nothing about the key."""
    if not key:
        return False
    return hmac.compare_digest(*(text.encode(errors="surrogateescape") for text in (offered, key)))


def wrong_key() -> RequestError:
    return RequestError("The API key is missing or wrong.", status=401)


@dataclass(frozen=True)
class Access:
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)
    loopback_only: bool = True
    allowed_origins: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: HttpOptions, loopback_only: bool) -> Self:
        origins = tuple(origin.lower().removesuffix("/") for origin in settings.allowed_origins)
        return cls(settings.api_key, settings.admin_key, loopback_only, origins)

    def admit(self, http: web.Request) -> None:
        """Raises `RequestError` if the caller is refused, and otherwise sets the tenant."""
        audience = audience_of(http)
        if audience is Audience.PUBLIC:
            return
        if audience is Audience.ADMIN and (self.admin_key or self.api_keys):
            if not self.admin_key:
                raise RequestError("This route is off. Start with --admin-key.", status=403)
            if not key_matches(_offered_key(http), self.admin_key):
                raise RequestError("This route needs the admin key.", status=401)
        elif not self.api_keys:
            self._refuse_web_pages(http, audience)
        if self.api_keys:
            if not (tenant := self.tenant_of([_offered_key(http)])):
                raise wrong_key()
            tenants.begin(tenant)

    def tenant_of(self, offers: Iterable[str]) -> Tenant | None:
        """Returns the tenant of the first offer that is a valid key."""
        for offer in offers:
            # The lookup is by digest, so its time says nothing about any key.
            key, tenant = self._holders.get(tenants.name_of(offer), (None, None))
            if key_matches(offer, key):
                return tenant
        return None

    @cached_property
    def _holders(self) -> dict[str, tuple[str, Tenant]]:
        among = len(set(self.api_keys))
        keys = {tenants.name_of(key): key for key in (*self.api_keys, self.admin_key) if key}
        return {n: (key, Tenant(n, among, key == self.admin_key)) for n, key in keys.items()}

    def _refuse_web_pages(self, http: web.Request, audience: Audience) -> None:
        """With no key, any page in the operator's browser could otherwise send requests here."""
        host = http.headers.get("Host", "").lower()
        origin = http.headers.get("Origin")
        if origin is not None and origin.lower().partition("://")[2] != host:
            if audience is Audience.ADMIN:
                raise RequestError("Another site's page may not call an admin route.", status=403)
            if not cors.is_allowed(origin, self.allowed_origins):
                problem = "Requests from another site's page are refused. See --allowed-origins."
                raise RequestError(problem, status=403)
        # A page can also point its own name at 127.0.0.1, and so become the same origin.
        if self.loopback_only and host and not _names_loopback(host):
            problem = "Without --api-key, the Host header must be localhost or a loopback address."
            raise RequestError(problem, status=403)


def _offered_key(http: web.Request) -> str:
    scheme, _, key = http.headers.get("Authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else http.headers.get("X-Goog-Api-Key", "")


@lru_cache(maxsize=8)
def _names_loopback(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(name)
