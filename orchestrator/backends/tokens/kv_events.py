"""Reads the KV events that vLLM and SGLang publish over ZeroMQ, in the shape that they share."""

import logging
from collections.abc import Callable
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from wire_protocol.loopback import is_loopback
from wire_protocol.request import Address

log = logging.getLogger(__name__)

BlockHash = int | bytes


class KvEvent(msgspec.Struct, gc=False):
    type: str  # This is BlockStored, BlockRemoved or AllBlocksCleared.
    block_hashes: list[BlockHash] = []
    parent_block_hash: BlockHash | None = None
    token_ids: list[int] = []
    block_size: int = 0
    medium: str | None = None
    # vLLM gives a prompt's salt among the extra keys of its first block, and SGLang by name.
    extra_keys: list[list[Any] | None] | None = None
    cache_salt: str | None = None
    # A model with several kinds of layers has a group of blocks for each.
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None

    @property
    def salt(self) -> Any:
        keys = self.extra_keys[0] if self.extra_keys else None
        return keys[0] if keys and len(keys) == 1 else self.cache_salt


class _Batch(msgspec.Struct, array_like=True):
    time: float
    events: list[KvEvent]


_decode = msgspec.msgpack.Decoder(_Batch).decode


def dialable(endpoint: str, worker_host: str) -> str:
    """Returns the address at which the router reaches a socket that a worker has bound."""
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    if not endpoint.startswith("tcp://") or not port.isdigit():
        return endpoint
    host = host.strip("[]")
    is_own = host in ("*", "0.0.0.0", "::") or is_loopback(host)
    return f"tcp://{Address(worker_host if is_own else host, int(port))}"


async def follow(endpoint: str, receive: Callable[[list[KvEvent], bool], None]) -> None:
    """Hands `receive` each batch, and whether any was missed before it, until it is cancelled."""
    with zmq.asyncio.Context.instance().socket(zmq.SUB) as socket:
        socket.linger, socket.ipv6 = 0, "[" in endpoint
        socket.subscribe(b"")
        try:
            socket.connect(endpoint)
            due = 0
            while True:
                _topic, serial, payload = await socket.recv_multipart()
                receive(_decode(payload).events, int.from_bytes(serial) != due)
                due = int.from_bytes(serial) + 1
        except (zmq.ZMQError, msgspec.DecodeError, ValueError) as error:
            log.warning("placing without the KV events at %s: %s", endpoint, error)
