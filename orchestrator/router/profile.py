"""A rank's speed and size, for the planner. A running server measures them for `/profile`."""

from pathlib import Path
from typing import Annotated, Self

import msgspec

from engine_core.loading.model_files import read_json
from orchestrator.router.fleet import Fleet, mean_costs
from wire_protocol.cache_groups import CacheGroups
from wire_protocol.costs import Costs
from wire_protocol.errors import RequestError, StartupError

Count = Annotated[int, msgspec.Meta(ge=1)]


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    costs: Costs
    kv_cache_tokens: Count
    cores: Annotated[int, msgspec.Meta(ge=0)] = 0  # It is 0 unless CPU ranks share idle cores.
    ranks_per_host: Count = 1
    model: str | None = None  # The costs were measured on this model.
    windows: Annotated[tuple[Count | None, ...], msgspec.Meta(min_length=1, max_length=256)] = (
        None,
    )

    def page_pool(self, page_tokens: int) -> tuple[int, CacheGroups]:
        """Returns the pages and the cache groups of a pool. `windows` has each group's."""
        windows = sorted(self.windows, key=lambda window: window is not None)
        groups = CacheGroups.of(windows, page_tokens, self.costs.chunk_tokens)
        return self.kv_cache_tokens // page_tokens * groups.count, groups

    @classmethod
    def measured(cls, fleet: Fleet) -> Self:
        """Returns the mean costs, and the smallest sizes, of the live ranks."""
        beats = [rank.beat for rank in fleet if rank.alive]
        if not beats:
            raise RequestError("no worker is up", status=503)
        return cls(
            costs=mean_costs([beat.costs for beat in beats]),
            kv_cache_tokens=min(beat.tokens_in(beat.pages.total) for beat in beats),
            windows=beats[0].cache_groups.windows(beats[0].page_tokens),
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
