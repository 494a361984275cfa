"""What an engine's ranks can do. The defaults describe Twinpool's own."""

from collections.abc import Callable
from dataclasses import dataclass

from wire_protocol.request import TokenizedGenerateReqInput


@dataclass(frozen=True, slots=True)
class EngineTraits:
    # If false, every request needs a rank of each pool.
    does_both_phases: bool = True
    # If false, KV moves only in a handoff from the prefill pool to the decode pool. So no group
    # changes its role, no prefix is fetched, and a stream that is moved is prefilled again.
    pulls_any_kv: bool = True
    # This says whether a stream may be stopped on one rank, and continued on another.
    can_continue: Callable[[TokenizedGenerateReqInput], bool] = lambda _: True


OWN_ENGINE = EngineTraits()
