"""The groups that a deployment starts with, and those that it may grow to. It does no I/O."""

from dataclasses import replace

from orchestrator.launch.autoscaler import Pool
from orchestrator.launch.layout import GroupLayout, Layout
from wire_protocol.config.settings import ServeSettings
from wire_protocol.ranks import Role


def at_maximum(settings: ServeSettings) -> ServeSettings:
    """Returns the settings with both pools at full size, as a machine is divided only once."""
    return replace(
        settings,
        prefill=settings.max_prefill or settings.prefill,
        decode=settings.max_decode or settings.decode,
    )


class Bounds:
    def __init__(self, settings: ServeSettings, planned: Layout) -> None:
        """Groups beyond those of `planned` are shaped like the first of their pool."""
        self.groups: dict[str, GroupLayout] = {}
        self.pools: list[Pool] = []
        for role, least, most in (
            (Role.PREFILL, settings.prefill, settings.max_prefill),
            (Role.DECODE, settings.decode, settings.max_decode),
        ):
            groups = [group for group in planned.groups if group.role is role]
            if not groups:
                continue
            groups += [replace(groups[0], id=f"{role}-{n}") for n in range(len(groups), most or 0)]
            self.groups |= {group.id: group for group in groups}
            if least is None:
                least = 1 if most else len(groups)
            self.pools.append(Pool(role, tuple(g.id for g in groups), least, len(groups[0].ranks)))
        first = [name for pool in self.pools for name in pool.ids[: pool.least]]
        self.first = replace(planned, groups=tuple(self.groups[name] for name in first))
        self.fullest = replace(planned, groups=tuple(self.groups.values()))
