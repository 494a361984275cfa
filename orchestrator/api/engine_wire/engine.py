"""Serves one frontend: its frames go in, and frames for it come out."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from orchestrator.api.core.expiring import ExpiringStore
from orchestrator.api.core.generation import Choice, Generation
from orchestrator.api.core.service import Service
from orchestrator.api.engine_wire import inputs
from orchestrator.api.engine_wire.outputs import ENGINE_INDEX, BatchTokenIDOutSlim, RowWriter
from orchestrator.api.errors import invalid
from wire_protocol.errors import RequestError
from wire_protocol.ranks import HEARTBEAT_SECONDS

log = logging.getLogger(__name__)

EARLY_ABORT_SECONDS = 300.0
REMEMBERED_IDS = 1024

encode = msgspec.msgpack.Encoder().encode


class _WireSink(RowWriter):
    """The `Sink` of one ADD."""

    def __init__(self, rid: str, on_update: Callable[["_WireSink", bool], None]) -> None:
        super().__init__(rid)
        self.preparing: asyncio.Task[None] | None = None
        self._on_update = on_update

    def on_output(self, generation: Generation, choice: Choice) -> None:
        self._on_update(self, choice.ending is not None)

    def on_error(self, error: RequestError) -> None:
        self.error = error
        self._on_update(self, True)

    def cancel(self) -> None:
        if self.generation:
            self.generation.cancel()
        elif self.preparing:
            self.preparing.cancel()


class WireEngine:
    def __init__(self, service: Service, send: Callable[[bytes], None]) -> None:
        self._service = service
        self._send = send
        self._open: dict[str, _WireSink] = {}
        self._updates: dict[_WireSink, None] = {}
        self._early_aborts: ExpiringStore[bool] = ExpiringStore(
            "aborts", REMEMBERED_IDS, EARLY_ABORT_SECONDS
        )
        # An ABORT that crossed its request's end must not be kept for the next use of that id.
        self._ended: deque[str] = deque(maxlen=REMEMBERED_IDS)
        self._flushes: set[asyncio.Task[None]] = set()
        self._pages = 0, 0
        self._pages_due = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def receive(self, frames: Sequence[bytes]) -> None:
        try:
            match frames:
                case [inputs.ADD, _, *_]:
                    self._add(inputs.Add(frames[1:]))
                case [inputs.ABORT, payload]:
                    for rid in inputs.decode(payload, list[str]):
                        self._abort(rid)
                case [inputs.CONTROL, payload]:
                    self._control(inputs.decode(payload, list[Any]))
                case _:
                    raise inputs.Unreadable("its type is unknown")
        except inputs.Unreadable as error:
            log.warning("dropped a message from the frontend: %a", str(error))

    def send_batch(self) -> None:
        """Sends a row for each request with an update. With none, the batch has only the load."""
        running = sum(bool(request.tokens) for request in self._open.values())
        batch = BatchTokenIDOutSlim(num_running=running, num_waiting=len(self._open) - running)
        if (now := time.monotonic()) >= self._pages_due:  # Counting visits every rank.
            self._pages, self._pages_due = count_pages(self._service), now + HEARTBEAT_SECONDS
        batch.kv_active_pages, batch.kv_total_pages = self._pages
        for request in self._updates:
            request.report(batch)
        self._updates.clear()
        self._send(encode(batch))

    def close(self) -> None:
        for request in self._open.values():
            request.cancel()
        for flush in self._flushes:
            flush.cancel()
        self._open.clear()
        self._updates.clear()

    def _add(self, add: inputs.Add) -> None:
        if earlier := self._open.get(add.rid):
            # The frontend could not tell whose a row was, so one row ends both.
            earlier.cancel()
            earlier.on_error(invalid("rid", "belongs to a request that is still running"))
            return
        request = self._open[add.rid] = _WireSink(add.rid, self._on_update)
        if self._early_aborts.pop(add.rid):
            request.on_error(invalid("rid", "was aborted before its request arrived"))
        else:
            request.preparing = asyncio.create_task(self._start(request, add))

    async def _start(self, request: _WireSink, add: inputs.Add) -> None:
        try:
            prepared = await self._service.prepare(add.request())
            (request.generation,) = self._service.start([prepared], request)
        except RequestError as error:
            request.on_error(error)
        except Exception:
            log.exception("request %a failed", add.rid[:200])
            request.on_error(RequestError("The server failed. See its log.", status=500))

    def _abort(self, rid: str) -> None:
        if request := self._open.pop(rid, None):
            request.cancel()
            self._updates.pop(request, None)
            self._ended.append(rid)
        elif rid not in self._ended:
            with contextlib.suppress(RequestError):  # the store is full
                self._early_aborts.add(rid, True)

    def _control(self, call: list[Any]) -> None:
        match call:
            case ["FlushCacheReqInput", *_]:
                self._flush(lambda problem: ["FlushCacheReqOutput", None, None, not problem])
            case [int(call_id), "flush_cache", *_]:
                self._flush(partial(_control_reply, call_id))
            case [int(call_id), *_]:
                problem = "This engine's only method is flush_cache."
                self._send(encode(_control_reply(call_id, problem)))
            case _:
                raise inputs.Unreadable("its control operation is unknown")

    def _flush(self, reply: Callable[[str], list[Any]]) -> None:
        """Starts a flush. Other frames are served while the ranks confirm it."""

        async def flush() -> None:
            problem = ""
            try:
                await self._service.pools.flush_cache()
            except RequestError as error:
                problem = error.message
            self._send(encode(reply(problem)))

        self._flushes.add(task := asyncio.create_task(flush()))
        task.add_done_callback(self._flushes.discard)

    def _on_update(self, request: _WireSink, is_last: bool) -> None:
        """Queues a row. A step's tokens arrive in one turn of the loop, so the next sends them."""
        if is_last:
            self._open.pop(request.rid, None)
            self._ended.append(request.rid)
        if not self._updates:
            asyncio.get_running_loop().call_soon(self._send_updates)
        self._updates[request] = None

    def _send_updates(self) -> None:
        if self._updates:
            self.send_batch()


def _control_reply(call_id: int, problem: str) -> list[Any]:
    return ["ControlReplySlim", call_id, not problem, problem, ENGINE_INDEX]


def count_pages(service: Service) -> tuple[int, int]:
    """Returns the held and total pages of the live ranks."""
    pools = [rank["pages"] for rank in service.pools.workers() if rank["state"] != "dead"]
    return sum(pages["held"] for pages in pools), sum(pages["total"] for pages in pools)
