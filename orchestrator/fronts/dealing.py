"""The hub accepts each connection, and deals it to the next front as a file descriptor.

Fronts that accepted for themselves would not share evenly: the first to wake takes most.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections import deque
from collections.abc import Callable

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.05


class Dealer:
    def __init__(self) -> None:
        self._seats: deque[socket.socket] = deque()  # of the fronts that answer, the next one first

    def deal_to(self, seat: socket.socket) -> None:
        if seat not in self._seats:
            self._seats.append(seat)

    def pass_over(self, seat: socket.socket) -> None:
        if seat in self._seats:
            self._seats.remove(seat)

    async def deal_for_ever(self, listening: socket.socket) -> None:
        listening.setblocking(False)
        while True:
            try:
                connection, _ = await _accept(listening)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            with connection:
                while not self._deal(connection):
                    await asyncio.sleep(RETRY_SECONDS)

    def _deal(self, connection: socket.socket) -> bool:
        for seat in list(self._seats):
            self._seats.rotate(-1)
            with contextlib.suppress(OSError):  # that front has died, or is far behind
                socket.send_fds(seat, [b"."], [connection.fileno()])
                return True
        return False


async def _accept(listening: socket.socket) -> tuple[socket.socket, object]:
    """uvloop's own waits a turn even if one is queued, and a busy hub's turns are long."""
    try:
        return listening.accept()
    except BlockingIOError:
        return await asyncio.get_running_loop().sock_accept(listening)


def new_seat() -> tuple[socket.socket, socket.socket]:
    """The hub's end and the front's."""
    return socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def take_connections(
    seat: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
) -> None:
    """Until the hub closes its end."""
    loop = asyncio.get_running_loop()
    opening: set[asyncio.Task[None]] = set()

    async def open_one(descriptor: int) -> None:
        with contextlib.suppress(OSError):  # the client left, or does not speak TLS
            await loop.connect_accepted_socket(protocol, socket.socket(fileno=descriptor), ssl=tls)

    def take() -> None:
        with contextlib.suppress(BlockingIOError):
            while (dealt := socket.recv_fds(seat, 1, 1))[0]:
                for descriptor in dealt[1]:
                    opening.add(task := loop.create_task(open_one(descriptor)))
                    task.add_done_callback(opening.discard)
            loop.remove_reader(seat)

    loop.add_reader(seat, take)
