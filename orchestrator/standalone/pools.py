"""Runs the requests that come to a worker's own HTTP port, whole or as one leg of a handoff."""

from typing import Any

from msgspec.structs import replace

from orchestrator.router.contract import Listener, RequestHandle
from orchestrator.standalone.channel import CLAIMED, WorkerChannel
from orchestrator.standalone.legs import Legs
from wire_protocol.config.settings import WorkerSettings
from wire_protocol.ranks import Role
from wire_protocol.request import TokenizedGenerateReqInput


class WorkerPools:
    """The `Pools` of a worker's dialects. All but `check` and `submit` is its router's."""

    def __init__(self, settings: WorkerSettings, channel: WorkerChannel) -> None:
        self.legs = Legs(channel, settings.peer)
        self._channel, self._router = channel, channel.router
        self._dp_size = settings.dp_size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._router, name)

    def check(self, request: TokenizedGenerateReqInput) -> None:
        self._router.check(self._accepted(request))

    def submit(self, request: TokenizedGenerateReqInput, listener: Listener) -> RequestHandle:
        return self.legs.submit(self._accepted(request), listener)

    def _accepted(self, request: TokenizedGenerateReqInput) -> TokenizedGenerateReqInput:
        """Returns the request with only this worker's pin, as both legs are sent both pins."""
        if self._channel.is_claimed:
            raise self._router.monitor.refuse(CLAIMED, 503, request.tenant)
        decode_pin, prefill_pin = request.data_parallel_rank, request.disagg_prefill_dp_rank
        if self._channel.role is Role.DECODE:
            return replace(request, disagg_prefill_dp_rank=None)
        if prefill_pin is None and decode_pin is not None and decode_pin >= 0:
            prefill_pin = decode_pin % self._dp_size
        return replace(request, data_parallel_rank=None, disagg_prefill_dp_rank=prefill_pin)
