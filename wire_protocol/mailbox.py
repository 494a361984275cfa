"""Carries one-way messages between processes that share the cluster secret."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import zmq
import zmq.asyncio
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from wire_protocol.commands import CommandCall
from wire_protocol.dispatch import Dispatch
from wire_protocol.outputs import StepOutput
from wire_protocol.ranks import Abort, Claim, Heartbeat, Hello, PeerList
from wire_protocol.request import Address, Message
from wire_protocol.rooms import AnyRoomMessage

log = logging.getLogger(__name__)

ToRank = Dispatch | Abort | CommandCall | PeerList | Claim
AnyMessage = ToRank | Heartbeat | StepOutput | Hello | AnyRoomMessage

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(AnyMessage).decode

QUEUED_MESSAGES = 50_000  # for each destination; more are dropped
IDLE_SECONDS = 30.0  # an outlet unused for this long is closed
TURN_SECONDS = 0.01  # the longest that queued messages may keep the loop from other work

# These are plain numbers, as each use of an enum's flag costs a microsecond.
_DONTWAIT, _POLLIN = int(zmq.DONTWAIT), int(zmq.POLLIN)
_BLOCKING: Any = zmq.Socket  # a call that cannot wait needs no future


class _ClusterKey:
    """The CURVE key pair that every member derives from the secret, and the only one let in."""

    def __init__(self, secret: bytes) -> None:
        self.private = z85.encode(hashlib.sha256(b"mailbox" + secret).digest())
        self.public = zmq.curve_public(self.private)

    def callback(self, domain: str, key: bytes) -> bool:
        return bool(key == self.public)


@dataclass(slots=True)
class _Outlet:
    socket: zmq.Socket[bytes]
    watcher: asyncio.Task[None] | None
    used: float = 0.0


class Mailbox:
    """A process's ZeroMQ sockets. Sending never blocks, and delivery is not promised."""

    def __init__(
        self,
        host: str,
        secret: bytes,
        on_hangup: Callable[[Address], None] | None = None,
        port: int = 0,  # 0 picks a free one
    ) -> None:
        self._key = _ClusterKey(secret)
        self._on_hangup = on_hangup
        self._outlets: dict[Address, _Outlet] = {}
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.IPV6, ":" in host)
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        # The asyncio authenticator unregisters its file descriptor several turns after closing it,
        # which silences whichever socket has been given that number by then.
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.configure_curve_callback(credentials_provider=self._key)
        self._authenticator.start()
        self._inlet: Any = self._context.socket(zmq.PULL, socket_class=_BLOCKING)
        self._inlet.curve_secretkey = self._key.private
        self._inlet.curve_server = True
        self._signal = self._inlet.fileno()  # edge-triggered: readable only as messages arrive
        self._inlet.bind(f"tcp://{Address(host, port)}")
        endpoint = self._inlet.getsockopt_string(zmq.LAST_ENDPOINT)
        self.address = Address(host, int(endpoint.rpartition(":")[2]))

    async def deliver(self, receive: Callable[[Any], None]) -> None:
        """Hands each incoming message to `receive`, until cancelled.

        Queued messages are handled in one turn of the loop, so that their effects can be batched.
        """
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._signal, arrived.set)
        try:
            while True:
                arrived.clear()
                await (arrived.wait() if self._empty_into(receive) else asyncio.sleep(0))
        finally:
            if not self._inlet.closed:  # or else the number may be another file's
                loop.remove_reader(self._signal)

    def _empty_into(self, receive: Callable[[Any], None]) -> bool:
        """Hands over the queued messages. Returns False if its turn ended first."""
        deadline = time.monotonic() + TURN_SECONDS
        while self._inlet.get(zmq.EVENTS) & _POLLIN:
            try:
                message = decode(self._inlet.recv(_DONTWAIT))
            except zmq.Again:
                pass  # ZeroMQ may report a message falsely after this process has stalled
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                log.warning("dropped a malformed message: %s", error)
            else:
                receive(message)
            if time.monotonic() > deadline:
                return False
        return True

    def send(self, to: Address, message: Message) -> None:
        outlet = self._outlets.get(to) or self._dial(to)
        outlet.used = time.monotonic()
        try:
            outlet.socket.send(encode(message), _DONTWAIT)
        except zmq.Again:
            log.debug("dropped a message for %s, which is not reading", to)

    def close_idle(self) -> None:
        cutoff = time.monotonic() - IDLE_SECONDS
        for address in [a for a, outlet in self._outlets.items() if outlet.used < cutoff]:
            self._hang_up(address)

    def close(self) -> None:
        for address in list(self._outlets):
            self._hang_up(address)
        asyncio.get_running_loop().remove_reader(self._signal)
        self._authenticator.stop()
        self._context.destroy()

    def _dial(self, to: Address) -> _Outlet:
        socket: Any = self._context.socket(zmq.PUSH, socket_class=_BLOCKING)
        socket.curve_secretkey = self._key.private
        socket.curve_publickey = socket.curve_serverkey = self._key.public
        socket.sndhwm = QUEUED_MESSAGES
        # After a cut link heals, a fresh connection beats waiting out TCP's back-off.
        socket.heartbeat_ivl, socket.heartbeat_timeout = 1000, 5000
        watcher = None
        if self._on_hangup:
            hangups = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
            watcher = asyncio.create_task(self._watch(hangups, to, self._on_hangup))
        socket.connect(f"tcp://{to}")
        self._outlets[to] = _Outlet(socket, watcher)
        return self._outlets[to]

    def _hang_up(self, address: Address) -> None:
        outlet = self._outlets.pop(address)
        if outlet.watcher:
            outlet.socket.disable_monitor()
            outlet.watcher.cancel()
        outlet.socket.close()

    @staticmethod
    async def _watch(
        hangups: zmq.asyncio.Socket, address: Address, on_hangup: Callable[[Address], None]
    ) -> None:
        with hangups:
            while True:
                await hangups.recv_multipart()
                on_hangup(address)
