"""Ports for programs that cannot pick their own."""

import contextlib
import itertools
import random
import socket


def is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def free_ports(count):
    """Below the kernel's own range, so that no other socket takes one while the program starts."""
    candidates = random.SystemRandom().sample(range(30_000, 32_768), 100)
    return list(itertools.islice(filter(is_free, candidates), count))
