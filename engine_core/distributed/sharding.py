"""Which part of a model each process holds. Free of torch."""

from dataclasses import dataclass, replace

from engine_core.config.cache_spec import group_layers, page_bytes_per_token
from engine_core.config.model import ModelConfig
from wire_protocol.errors import StartupError


def part(total: int, index: int, count: int) -> range:
    """Returns one of `count` even runs of `total` units. With too few units, runs share one."""
    start = total * index // count
    return range(start, max(start + 1, total * (index + 1) // count))


@dataclass(frozen=True)
class Shard:
    """One of the processes that step together: `dp_size` ranks of `tp_size` shards each.

    A rank's shards divide its heads and dense layers. All the processes divide the experts, so
    `dp_size` is 1 for a model that has none. A rank's first shard leads it.
    """

    tp_rank: int = 0
    tp_size: int = 1
    dp_rank: int = 0
    dp_size: int = 1

    @property
    def leads(self) -> bool:
        return self.tp_rank == 0

    @property
    def index(self) -> int:
        return self.dp_rank * self.tp_size + self.tp_rank

    @property
    def count(self) -> int:
        return self.dp_size * self.tp_size

    def of_rank(self, total: int) -> range:
        return part(total, self.tp_rank, self.tp_size)

    def of_group(self, total: int) -> range:
        return part(total, self.index, self.count)

    def narrow(self, config: ModelConfig) -> ModelConfig:
        """Returns the config with this shard's own widths."""
        experts = config.experts
        if experts and experts.shared_size:
            experts = replace(experts, shared_size=len(self.of_rank(experts.shared_size)))
        return replace(
            config,
            heads=len(self.of_rank(config.heads)),
            cache_specs=tuple(
                replace(spec, kv_heads=len(self.of_rank(spec.kv_heads)))
                for spec in config.cache_specs
            ),
            intermediate_size=len(self.of_rank(config.intermediate_size)),
            experts=experts,
        )

    def weight_bytes(self, config: ModelConfig) -> int:
        """Returns the size of a leading shard's slices, and of the whole embeddings and head."""
        if self.count == 1:
            return config.weight_bytes
        config = self.narrow(config)
        if experts := config.experts:
            experts = replace(experts, count=-(-experts.count // self.count))
        return replace(config, experts=experts).weight_bytes

    def kv_bytes_per_token(self, config: ModelConfig, draft: ModelConfig | None = None) -> int:
        """Returns what a token takes of a shard's pool while every layer keeps it, with padding.

        A draft model is unsharded, and has a page for each of ours, of whatever cache group.
        """
        groups = group_layers(config.cache_specs)
        drafted = Shard().kv_bytes_per_token(draft) if draft else 0
        return len(groups) * (page_bytes_per_token(groups, self.tp_size) + drafted)

    def check(self, config: ModelConfig) -> None:
        kv_heads = sorted({spec.kv_heads for spec in config.cache_specs})

        def divides(size: int) -> bool:
            grouped = all(heads % size == 0 or size % heads == 0 for heads in kv_heads)
            return grouped and config.heads % size == 0

        if not divides(self.tp_size):
            sizes = ", ".join(str(size) for size in range(1, config.heads + 1) if divides(size))
            raise StartupError(
                f"--tp-size {self.tp_size} does not divide the model's {config.heads} heads and "
                f"{' or '.join(map(str, kv_heads))} KV heads. Choose from {sizes}."
            )
        if config.experts and self.count > config.experts.count:
            raise StartupError(
                f"--dp-size times --tp-size is {self.count}, which is more than the model's "
                f"{config.experts.count} experts. Use more groups instead."
            )
