"""The request that every dialect makes and every worker receives.

`WireRequest` and the structs inside it are the TokenSpeed engine wire's, field for field, and are
all that a frontend's frames are read as. Twinpool's own fields are in subclasses, which only its
own processes exchange, so a field that the wire adds later cannot be mistaken for one of them.
"""

import enum
from collections.abc import Callable
from typing import Any

import msgspec


class Message(msgspec.Struct, array_like=True, tag=True, kw_only=True):
    """A top-level message: an array that starts with its class name."""


class Address(msgspec.Struct, array_like=True, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


Endpoints = tuple[tuple[str, str], ...]  # (transport, where it finds a shard's pool), fastest first


Send = Callable[[Address, Message], None]


class Peer(msgspec.Struct, array_like=True, frozen=True):
    """One incarnation of a rank, and how to read its pool."""

    incarnation: str
    address: Address
    fingerprint: str  # of the protocol version, weights and page layout
    endpoints: tuple[Endpoints, ...]  # of each of its shards
    probe_page: int
    probe_seed: bytes  # of the bytes in that page
    cores: tuple[int, ...] = ()
    busy_flag: str | None = None  # where ranks on its host see whether its cores are in use


class WireSamplingParams(msgspec.Struct, array_like=True, kw_only=True):
    """Greedy is `temperature` 0 or `top_k` 1. A `top_k` below 1 or past the vocabulary is off."""

    max_new_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    json_schema: str | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = False  # so that text is what the tokenizer decodes
    no_stop_trim: bool = False
    thinking_budget: int | None = None
    custom_params: dict[str, Any] | None = None
    stream_interval: int | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    logprobs: int | None = None
    n: int = 1
    stop_strs: str | list[str] | None = None
    stop_str_max_len: int = 0
    is_normalized: bool = False


class SamplingParams(WireSamplingParams, kw_only=True):
    """Workers get these normalized: `max_new_tokens` and `seed` are set, and stops are a list."""

    typical_p: float = 1.0
    min_keep: int = 1
    # Penalties see only this many of the latest sampled tokens, and never the prompt.
    penalty_window: int | None = None
    penalize_newline: bool = True
    prevent_eos: bool = False
    # Filters see unscaled logits, and temperature applies to their survivors.
    temperature_last: bool = False
    # When the context fills: keep this many leading tokens and drop the older half of the rest.
    tokens_keep: int | None = None


class SessionParams(msgspec.Struct, array_like=True, kw_only=True):
    id: str | None = None
    rid: str | None = None
    offset: int | None = None
    replace: bool | None = None


class WireTensor(msgspec.Struct, array_like=True):
    dtype: str
    shape: list[int]
    # An `Ext` of type 3 holding the raw bytes. The engine wire may name a frame by index instead.
    data: Any


class MultimodalItem(msgspec.Struct, array_like=True, kw_only=True):
    modality: int = 1
    hash: int | None = None
    pad_value: int | None = None
    offsets: list[tuple[int, int]] | None = None  # inclusive at both ends
    feature: WireTensor | None = None
    feature_shm: dict[str, Any] | None = None
    model_specific_data: dict[str, WireTensor] | None = None
    encoded: Any = None
    encoded_deepstack: Any = None
    encode_handshake: dict[str, Any] | None = None


class MultimodalInputs(msgspec.Struct, array_like=True, kw_only=True):
    mm_items: list[MultimodalItem]
    im_token_id: int | None = None
    video_token_id: int | None = None
    mrope_positions: WireTensor | None = None
    mrope_position_delta: WireTensor | None = None
    mrope_position_delta_scalar: int | None = None


class LogprobStage(enum.IntEnum):
    """Which distribution the logprobs of drawn tokens describe. A prompt's are the model's own."""

    RAW = 0  # the model's own
    MASKED = 1  # after the grammar's mask alone, as in TokenSpeed
    TEMPERED = 2  # after every adjustment and the temperature, but no filter, as in SGLang


class WireRequest(msgspec.Struct, array_like=True, tag="TokenizedGenerateReqInput", kw_only=True):
    """The payload of the engine wire's ADD."""

    rid: str | list[str] | None = None
    http_worker_ipc: str | None = None
    input_text: str | None = None
    input_ids: list[int] | None = None
    sampling_params: WireSamplingParams
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    token_ids_logprob: list[int] | None = None
    stream: bool = False
    input_embeds: list[list[float]] | None = None
    session_params: SessionParams | None = None
    custom_logit_processor: str | None = None
    return_hidden_states: bool = False
    created_time: float = 0.0
    bootstrap_host: str | None = None
    bootstrap_port: int | None = None
    bootstrap_room: int | None = None
    input_multi_ids: list[list[int]] | None = None
    input_extra_infos: list[dict[Any, Any]] | None = None
    input_ids_unpadded: list[int] | None = None
    multimodal_inputs: MultimodalInputs | None = None
    validation_error: str | None = None
    data_parallel_rank: int | None = None


class TokenizedGenerateReqInput(WireRequest, tag=False, kw_only=True):
    """What a client asks for, and what the server has learned about it. `Dispatch` carries it."""

    sampling_params: SamplingParams
    disagg_prefill_dp_rank: int | None = None
    cache_salt: str | None = None
    priority: int = 0  # lower goes first
    # (first position affected, digest) for each input that shapes KV but is not in `input_ids`.
    input_digests: list[tuple[int, bytes]] = []
    # Generated tokens that are already accepted. They count toward `max_new_tokens`.
    output_ids: list[int] = []
    logprob_stage: LogprobStage = LogprobStage.RAW
    tenant: str = ""  # the name of the key that sent it
    batch: int = 0  # shared by the prompts of one client request, and 0 for a lone prompt
    received_time: float = 0.0  # by the server's clock, as a client may set `created_time`
    has_own_seed: bool = False  # the client gave `seed`, and the server did not just draw one


BOOTSTRAP_FIELDS = ("bootstrap_host", "bootstrap_port", "bootstrap_room")
# Whatever a client sends for these is discarded.
ROUTER_FIELDS = (
    *BOOTSTRAP_FIELDS,
    "input_digests",
    "output_ids",
    "tenant",
    "batch",
    "received_time",
    "has_own_seed",
)
