"""A rank's speed and size, for the planner. A running server measures them for `/profile`."""

from pathlib import Path
from typing import Annotated, Self

import msgspec

from engine_core.loading.model_files import read_json
from orchestrator.router.fleet import Fleet, mean_costs
from wire_protocol.costs import Costs
from wire_protocol.errors import RequestError, StartupError

Count = Annotated[int, msgspec.Meta(ge=1)]


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    costs: Costs
    kv_cache_tokens: Count
    cores: Annotated[int, msgspec.Meta(ge=0)] = 0  # It is 0 unless CPU ranks share idle cores.
    ranks_per_host: Count = 1
    model: str | None = None  # The costs were measured on this model.

    @classmethod
    def measured(cls, fleet: Fleet) -> Self:
        """Returns the mean costs, and the smallest sizes, of the live ranks."""
        beats = [rank.beat for rank in fleet if rank.alive]
        if not beats:
            raise RequestError("no worker is up", status=503)
        return cls(
            costs=mean_costs([beat.costs for beat in beats]),
            kv_cache_tokens=min(beat.pages.total * beat.page_tokens for beat in beats),
            cores=min(len(beat.peer.cores) if beat.peer.busy_flag else 0 for beat in beats),
            ranks_per_host=len(beats) // len({beat.peer.address.host for beat in beats}),
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            profile = msgspec.convert(read_json(path), cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"{path} is not a profile from GET /profile. {error}.") from error
        for name, value in msgspec.structs.asdict(profile.costs).items():
            if not 0 <= value < 1e6 or (not value and name in ("token", "chunk_tokens")):
                raise StartupError(f"The cost `{name}` in {path} cannot be {value}.")
        return profile
