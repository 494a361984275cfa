"""Turns the settings and a layout into what each node of an engine's group is told."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from engine_core.distributed.sharding import part
from orchestrator.launch.engines.contract import EngineStart
from orchestrator.launch.layout import CpuShare, GroupLayout, Layout
from wire_protocol.config.settings import EngineOptions, ServeSettings, options_of
from wire_protocol.ranks import Role

SHARED_GPU_USE = 0.9  # Two groups on one GPU split this much, as each would take nearly all of it.


@dataclass(frozen=True)
class GroupStarts:
    settings: ServeSettings
    layout: Layout  # It has every group that may ever run.
    chat_template: str | None
    key: str = field(repr=False)
    directory: str | None = None

    def __call__(self, group: GroupLayout) -> list[EngineStart]:
        """Returns one start for each of the group's nodes."""
        settings, layout = self.settings, self.layout
        has_prefill = any(each.role is Role.PREFILL for each in layout.groups)
        shards = tuple(_shard_shares(group))
        each = len(shards) // group.node_count
        return [
            EngineStart(
                options=self._options(),
                group=group.id,
                role=group.role,
                hands_off=has_prefill and settings.disaggregate != "never",
                served_names=settings.served_model_name or (settings.model,),
                chat_template=self.chat_template,
                tp_size=group.tp_size,
                dp_size=len(group.ranks),
                node_count=group.node_count,
                node_rank=node_rank,
                device="cuda" if layout.gpus_per_shard else "cpu",
                shards=shards[node_rank * each : (node_rank + 1) * each],
                memory_share=self._memory_share(),
                kv_cache_bytes=layout.kv_cache_bytes,
                arguments=settings.engine_arguments(group.role),
                key=self.key,
                python=settings.engine_python,
                directory=self.directory,
            )
            for node_rank in range(group.node_count)
        ]

    def _options(self) -> EngineOptions:
        """Leaves out the router's own options, among which are its keys."""
        values = {name: getattr(self.settings, name) for name in options_of(EngineOptions)}
        return EngineOptions(**values)

    def _memory_share(self) -> float | None:
        asked, share = self.settings.gpu_memory_utilization, self.layout.gpus_per_shard
        return share * (asked or SHARED_GPU_USE) if 0 < share < 1 else asked


def _shard_shares(group: GroupLayout) -> Iterator[CpuShare]:
    for rank in group.ranks:
        for shard in range(group.tp_size):
            own = part(rank.threads, shard, group.tp_size)
            yield CpuShare(len(own), rank.cores[own.start : own.stop])
