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
from orchestrator.router.contract import RequestHandle, Route
from orchestrator.standalone.pairing import Rooms
from wire_protocol.config import limits
from wire_protocol.dispatch import Leg, Phase
from wire_protocol.request import BOOTSTRAP_FIELDS, Address, TokenizedGenerateReqInput
from wire_protocol.rooms import DEFAULT_BOOTSTRAP_PORT

THIS_HOST = ("127.0.0.1", "::1", "localhost")


@dataclass(frozen=True, slots=True)
class BootstrapInfo:
    room: int
    bootstrap: Address


@dataclass(slots=True)
class LegHandle:
    handle: RequestHandle
    bootstrap_info: BootstrapInfo
    phase: Phase

    @property
    def met(self) -> bool:
        route = self.handle.route(0)
        return route.handoff_ms is not None or route.attempts > 1

    def stop(self, choice: int) -> None:
        self.handle.stop(choice)

    def cancel(self) -> None:
        self.handle.cancel()

    def route(self, choice: int) -> Route:
        """Leaves out the other worker, which only the router knows."""
        other = "prefill" if self.phase == Phase.DECODE else "decode"
        return replace(
            self.handle.route(choice),
            bootstrap_host=self.bootstrap_info.bootstrap.host,
            bootstrap_port=self.bootstrap_info.bootstrap.port,
            bootstrap_room=str(self.bootstrap_info.room),
            **{f"{other}_worker": None, f"{other}_dp_rank": None},
        )


@dataclass(slots=True)
class _Call:
    """One HTTP request."""

    bootstrap_infos: list[BootstrapInfo]
    is_listed: bool  # else its one room is counted up from, a prompt at a time
    opened: list[int] = field(default_factory=list)
    handles: dict[int, LegHandle] = field(default_factory=dict)


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


class Legs:
    def __init__(self, rooms: Rooms, phase: Phase, own: Address, peers: Collection[str]) -> None:
        self._rooms = rooms
        self._phase = phase
        self._own = own
        self._hosts = {_bare(host) for host in (*THIS_HOST, own.host, *peers)}

    @contextlib.contextmanager
    def reading(self, body: Mapping[str, Any]) -> Iterator[None]:
        """Holds a request's rooms for as long as it is handled, however that ends."""
        call = self._read(Fields({name: body.get(name) for name in BOOTSTRAP_FIELDS}))
        reset = _call.set(call)
        try:
            for bootstrap_info in call.bootstrap_infos if call else ():
                self._open(bootstrap_info)
            yield
        finally:
            _call.reset(reset)
            for room in call.opened if call else ():
                assert call
                self._rooms.close(room, met=room in call.handles and call.handles[room].met)

    def next_bootstrap_info(self) -> BootstrapInfo | None:
        """For the next prompt of the request being handled. None means that it runs whole."""
        if not (call := _call.get()):
            return None
        index = len(call.handles)
        if index < len(call.bootstrap_infos):
            return call.bootstrap_infos[
                index
            ]  # with n > 1, the prompt is read once, in the first room
        if call.is_listed:
            raise invalid("bootstrap_room", "needs one room for each prompt")
        bootstrap_info = BootstrapInfo(
            call.bootstrap_infos[0].room + index, call.bootstrap_infos[0].bootstrap
        )
        self._open(bootstrap_info)
        return bootstrap_info

    def as_leg(self, request: TokenizedGenerateReqInput, bootstrap_info: BootstrapInfo) -> Leg:
        agreed = (
            request.input_ids,
            request.input_digests,
            request.cache_salt,
            # A router may hold a different key for each worker, where each has only one.
            request.tenant if tenants.current().among > 1 else "",
            request.sampling_params.n,
        )
        pairing = hashlib.sha256(msgspec.msgpack.encode(agreed)).digest()
        return Leg(self._phase, bootstrap_info.room, bootstrap_info.bootstrap, pairing)

    def keep(self, handle: RequestHandle, bootstrap_info: BootstrapInfo) -> LegHandle:
        call = _call.get()
        assert call
        call.handles[bootstrap_info.room] = LegHandle(handle, bootstrap_info, self._phase)
        return call.handles[bootstrap_info.room]

    def _open(self, bootstrap_info: BootstrapInfo) -> None:
        call = _call.get()
        assert call
        bootstrap = bootstrap_info.bootstrap if self._phase == Phase.DECODE else None
        self._rooms.open(bootstrap_info.room, time.monotonic(), bootstrap)
        call.opened.append(bootstrap_info.room)

    def _read(self, fields: Fields) -> _Call | None:
        if not any(name in fields for name in BOOTSTRAP_FIELDS):
            return None
        given = fields.require("bootstrap_room", int | list[int])
        rooms = given if isinstance(given, list) else [given]
        check_size("bootstrap_room", len(rooms), limits.MAX_BATCH_CHOICES, "rooms")
        if not rooms or not all(0 <= room < 2**63 for room in rooms):
            raise invalid("bootstrap_room", "must be from 0 to 2^63 - 1")
        hosts = _column(fields, "bootstrap_host", str, len(rooms))
        ports = _column(fields, "bootstrap_port", int, len(rooms))
        bootstrap_infos = [
            BootstrapInfo(room, self._bootstrap(host, port))
            for room, host, port in zip(rooms, hosts, ports, strict=True)
        ]
        return _Call(bootstrap_infos, isinstance(given, list))

    def _bootstrap(self, host: str | None, port: int | None) -> Address:
        if self._phase == Phase.PREFILL:
            return self._own  # whatever the router calls it
        if host is None:
            raise invalid("bootstrap_host", "is required")
        if _bare(host) not in self._hosts:
            problem = f"{host[:100]!a} is not a peer of this worker. List it with --peer"
            raise invalid("bootstrap_host", problem)
        if port is not None and not 0 < port < 65536:
            raise invalid("bootstrap_port", "must be from 1 to 65535")
        return Address(_bare(host), port or DEFAULT_BOOTSTRAP_PORT)


def _column(fields: Fields, name: str, kind: Any, size: int) -> list[Any]:
    given = fields.take(name, kind | list[kind | None])
    if not isinstance(given, list):
        return [given] * size
    if len(given) != size:
        raise invalid(name, f"has {len(given)} values for {size} rooms")
    return given


def _bare(host: str) -> str:
    return host.lower().removeprefix("[").removesuffix("]")
