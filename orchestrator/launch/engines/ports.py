"""Sets ports aside for an engine, which may bind them minutes later."""

import contextlib
import random
import socket

from wire_protocol.errors import StartupError

# These lie above Ray's workers, and below Kubernetes' node ports and those that the kernel deals.
PORTS = range(20_000, 30_000)
TRIES = 200


def reserve_ports(host: str, count: int, held: contextlib.ExitStack) -> range:
    """Returns consecutive free ports, which no other group takes until `held` is closed."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for first in random.SystemRandom().choices(PORTS[: len(PORTS) - count + 1], k=TRIES):
        with contextlib.suppress(OSError), contextlib.ExitStack() as claims:
            for port in range(first, first + count):
                # An abstract socket is a lock that spans this network, and ends with its process.
                claims.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0twinpool-port-{port}")
                with socket.socket(family) as trial:
                    trial.bind((host, port))
            held.enter_context(claims.pop_all())
            return range(first, first + count)
    raise StartupError(f"{host} has no {count} free ports in a row from {PORTS[0]} to {PORTS[-1]}.")
