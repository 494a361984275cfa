"""Turns a request that has bootstrap fields into one leg of a handoff.

The dialects drop those fields, as a router must. Here they are read before the dialect runs, and
meet each of its prompts again as the prompt is submitted.
"""

import contextlib
import hashlib
import time
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from orchestrator import tenants
from orchestrator.api.core.fields import Fields
from orchestrator.api.errors import check_size, invalid
from orchestrator.router.contract import Listener, RequestHandle, Route
from orchestrator.standalone.channel import WorkerChannel
from wire_protocol.config import limits
from wire_protocol.dispatch import Leg, Phase
from wire_protocol.ranks import Role
from wire_protocol.request import BOOTSTRAP_FIELDS, Address, TokenizedGenerateReqInput
from wire_protocol.rooms import DEFAULT_BOOTSTRAP_PORT

THIS_HOST = ("127.0.0.1", "::1", "localhost")


@dataclass(slots=True)
class LegHandle:
    handle: RequestHandle
    leg: Leg

    @property
    def met(self) -> bool:
        route = self.handle.route(0)
        return route.handoff_ms is not None or route.attempts > 1

    def stop(self, choice: int) -> None:
        self.handle.stop(choice)

    def cancel(self) -> None:
        self.handle.cancel()

    def route(self, choice: int) -> Route:
        """Returns the route without the other worker, which only the router knows."""
        other = "prefill" if self.leg.phase == Phase.DECODE else "decode"
        return replace(
            self.handle.route(choice),
            bootstrap_host=self.leg.bootstrap.host,
            bootstrap_port=self.leg.bootstrap.port,
            bootstrap_room=str(self.leg.room),
            **{f"{other}_worker": None, f"{other}_dp_rank": None},
        )


@dataclass(slots=True)
class _Call:
    """The legs of one HTTP request."""

    legs: list[Leg]  # With none, the request runs whole.
    is_listed: bool = False  # If not, prompt i uses the one room plus i.
    opened: list[int] = field(default_factory=list)
    handles: dict[int, LegHandle] = field(default_factory=dict)


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


class Legs:
    def __init__(self, channel: WorkerChannel, peers: Collection[str]) -> None:
        self._channel, self._pairing = channel, channel.pairing
        self._phase = Phase.PREFILL if channel.role is Role.PREFILL else Phase.DECODE
        self._hosts = {_bare(host) for host in (*THIS_HOST, channel.address.host, *peers)}

    @contextlib.contextmanager
    def reading(self, body: Mapping[str, Any]) -> Iterator[None]:
        """Holds a request's rooms for as long as it is handled, however that ends."""
        call = self._read(Fields({name: body.get(name) for name in BOOTSTRAP_FIELDS}))
        reset = _call.set(call)
        try:
            for leg in call.legs:
                self._open(call, leg)
            yield
        finally:
            _call.reset(reset)
            for room in call.opened:
                self._pairing.close(room, met=room in call.handles and call.handles[room].met)

    def submit(self, request: TokenizedGenerateReqInput, listener: Listener) -> RequestHandle:
        """Submits the next prompt of the HTTP request, as a leg if that request has rooms."""
        call, router = _call.get(), self._channel.router
        if request.output_ids or not call or not call.legs:
            return router.submit(request, listener)
        index = len(call.handles)  # With n > 1, the prompt is prefilled once, in its first room.
        if index < len(call.legs):
            leg = call.legs[index]
        elif call.is_listed:
            raise invalid("bootstrap_room", "needs one room for each prompt")
        else:
            leg = replace(call.legs[0], room=call.legs[0].room + index)
            self._open(call, leg)
        self._pairing.watch(leg.room, listener.on_error)
        self._channel.greet(leg.bootstrap)
        handle = router.submit(request, listener, replace(leg, pairing=_digest(request)))
        call.handles[leg.room] = LegHandle(handle, leg)
        return call.handles[leg.room]

    def _open(self, call: _Call, leg: Leg) -> None:
        bootstrap = leg.bootstrap if self._phase == Phase.DECODE else None
        self._pairing.open(leg.room, time.monotonic(), bootstrap)
        call.opened.append(leg.room)

    def _read(self, fields: Fields) -> _Call:
        if not any(name in fields for name in BOOTSTRAP_FIELDS):
            return _Call([])
        given = fields.require("bootstrap_room", int | list[int])
        rooms = given if isinstance(given, list) else [given]
        check_size("bootstrap_room", len(rooms), limits.MAX_BATCH_CHOICES, "rooms")
        if not rooms or not all(0 <= room < 2**63 for room in rooms):
            raise invalid("bootstrap_room", "must be from 0 to 2^63 - 1")
        hosts = _column(fields, "bootstrap_host", str, len(rooms))
        ports = _column(fields, "bootstrap_port", int, len(rooms))
        legs = [
            Leg(self._phase, room, self._bootstrap(host, port))
            for room, host, port in zip(rooms, hosts, ports, strict=True)
        ]
        return _Call(legs, isinstance(given, list))

    def _bootstrap(self, host: str | None, port: int | None) -> Address:
        if self._phase == Phase.PREFILL:
            return self._channel.address  # The router may know it by another name.
        if host is None:
            raise invalid("bootstrap_host", "is required")
        if _bare(host) not in self._hosts:
            problem = f"{host[:100]!a} is not a peer of this worker. List it with --peer"
            raise invalid("bootstrap_host", problem)
        if port is not None and not 0 < port < 65536:
            raise invalid("bootstrap_port", "must be from 1 to 65535")
        return Address(_bare(host), port or DEFAULT_BOOTSTRAP_PORT)


def _digest(request: TokenizedGenerateReqInput) -> bytes:
    """Hashes what the two legs of a request must agree on."""
    agreed = (
        request.input_ids,
        request.input_digests,
        request.cache_salt,
        # A router may hold a different key for each worker, where each has only one.
        request.tenant if tenants.current().among > 1 else "",
        request.sampling_params.n,
    )
    return hashlib.sha256(msgspec.msgpack.encode(agreed)).digest()


def _column(fields: Fields, name: str, kind: Any, size: int) -> list[Any]:
    given = fields.take(name, kind | list[kind | None])
    if not isinstance(given, list):
        return [given] * size
    if len(given) != size:
        raise invalid(name, f"has {len(given)} values for {size} rooms")
    return given


def _bare(host: str) -> str:
    return host.lower().removeprefix("[").removesuffix("]")
