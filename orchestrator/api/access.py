"""Decides who may call a route."""

import hmac
from dataclasses import dataclass, field
from functools import lru_cache

from aiohttp import web

from orchestrator.membership import is_loopback
from orchestrator.observability.routes import PAGE_FILES
from wire_protocol.errors import RequestError

_OPEN_PATHS = ("/health", "/ready", *PAGE_FILES)


def key_matches(offered: str, key: str | None) -> bool:
    """Takes the same time wherever the two differ."""
    if not key:
        return False
    return hmac.compare_digest(*(text.encode(errors="surrogateescape") for text in (offered, key)))


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(repr=False)
    admin_key: str | None = field(repr=False)
    loopback_only: bool

    def check(self, http: web.Request) -> None:
        if http.path in _OPEN_PATHS:
            return
        if _is_admin_route(http) and (self.admin_key or self.api_key):
            if not self.admin_key:
                raise RequestError("This route is off. Start with --admin-key.", status=403)
            if not key_matches(_offered_key(http), self.admin_key):
                raise RequestError("This route needs the admin key.", status=401)
        elif self.api_key:
            offered = _offered_key(http)
            if not (key_matches(offered, self.api_key) or key_matches(offered, self.admin_key)):
                raise RequestError("The API key is missing or wrong.", status=401)
        else:
            self._refuse_web_pages(http)

    def _refuse_web_pages(self, http: web.Request) -> None:
        """With no key, any page in the operator's browser could otherwise send requests here."""
        host = http.headers.get("Host", "").lower()
        origin = http.headers.get("Origin")
        if origin is not None and origin.lower().partition("://")[2] != host:
            raise RequestError("Requests from another site's page are refused.", status=403)
        # A page can also point its own name at 127.0.0.1, and so become the same origin.
        if self.loopback_only and host and not _names_loopback(host):
            problem = "Without --api-key, the Host header must be localhost or a loopback address."
            raise RequestError(problem, status=403)


def _is_admin_route(http: web.Request) -> bool:
    is_change = http.method not in ("GET", "HEAD")
    return http.path == "/flush_cache" or (is_change and http.path.startswith("/workers/"))


def _offered_key(http: web.Request) -> str:
    scheme, _, key = http.headers.get("Authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else http.headers.get("X-Goog-Api-Key", "")


@lru_cache(maxsize=8)
def _names_loopback(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(name)
