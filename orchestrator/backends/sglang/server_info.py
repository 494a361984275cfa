"""The fields of SGLang's `/server_info` and `/v1/loads` that the router reads."""

import math

import msgspec

from orchestrator.backends.proxy.worker import HttpWorkerInfo, RankStats
from wire_protocol.config.settings import Count, Port, Tokens
from wire_protocol.request import Address

NO_MODE = "null"  # A worker in this `disaggregation_mode` does both phases, and moves no KV.
_RESERVED_TOKENS = 6  # SGLang's longest prompt is this much shorter than its context or its pool.


class _KvEvents(msgspec.Struct, frozen=True):
    endpoint_host: str
    endpoint_port_base: Port


class _KvEventsConfig(msgspec.Struct):
    endpoint: str = ""


class ServerInfo(msgspec.Struct, frozen=True):
    """Older releases lack some of these."""

    dp_size: Count | None = None
    attn_dp_size: Count | None = None
    nnodes: Count = 1
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: Port | None = None
    tokenizer_path: str | None = None
    max_req_input_len: Tokens | None = None
    page_size: Tokens | None = None
    disable_radix_cache: bool = False
    kv_events: _KvEvents | None = None  # This describes only a TCP socket.
    kv_events_config: str | None = None
    incremental_streaming_output: bool | None = None
    enable_priority_scheduling: bool = False
    grammar_backend: str | None = None

    def added_to(self, info: HttpWorkerInfo) -> HttpWorkerInfo:
        dp_size, length = (self.dp_size or 1) * (self.attn_dp_size or 1), info.context_length
        if self.max_req_input_len:
            length = min(length, self.max_req_input_len + _RESERVED_TOKENS)
        return info._replace(
            dp_size=dp_size,
            server_info=self,
            context_length=length,
            model_path=self.tokenizer_path,
            block_tokens=0 if self.disable_radix_cache else self.page_size or 1,
            # The ranks on other nodes publish at addresses that the server does not give.
            kv_events=self._kv_event_endpoints(math.ceil(dp_size / self.nnodes)),
        )

    def _kv_event_endpoints(self, ranks: int) -> list[str]:
        if not self.kv_events:
            config = self.kv_events_config or "{}"
            first = msgspec.json.decode(config, type=_KvEventsConfig).endpoint
            others = (f"{first}_dp{dp_rank}" for dp_rank in range(1, ranks))
            return [first, *others] if first.startswith("ipc://") else []
        host, port = self.kv_events.endpoint_host.strip("[]"), self.kv_events.endpoint_port_base
        return [f"tcp://{Address(host, port + dp_rank)}" for dp_rank in range(ranks)]


class _Load(msgspec.Struct):
    dp_rank: int = 0
    max_total_num_tokens: int = 0
    num_used_tokens: int = 0
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0


class _Loads(msgspec.Struct):
    loads: list[_Load]


def parse_loads(text: bytes | None) -> list[RankStats]:
    """Returns nothing unless the ranks from 0 on have all reported their pools."""
    try:
        loads = msgspec.json.decode(text or b"", type=_Loads).loads
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []
    loads.sort(key=lambda load: load.dp_rank)
    if any(
        load.dp_rank != rank or not load.max_total_num_tokens for rank, load in enumerate(loads)
    ):
        return []
    return [
        RankStats(
            load.max_total_num_tokens,
            load.num_used_tokens,
            load.num_running_reqs,
            load.num_waiting_reqs,
        )
        for load in loads
    ]
