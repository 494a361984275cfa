"""Nameless files that other processes of the host can open, so none is left behind."""

import mmap
import os
import stat
from pathlib import Path


def path_for_peers(fd: int) -> str:
    return f"/proc/{os.getpid()}/fd/{fd}"


def map_peer_file(path: str) -> mmap.mmap:
    """Maps a peer's file. On another host the path can name anything, so check the contents."""
    found = Path(path).stat()
    if not stat.S_ISREG(found.st_mode) or not found.st_size:  # opening a pipe would block
        raise OSError("the peer is not on this host")
    with Path(path).open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
