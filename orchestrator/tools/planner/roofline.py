"""Estimates a GPU worker's costs from the model's shapes and the maker's peak figures."""

from dataclasses import replace
from typing import NamedTuple

from engine_core.config.model import ModelConfig
from engine_core.distributed.sharding import Shard
from orchestrator.router.profile import Profile
from wire_protocol.costs import GPU_CHUNK_TOKENS, Costs
from wire_protocol.errors import StartupError


class GpuSpec(NamedTuple):
    flops: float  # This is for dense products at 16 bits.
    memory_bytes_per_second: float
    memory_bytes: float
    network_bytes_per_second: float  # This is for the NIC that usually comes with the card.


GPUS = {
    "a100": GpuSpec(312e12, 2.04e12, 80e9, 25e9),
    "b200": GpuSpec(2250e12, 8.0e12, 180e9, 50e9),
    "h100": GpuSpec(989e12, 3.35e12, 80e9, 50e9),
    "h200": GpuSpec(989e12, 4.8e12, 141e9, 50e9),
    "l4": GpuSpec(121e12, 0.3e12, 24e9, 12.5e9),
    "l40s": GpuSpec(362e12, 0.864e12, 48e9, 12.5e9),
}

# These shares of each peak are assumed.
MATMUL, ATTENTION, BANDWIDTH, MEMORY, NETWORK = 0.6, 0.5, 0.8, 0.9, 0.8
SHARDING = 0.9  # This share of the speed is kept each time the TP size doubles.
LAUNCH_SECONDS = 0.0005  # A step pays this, beside reading the weights.


def estimate(config: ModelConfig, name: str, tp_size: int = 1) -> Profile:
    if not (gpu := GPUS.get(name.lower())):
        raise StartupError(f"Bad value for --gpu. Choose from {', '.join(GPUS)}.")
    if config.heads % tp_size:
        raise StartupError(f"--tp-size must divide the model's {config.heads} attention heads.")
    shards = tp_size * SHARDING ** (tp_size.bit_length() - 1)
    flops, bandwidth = gpu.flops * shards, gpu.memory_bytes_per_second * BANDWIDTH * shards
    kv_bytes = Shard(tp_size=tp_size).kv_bytes_per_token(config) * tp_size
    memory = gpu.memory_bytes * MEMORY * tp_size
    if (pool := int((memory - config.weight_bytes) / kv_bytes)) < 1024:
        raise StartupError(
            f"The model does not fit: its weights take {config.weight_bytes / 1e9:.0f} GB of the "
            f"{memory / 1e9:.0f} GB that {tp_size} x {name} can use. Raise --tp-size."
        )
    # Unquantized, a weight is two bytes. In any format, it is two operations for each row.
    plain = replace(config, quantization=None, checkpoint_quantization=None)
    head = 2 * config.hidden_size * config.vocab_size
    # A batch reads every expert, but a row is multiplied only by those that it chose.
    step = LAUNCH_SECONDS + (config.weight_bytes - config.lookup_bytes) / bandwidth
    multiplied = plain.weight_bytes - plain.lookup_bytes - head - _unchosen_bytes(plain)
    token = multiplied / (flops * MATMUL)
    costs = Costs(
        step=step,
        token=token,
        draw=head / (flops * MATMUL),
        pair=4
        * config.heads
        * sum(spec.head_dim for spec in config.cache_specs)
        / (flops * ATTENTION),
        context=kv_bytes / bandwidth,
        copy=kv_bytes / (gpu.network_bytes_per_second * NETWORK * tp_size),
        chunk_tokens=GPU_CHUNK_TOKENS,
    )
    return Profile(costs=costs, kv_cache_tokens=pool, windows=tuple(config.sliding_windows))


def _unchosen_bytes(config: ModelConfig) -> int:
    if not (experts := config.experts):
        return 0
    active = replace(config, experts=replace(experts, count=experts.chosen))
    return config.weight_bytes - active.weight_bytes
