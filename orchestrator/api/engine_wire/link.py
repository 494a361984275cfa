"""Dials a frontend, joins it as one engine, and joins again whenever it goes away."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator, Coroutine
from typing import Annotated, Any

import msgspec
import zmq
import zmq.asyncio

from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from orchestrator.api.core.service import Service
from orchestrator.api.engine_wire.engine import WireEngine, count_pages, encode
from orchestrator.api.engine_wire.inputs import Unreadable, decode
from orchestrator.api.engine_wire.outputs import (
    ENGINE_DEAD,
    ENGINE_INDEX,
    FINISH_DETAIL_KEYS,
    BatchTokenIDOutSlim,
)
from orchestrator.version import version
from wire_protocol.config import limits
from wire_protocol.errors import StartupError

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10.0  # the time allowed to reach the sockets that a frontend has just named
RETRY_SECONDS = 0.5
# `smg` gives up on an engine that has requests and stays silent, as it may behind a long queue.
KEEP_ALIVE_SECONDS = 20.0
TCP_PROBE_SECONDS = 20  # after this much quiet, TCP checks that the frontend's host is there
LINGER_MILLISECONDS = 500
UNREAD_BATCHES = 100_000  # a frontend that leaves this many unread counts as gone

_SMG_PREFIX = "smg+ipc://"
_ENDPOINT = r"\A(tcp://[^\s/;*]+:\d{1,5}|ipc://.{1,107})\Z"
_Endpoints = Annotated[
    list[Annotated[str, msgspec.Meta(pattern=_ENDPOINT)]], msgspec.Meta(min_length=1)
]


class _Addresses(msgspec.Struct):
    inputs: _Endpoints
    outputs: _Endpoints


class _Init(msgspec.Struct):
    addresses: _Addresses


def handshake_address(option: str) -> str:
    """Resolves `--engine-wire`. `smg`'s port is 20000 + FNV-1a-64(its worker's path) % 10000."""
    if option.startswith(_SMG_PREFIX):
        digest = 0xCBF29CE484222325
        for byte in option.removeprefix(_SMG_PREFIX).encode():
            digest = (digest ^ byte) * 0x100000001B3 % 2**64
        return f"tcp://127.0.0.1:{20000 + digest % 10000}"
    if not re.match(_ENDPOINT, option):
        forms = f"tcp://HOST:PORT, ipc://PATH or {_SMG_PREFIX}PATH"
        raise StartupError(f"Bad value for --engine-wire. Write it as {forms}.")
    return option


@contextlib.asynccontextmanager
async def engine_wire(service: Service, address: str) -> AsyncIterator[None]:
    """Serves a frontend, once the pools are ready. On exit, tells it that the engine is dead."""
    task = asyncio.create_task(_stay_joined(service, address))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _stay_joined(service: Service, address: str) -> None:
    while True:
        link = _FrontendLink(service)
        try:
            await link.run(address)
        except (ConnectionError, Unreadable, zmq.ZMQError) as error:
            log.warning("dialling the frontend at %s again: %s", address, error)
        except Exception:
            log.exception("the link to the frontend at %s failed", address)
        finally:
            link.close()
        await asyncio.sleep(RETRY_SECONDS)


class _FrontendLink:
    """The sockets to a frontend, from one handshake until it hangs up."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._engine = WireEngine(service, self._send)
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.TCP_KEEPALIVE, 1)
        self._context.setsockopt(zmq.TCP_KEEPALIVE_IDLE, TCP_PROBE_SECONDS)
        blocking: Any = zmq.Socket  # a send that cannot wait needs no future
        self._output = self._context.socket(zmq.PUSH, socket_class=blocking)
        self._output.sndhwm = UNREAD_BATCHES
        self._handshake, self._input = self._dealer(), self._dealer()
        self._clogged = asyncio.Event()

    async def run(self, address: str) -> None:
        """Joins the frontend and serves it. This ends only by raising."""
        hung_up = _hang_up(self._handshake.get_monitor_socket(zmq.EVENT_DISCONNECTED))
        addresses = await _first(self._greet(address), hung_up)
        hung_up = _hang_up(self._input.get_monitor_socket(zmq.EVENT_DISCONNECTED))
        try:
            await _first(self._serve(addresses), hung_up, self._keep_alive(), self._clog())
        except asyncio.CancelledError:
            self._send(ENGINE_DEAD)
            self._output.linger = LINGER_MILLISECONDS
            raise

    def close(self) -> None:
        self._engine.close()
        for socket in (self._handshake, self._input):
            socket.disable_monitor()  # An event for a closed monitor would block ZeroMQ's thread.
        self._context.destroy()

    def _dealer(self) -> zmq.asyncio.Socket:
        socket = self._context.socket(zmq.DEALER)
        socket.identity = ENGINE_INDEX.to_bytes(2, "little")
        socket.immediate = True  # so that a send waits for a peer
        return socket

    async def _greet(self, address: str) -> _Addresses:
        _connect(self._handshake, address)
        await self._handshake.send(_status("HELLO"))
        init: _Init = decode((await self._handshake.recv_multipart())[-1], _Init)
        return init.addresses

    async def _serve(self, addresses: _Addresses) -> None:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await self._handshake.send(_status("READY"))
                _connect(self._input, addresses.inputs[0])
                await self._input.send(encode(_registration(self._service)))
        except TimeoutError:
            raise ConnectionError(f"nothing listens at {addresses.inputs[0]}") from None
        _connect(self._output, addresses.outputs[0])
        while True:
            self._engine.receive(await self._input.recv_multipart())
            await asyncio.sleep(0)  # `recv` does not yield while messages are queued

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._engine.busy:
                self._engine.send_batch()

    async def _clog(self) -> None:
        await self._clogged.wait()
        raise ConnectionError("it has stopped reading")

    def _send(self, frame: bytes) -> None:
        try:
            self._output.send(frame, zmq.DONTWAIT)
        except zmq.Again:
            self._clogged.set()


def _connect(socket: zmq.Socket[Any], address: str) -> None:
    socket.ipv6 = address.startswith("tcp://[")
    socket.connect(address)


async def _hang_up(monitor: zmq.asyncio.Socket) -> None:
    await monitor.recv_multipart()
    raise ConnectionError("it hung up")


async def _first(*coroutines: Coroutine[Any, Any, Any]) -> Any:
    """Returns the result of the coroutine that ends first, and cancels the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _status(status: str) -> bytes:
    return encode({"status": status, "local": True, "headless": True})


def _registration(service: Service) -> dict[str, Any]:
    (_, pages), config = count_pages(service), service.config
    groups = len(config.sliding_windows) if isinstance(config, ModelConfig) else 1
    return {
        "max_model_len": service.pools.context_length,
        "num_gpu_blocks": pages,
        "prefix_granularity": PAGE_TOKENS,
        "kv_cache_size_tokens": pages * PAGE_TOKENS // groups,
        "dtype": "float32",  # a frontend casts images to this
        "vllm_version": f"twinpool-{version()}",
        "instance_id": service.model_name,
        "world_size": 1,
        "data_parallel_size": 1,
        "capabilities": {
            "wire_revision": 1,
            "request_types": ["add", "abort", "control"],
            "output_columns": BatchTokenIDOutSlim.__struct_fields__,
            "finish_detail_keys": FINISH_DETAIL_KEYS,
            "max_top_logprobs": limits.MAX_TOP_LOGPROBS,
        },
    }
