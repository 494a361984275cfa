"""Reads the size and the load of a vLLM worker's DP ranks from its Prometheus metrics."""

import contextlib
import re
from collections import defaultdict
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from orchestrator.backends.proxy.worker import RankStats

_CONFIG, _SOURCES = "cache_config_info", "prompt_tokens_by_source_total"
_LOAD = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
# Parsing all of its histograms would stall the router.
_WANTED = re.compile(rf"\nvllm:((?:{'|'.join((_CONFIG, _SOURCES, *_LOAD))})\{{.*)")


@dataclass
class VllmStats:
    ranks: list[RankStats] = field(default_factory=list)
    block_tokens: int = 1  # This is 0 if prefixes are not cached.
    pulled_tokens: float | None = None  # This many prompt tokens have come from other workers.


def parse_stats(text: bytes | None) -> VllmStats:
    """Leaves out whatever the metrics do not give."""
    stats, pools = VllmStats(), dict[int, dict[str, str]]()
    loads = defaultdict[int, dict[str, float]](dict)
    lines = _WANTED.findall("\n" + (text or b"").decode(errors="replace"))
    with contextlib.suppress(KeyError, ValueError):
        for family in text_string_to_metric_families("\n".join(lines)):
            for name, labels, value, *_ in family.samples:
                engine = int(labels["engine"])
                if name == _CONFIG:
                    block = int(labels["block_size"])
                    stats.block_tokens = block * (labels["enable_prefix_caching"].lower() == "true")
                    pools[engine] = labels
                elif name != _SOURCES:
                    loads[engine][name] = value
                elif labels["source"] == "external_kv_transfer":
                    stats.pulled_tokens = (stats.pulled_tokens or 0) + value
        for engine, config in sorted(pools.items()):
            if (size := config.get("kv_cache_size_tokens", "")).isdigit():
                tokens = int(size)
            else:  # This count of blocks is for all the DP ranks together.
                tokens = int(config["block_size"]) * int(config["num_gpu_blocks"]) // len(pools)
            usage, running, waiting = (loads[engine].get(name, 0) for name in _LOAD)
            stats.ranks.append(RankStats(tokens, round(usage * tokens), int(running), int(waiting)))
    return stats
