"""Lets a busy rank use the cores of idle ranks on its host, one step at a time."""

import contextlib
import mmap
import os
from dataclasses import dataclass

from bootstrap.peer_files import map_peer_file, path_for_peers
from wire_protocol.request import Peer

MOST_CORES = 16  # borrowing stops here, as steps are bound by memory beyond it
_BUSY = 0  # the offset of the flag, which the incarnation follows


@dataclass(slots=True, frozen=True)
class _Neighbour:
    cores: tuple[int, ...]
    flag: mmap.mmap


class CoreLending:
    """Each rank shows whether it is computing in a byte that the others map read-only."""

    def __init__(self, incarnation: str, cores: tuple[int, ...]) -> None:
        self.own = cores
        self.flag_path: str | None = None
        self._incarnation = incarnation
        self._neighbours: dict[str, _Neighbour] = {}
        self._flag: mmap.mmap | bytearray = bytearray(1)
        if cores and hasattr(os, "memfd_create"):
            self._fd = os.memfd_create("twinpool-busy")
            os.write(self._fd, b"\0" + incarnation.encode())
            self._flag = mmap.mmap(self._fd, 0)
            self.flag_path = path_for_peers(self._fd)

    def meet(self, peer: Peer) -> None:
        if self.flag_path and peer.busy_flag:
            with contextlib.suppress(OSError):  # the peer is on another host
                flag = map_peer_file(peer.busy_flag)
                if flag[_BUSY + 1 : 64] == peer.incarnation.encode():
                    self._neighbours[peer.incarnation] = _Neighbour(peer.cores, flag)

    def forget(self, incarnation: str) -> None:
        self._neighbours.pop(incarnation, None)

    def set_busy(self, busy: bool) -> None:
        self._flag[_BUSY] = busy

    def cores_for_step(self) -> tuple[int, ...]:
        """Returns the rank's own cores and its share of idle ones. All ranks divide them alike."""
        taken, idle, place, busy = set(self.own), set[int](), 0, 1
        for incarnation, neighbour in self._neighbours.items():
            if neighbour.flag[_BUSY]:
                taken.update(neighbour.cores)
                place += incarnation < self._incarnation
                busy += 1
            else:
                idle.update(neighbour.cores)
        borrowed = sorted(idle - taken)[place::busy]
        return (*self.own, *borrowed[: max(0, MOST_CORES - len(self.own))])
