"""One front: `python -m orchestrator.fronts.process`. It ends when its channel to the hub does."""

import os
import signal
import socket
import ssl
import sys
from pathlib import Path
from typing import cast

import msgspec
import uvloop

from engine_core.config.model import ModelConfig
from orchestrator.api.core.service import Service
from orchestrator.api.http.listener import tls_context
from orchestrator.api.http.monitoring import identify
from orchestrator.api.http.site import running, set_up_logging, settle_collector
from orchestrator.fronts.acceptor import take_connections
from orchestrator.fronts.channel import Channel, FrontSetup, Responded, ToFront
from orchestrator.fronts.relay import front_app
from orchestrator.fronts.remote_pools import RemotePools
from orchestrator.router.contract import Pools


async def _serve(setup: FrontSetup) -> None:
    decoder = msgspec.msgpack.Decoder(list[ToFront])
    channel = await Channel.over(socket.socket(fileno=setup.channel), decoder)
    pools, folder = RemotePools(channel, setup.context_length), Path(setup.folder)
    config = ModelConfig.load(folder, overrides=setup.hf_overrides)
    name, *aliases = setup.model_names
    # The routes that need the rest of `Pools` are relayed.
    service = Service(
        cast(Pools, pools), folder, config, name, setup.image_hosts, aliases, setup.chat_template
    )
    app = front_app(service, setup)
    identify(app, lambda route, status: channel.send(Responded(route, status)))
    settle_collector()
    tls = _load_tls(setup.pem) if setup.pem else None
    async with running(app, tls) as connections:
        take_connections(socket.socket(fileno=setup.fd_socket), connections)
        await pools.listen(service.abort)
    os._exit(0)  # without waiting for threads that work for clients who have been cut off


def _load_tls(pem: bytes) -> ssl.SSLContext:
    """Loads the PEM through a memory file, as the operator's may have changed since the start."""
    with os.fdopen(os.memfd_create("pem"), "wb", buffering=0) as file:
        file.write(pem)
        return tls_context(f"/proc/self/fd/{file.fileno()}", None)


def main() -> None:
    # A service manager signals every process, and a front must last through the hub's drain.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    set_up_logging()
    uvloop.run(_serve(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=FrontSetup)))


if __name__ == "__main__":
    main()
