"""The rules for requests that name their data-parallel ranks. A pin wins over load and cache."""

from typing import NamedTuple

from orchestrator.router.fleet import Fleet
from wire_protocol.errors import RequestError
from wire_protocol.ranks import Role
from wire_protocol.request import TokenizedGenerateReqInput


class Pins(NamedTuple):
    prefill: int | None  # This is the request's `disagg_prefill_dp_rank`.
    decode: int | None  # This is its `data_parallel_rank`.

    @classmethod
    def of(cls, request: TokenizedGenerateReqInput) -> "Pins":
        return cls(request.disagg_prefill_dp_rank, request.data_parallel_rank)

    @property
    def are_unset(self) -> bool:
        return self.prefill is None and self.decode is None

    @property
    def need_handoff(self) -> bool:
        return self.prefill is not None and self.decode not in (None, self.prefill)

    @property
    def colocated(self) -> int | None:
        """The pin of a rank that runs both phases."""
        return self.prefill if self.decode is None else self.decode

    def in_prefill_pool(self, fleet: Fleet) -> int | None:
        """A decode pin alone pins the prefill too, so that a conversation finds its cache."""
        if self.prefill is None and self.decode is not None:
            return self.decode % fleet.dp_size(Role.PREFILL)
        return self.prefill

    def check(self, fleet: Fleet, hands_off: bool) -> None:
        for name, pin, role in (
            ("data_parallel_rank", self.decode, Role.DECODE),
            ("disagg_prefill_dp_rank", self.prefill, Role.PREFILL),
        ):
            size = fleet.dp_size(role if hands_off else None)
            if pin is not None and not 0 <= pin < size:
                raise RequestError(f"{name} must be from 0 to {size - 1}, not {pin}", name)
        if self.need_handoff and not hands_off:
            raise RequestError(
                "disagg_prefill_dp_rank must equal data_parallel_rank under --disaggregate never",
                "disagg_prefill_dp_rank",
            )
