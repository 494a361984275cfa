"""Turns the options and a layout into what each rank is told. It does no I/O."""

from orchestrator.launch.layout import GroupLayout, Layout
from wire_protocol.config.settings import EngineOptions
from wire_protocol.ranks import RankSettings
from wire_protocol.request import Address


def rank_settings(
    options: EngineOptions, layout: Layout, group: GroupLayout, router: Address
) -> list[RankSettings]:
    """Returns the settings of a group's leading processes. Each starts its own TP and EP peers."""
    together = len(group.ranks) if layout.shares_experts else 1
    starts = []
    for first in range(0, len(group.ranks), together):
        shares = group.ranks[first : first + together]
        settings = RankSettings(
            model=options.model,
            revision=options.revision,
            hf_overrides=options.hf_overrides,
            transport=options.transport,
            least_context=options.max_model_len or 0,
            max_num_seqs=options.max_num_seqs,
            max_num_batched_tokens=options.max_num_batched_tokens,
            dummy_weights=options.load_format == "dummy",
            quantization=options.quantization,
            draft_tokens=options.draft_tokens,
            draft_model=options.draft_model,
            draft_revision=options.draft_revision,
            group=group.id,
            role=group.role,
            router=router,
            host=router.host,  # A Ray actor puts its own node's address here.
            dp_rank=first,
            dp_size=together,
            tp_size=group.tp_size,
            kv_cache_tokens=layout.kv_cache_tokens,
            cores=tuple(core for share in shares for core in share.cores),
            threads=sum(share.threads for share in shares),
            device="cuda" if layout.gpus_per_shard else "cpu",
            gpus=group.gpus[first * group.tp_size : (first + together) * group.tp_size],
            gpu_share=layout.gpus_per_shard * layout.memory_share,
        )
        starts.append(settings)
    return starts
