"""The id that a client sees and that logs carry, for the request being handled."""

import re
import secrets
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass

HEADER = "X-Request-Id"
TRACE_HEADER = "traceparent"
LONGEST_ID = 128

_UNSAFE = re.compile(r"[^A-Za-z0-9._:/=+@-]")


@dataclass(slots=True)
class Caller:
    request_id: str
    traceparent: str | None = None
    minted: int = 0


_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


def begin(headers: Mapping[str, str]) -> None:
    """Call this in the task that handles a request. An id that is unsafe to log is replaced."""
    offered = headers.get(HEADER, "")
    is_sane = 0 < len(offered) <= LONGEST_ID and not _UNSAFE.search(offered)
    trace = headers.get(TRACE_HEADER, "")
    resume(offered if is_sane else _random_id(), trace if trace and trace.isascii() else None)


def resume(request_id: str | None, traceparent: str | None) -> None:
    """Takes up a request that another process began."""
    _caller.set(Caller(request_id, traceparent) if request_id else None)


def headers() -> dict[str, str]:
    """Returns the headers with which another process's `begin` takes up this request."""
    if not (caller := current()):
        return {}
    trace = {TRACE_HEADER: caller.traceparent} if caller.traceparent else {}
    return {HEADER: caller.request_id} | trace


def current() -> Caller | None:
    return _caller.get()


def mint() -> str:
    """Names a reply that the client has not named: the request's id, then `ID-1` and so on."""
    if not (caller := current()):
        return _random_id()
    caller.minted += 1
    return caller.request_id + (f"-{caller.minted - 1}" if caller.minted > 1 else "")


def log_name(reply_id: str | None = None) -> str:
    """Returns a reply's name in logs. It has the request's id too, so a search finds either."""
    name = _UNSAFE.sub("_", (reply_id or "")[: 2 * LONGEST_ID])
    if (caller := current()) and caller.request_id not in name:
        return f"{caller.request_id}/{name}" if name else caller.request_id
    return name or _random_id()


def _random_id() -> str:
    return secrets.token_hex(12)
