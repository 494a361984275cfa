"""The hub accepts each connection, and deals it to the next front as a file descriptor.

Fronts that accepted for themselves would not share evenly: the first to wake takes most.
"""

import asyncio
import contextlib
import socket
from collections import deque

from orchestrator.api.http.connections import (
    ACCEPTS_IN_A_TURN,
    RETRY_SECONDS,
    Connections,
    accepted,
)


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
        async for connection in accepted(listening):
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


def new_seat() -> tuple[socket.socket, socket.socket]:
    """The hub's end and the front's."""
    return socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def take_connections(seat: socket.socket, connections: Connections) -> None:
    """Until the hub closes its end."""
    loop = asyncio.get_running_loop()

    def take() -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(ACCEPTS_IN_A_TURN):
                data, descriptors = socket.recv_fds(seat, 1, 1)[:2]
                if not data:
                    loop.remove_reader(seat)
                    return
                for descriptor in descriptors:
                    connections.adopt(socket.socket(fileno=descriptor))

    loop.add_reader(seat, take)
