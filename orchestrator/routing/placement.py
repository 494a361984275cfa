"""Chooses where a request is prefilled and where it is decoded."""

from dataclasses import dataclass

from orchestrator.routing.fleet import Fleet, RankView
from wire_protocol.errors import RequestError
from wire_protocol.ranks import Role
from wire_protocol.request import TokenizedGenerateReqInput


@dataclass(slots=True, frozen=True)
class Placement:
    prefill: RankView
    decode: RankView


class Placer:
    def __init__(self, fleet: Fleet, disaggregate: str) -> None:
        self._fleet = fleet
        self.hands_off = disaggregate != "never"

    def check_pins(self, request: TokenizedGenerateReqInput) -> None:
        decode_pin, prefill_pin = request.data_parallel_rank, request.disagg_prefill_dp_rank
        for name, pin, role in (
            ("data_parallel_rank", decode_pin, Role.DECODE),
            ("disagg_prefill_dp_rank", prefill_pin, Role.PREFILL),
        ):
            if pin is not None and not 0 <= pin < (size := self._dp_size(role)):
                raise RequestError(f"{name} must be from 0 to {size - 1}, not {pin}", name)
        if not self.hands_off and len({decode_pin, prefill_pin} - {None}) > 1:
            raise RequestError(
                "disagg_prefill_dp_rank must equal data_parallel_rank under --disaggregate never",
                "disagg_prefill_dp_rank",
            )

    def place(self, request: TokenizedGenerateReqInput, colocate: bool) -> Placement | None:
        """None means that no rank which may take the request is up."""
        decode_pin, prefill_pin = request.data_parallel_rank, request.disagg_prefill_dp_rank
        if not self.hands_off:
            ranks = self._pool(None, prefill_pin if decode_pin is None else decode_pin)
            only = min(ranks, key=_load, default=None)
            return only and Placement(only, only)
        decode = self.place_decode(request)
        if decode is None:
            return None
        if prefill_pin is not None:
            ranks = self._pool(Role.PREFILL, prefill_pin) or self._pool(None, prefill_pin)
            ranks = [rank for rank in ranks if rank is decode or decode.can_pull(rank)]
            return Placement(min(ranks, key=_prefill_load), decode) if ranks else None
        if decode_pin is not None:
            prefill_pin = decode_pin % self._dp_size(Role.PREFILL)
        # With the other pool empty or out of reach, one rank does both phases.
        sources = [] if colocate else self._pool(Role.PREFILL, prefill_pin)
        prefill = min(filter(decode.can_pull, sources), key=_prefill_load, default=decode)
        return Placement(prefill, decode)

    def place_decode(self, request: TokenizedGenerateReqInput) -> RankView | None:
        pin = request.data_parallel_rank
        ranks = self._pool(Role.DECODE if self.hands_off else None, pin) or self._pool(None, pin)
        return min(ranks, key=_load, default=None)

    def _dp_size(self, role: Role) -> int:
        return self._fleet.dp_size(role if self.hands_off else None)

    def _pool(self, role: Role | None, pin: int | None) -> list[RankView]:
        return [
            rank
            for rank in self._fleet
            if rank.usable and role in (None, rank.group.role) and pin in (None, rank.dp_rank)
        ]


def _load(rank: RankView) -> tuple[int, int]:
    return rank.streams, rank.prompt_tokens


def _prefill_load(rank: RankView) -> tuple[int, int]:
    return rank.prompt_tokens, rank.streams
