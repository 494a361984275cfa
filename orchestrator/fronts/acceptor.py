"""The hub accepts each connection, and passes it to the next front as a file descriptor.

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


class Acceptor:
    def __init__(self) -> None:
        self._fd_sockets: deque[socket.socket] = deque()  # of responsive fronts, in turn

    def include(self, fd_socket: socket.socket) -> None:
        if fd_socket not in self._fd_sockets:
            self._fd_sockets.append(fd_socket)

    def exclude(self, fd_socket: socket.socket) -> None:
        if fd_socket in self._fd_sockets:
            self._fd_sockets.remove(fd_socket)

    async def accept_for_ever(self, listening: socket.socket) -> None:
        async for connection in accepted(listening):
            with connection:
                while not self._hand_over(connection):
                    await asyncio.sleep(RETRY_SECONDS)

    def _hand_over(self, connection: socket.socket) -> bool:
        for fd_socket in list(self._fd_sockets):
            self._fd_sockets.rotate(-1)
            with contextlib.suppress(OSError):  # that front has died, or is far behind
                socket.send_fds(fd_socket, [b"."], [connection.fileno()])
                return True
        return False


def new_fd_socket_pair() -> tuple[socket.socket, socket.socket]:
    """Returns the hub's end and the front's of a socket that carries file descriptors."""
    return socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def take_connections(fd_socket: socket.socket, connections: Connections) -> None:
    """Serves each connection that the hub passes, until the hub closes its end."""
    loop = asyncio.get_running_loop()

    def take() -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(ACCEPTS_IN_A_TURN):
                data, descriptors = socket.recv_fds(fd_socket, 1, 1)[:2]
                if not data:
                    loop.remove_reader(fd_socket)
                    return
                for descriptor in descriptors:
                    connections.adopt(socket.socket(fileno=descriptor))

    loop.add_reader(fd_socket, take)
