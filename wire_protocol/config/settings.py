"""The options of `serve`, `worker` and `route`, declared once for flags, variables and files."""

import dataclasses
import re
import shlex
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta

from wire_protocol.errors import StartupError

ENV_PREFIX = "TWINPOOL_"
DRAFT_TOKENS = 8
MAX_NUM_SEQS = 256
DRAIN_SECONDS = 25.0  # within the 30 s that Kubernetes allows by default
# What vLLM and SGLang call some of the options.
ALIASES = {
    "tensor_parallel_size": "tp_size",
    "data_parallel_size": "dp_size",
    "context_length": "max_model_len",
    "model_path": "model",
}
# An empty one of these, or a variable that nothing expanded, would leave the server unguarded.
SECRETS = ("api_key", "admin_key", "worker_key", "cluster_secret")
# One value of these may hold commas and spaces, so only a line break separates values.
ONE_A_LINE = ("api_key", "served_model_name")

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+/?", re.IGNORECASE)

Count = Annotated[int, Meta(ge=1, le=1024)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Tokens = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Text = Annotated[str, Meta(min_length=1)]


def _doc(description: str) -> Meta:
    return Meta(description=description)


class Options:
    """A set of options that commands share. None has a `repr`, which would show the keys."""

    def __post_init__(self) -> None:
        """Refuses options that contradict each other."""


@dataclass(frozen=True, kw_only=True, repr=False)
class HttpOptions(Options):
    """The options of every command that listens."""

    host: Annotated[Text, _doc("Where to listen. Beyond loopback, set --api-key or --no-auth.")] = (
        "127.0.0.1"
    )
    port: Annotated[Port, _doc("The HTTP port; 0 picks a free one.")] = 8000
    served_model_name: Annotated[
        tuple[Text, ...],
        _doc("A name that clients ask for. Repeatable; the first is reported. By default, MODEL."),
    ] = ()
    api_key: Annotated[
        tuple[Text, ...], _doc("A bearer token for clients. Repeatable; each is a tenant.")
    ] = ()
    admin_key: Annotated[Text | None, _doc("The bearer token for the admin routes.")] = None
    no_auth: Annotated[bool, _doc("Serve beyond loopback with no API key.")] = False
    allowed_origins: Annotated[
        tuple[Text, ...], _doc("An origin whose pages may call the API, or *. Repeatable.")
    ] = ()
    tls_cert: Annotated[Text | None, _doc("A PEM certificate chain, for HTTP and gRPC.")] = None
    tls_key: Annotated[Text | None, _doc("The PEM private key of --tls-cert.")] = None
    request_timeout: Annotated[
        Seconds | None, _doc("Seconds after which a request is ended. By default, never.")
    ] = None
    drain_timeout: Annotated[
        float, Meta(ge=0, le=86_400), _doc("Seconds that running requests get after SIGTERM.")
    ] = DRAIN_SECONDS
    chat_template: Annotated[
        Text | None, _doc("A Jinja file to use in place of the model's own chat template.")
    ] = None
    image_hosts: Annotated[
        tuple[Text, ...], _doc("A host, or host:port, that images may come from. Repeatable.")
    ] = ()
    log_requests: Annotated[bool, _doc("Log one line for each request, with its id.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.tls_cert) != bool(self.tls_key):
            raise StartupError("--tls-cert and --tls-key go together. Set both.")
        if self.api_key and self.no_auth:
            raise StartupError("--api-key and --no-auth contradict each other. Set only one.")
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise StartupError(
                    f"Bad value for --allowed-origins. {origin!r} is neither * nor an origin "
                    "such as https://app.example:8443."
                )


@dataclass(frozen=True, kw_only=True, repr=False)
class RouterOptions(HttpOptions):
    """The options of the router that drives Twinpool's own ranks."""

    routers: Annotated[
        int, Meta(ge=1, le=64), _doc("Processes that share the HTTP port, for when one is too few.")
    ] = 1
    grpc_port: Annotated[
        Port | None, _doc("The port for Daisi and Vertex over gRPC. By default, they are off.")
    ] = None
    engine_wire: Annotated[
        Text | None, _doc("The handshake address of a frontend, such as smg, to be an engine of.")
    ] = None
    daisi_tools: Annotated[Text | None, _doc("A JSON file of tools for Daisi clients.")] = None
    daisi_revision: Annotated[
        Literal["auto", "original", "current"], _doc("Which enum values Daisi clients have.")
    ] = "auto"
    disaggregate: Annotated[
        Literal["auto", "always", "never"],
        _doc("Whether a request is prefilled in one pool and decoded in the other."),
    ] = "auto"
    ttft_target: Annotated[
        Seconds | None,
        _doc("Seconds to the first token; a request that would miss it gets 429."),
    ] = None
    gap_target: Annotated[
        Seconds | None, _doc("Seconds between tokens. By default, from the measured speed.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.grpc_port is None and (self.daisi_tools or self.daisi_revision != "auto"):
            raise StartupError("--daisi-tools and --daisi-revision need --grpc-port.")


@dataclass(frozen=True, kw_only=True, repr=False)
class ModelOptions(Options):
    """The options of every command that reads the model's config."""

    revision: Annotated[
        Text | None, _doc("A branch, tag or commit of a model on the hub. By default, main.")
    ] = None
    hf_overrides: Annotated[
        dict[str, Any] | None, _doc("A JSON object whose keys replace those of config.json.")
    ] = None


@dataclass(frozen=True, kw_only=True, repr=False)
class EngineOptions(ModelOptions):
    """The options of every command that starts ranks."""

    model: Annotated[Text, _doc("A name on the Hugging Face hub, or a folder.")]
    dp_size: Annotated[Count, _doc("Attention-DP ranks in each group.")] = 1
    tp_size: Annotated[
        Count | None,
        _doc("Tensor-parallel shards in each rank. By default 1, or as the GPUs' memory needs."),
    ] = None
    transport: Annotated[
        Literal["auto", "shm", "tcp", "cuda-ipc", "nixl"],
        _doc("How KV moves; auto takes the fastest that works."),
    ] = "auto"
    kv_cache_tokens: Annotated[
        Tokens | None, _doc("The size of each rank's KV pool. By default, from free memory.")
    ] = None
    max_model_len: Annotated[
        Tokens | None,
        _doc("The most tokens, prompt plus output. By default, what the model and pool allow."),
    ] = None
    max_num_seqs: Annotated[
        int, Meta(ge=1, le=4096), _doc("The most streams in one step of a rank; further ones wait.")
    ] = MAX_NUM_SEQS
    max_num_batched_tokens: Annotated[
        Tokens | None,
        _doc("The most prompt tokens in one step. By default, from the measured costs."),
    ] = None
    gpu_memory_utilization: Annotated[
        Fraction | None,
        _doc("The most of each GPU's memory to use, such as 0.9. By default, all that is free."),
    ] = None
    device: Annotated[Literal["auto", "cpu", "cuda"], _doc("What runs the model.")] = "auto"
    load_format: Annotated[
        Literal["auto", "dummy"], _doc("dummy serves random weights, and reads no checkpoint.")
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "fp8"] | None,
        _doc("Round the weights to 8 bits as they load: int8 on CPUs, fp8 on GPUs."),
    ] = None
    draft_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=32)],
        _doc("The most draft tokens that a step verifies for a stream; 0 turns that off."),
    ] = DRAFT_TOKENS
    draft_model: Annotated[
        Text | None, _doc("A small model with the same vocabulary, to propose draft tokens.")
    ] = None
    draft_revision: Annotated[Text | None, _doc("--revision for the draft model.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draft_model and not self.draft_tokens:
            raise StartupError("--draft-model needs --draft-tokens above 0.")
        if self.draft_revision and not self.draft_model:
            raise StartupError("--draft-revision needs --draft-model.")


@dataclass(frozen=True, kw_only=True, repr=False)
class ClusterOptions(Options):
    """The options of processes that are started apart, and have to find and trust each other."""

    cluster_secret: Annotated[
        Text | None,
        _doc("What a router and its workers share. By default, one made for this user and host."),
    ] = None
    advertise_host: Annotated[
        Text | None, _doc("Where other hosts reach this one. By default, its host name's address.")
    ] = None


@dataclass(frozen=True, kw_only=True, repr=False)
class ServeSettings(RouterOptions, EngineOptions):
    engine: Annotated[
        Literal["twinpool", "vllm", "sglang"], _doc("What Ray starts in each group.")
    ] = "twinpool"
    engine_python: Annotated[
        Text | None, _doc("The interpreter that has vLLM or SGLang. By default, Twinpool's own.")
    ] = None
    engine_args: Annotated[
        str | None, _doc("Further flags for vLLM or SGLang, split as a shell would.")
    ] = None
    prefill_engine_args: Annotated[
        str | None, _doc("Flags that follow --engine-args in the prefill pool.")
    ] = None
    decode_engine_args: Annotated[str | None, _doc("The same, in the decode pool.")] = None
    prefill: Annotated[
        Annotated[int, Meta(ge=0, le=1024)] | None,
        _doc(
            "Worker groups that read prompts. With 0, the decode groups do both phases. "
            "By default, from the hardware."
        ),
    ] = None
    decode: Annotated[
        Count | None, _doc("Worker groups that write tokens. By default, from the hardware.")
    ] = None
    prefill_dp_size: Annotated[Count | None, _doc("--dp-size for the prefill pool alone.")] = None
    decode_dp_size: Annotated[Count | None, _doc("--dp-size for the decode pool alone.")] = None
    prefill_tp_size: Annotated[Count | None, _doc("--tp-size for the prefill pool alone.")] = None
    decode_tp_size: Annotated[Count | None, _doc("--tp-size for the decode pool alone.")] = None
    max_prefill: Annotated[Count | None, _doc("Grow --prefill up to this under load.")] = None
    max_decode: Annotated[Count | None, _doc("Grow --decode up to this under load.")] = None
    scale_down_delay: Annotated[
        Seconds | None, _doc("Seconds that a group must be spare before it goes. By default, 120.")
    ] = None
    prefill_cpus: Annotated[
        Count | None, _doc("In a Ray job, CPUs for each prefill shard. By default, from the nodes.")
    ] = None
    decode_cpus: Annotated[Count | None, _doc("The same, for each decode shard.")] = None
    prefill_memory_gib: Annotated[
        Annotated[float, Meta(gt=0, le=65_536)] | None,
        _doc("In a Ray job on CPUs, GiB for each prefill shard. By default, from the nodes."),
    ] = None
    decode_memory_gib: Annotated[
        Annotated[float, Meta(gt=0, le=65_536)] | None, _doc("The same, for each decode shard.")
    ] = None
    pool_label: Annotated[
        Text | None, _doc("In a Ray job, use only nodes where this label is prefill or decode.")
    ] = None
    resource_timeout: Annotated[
        Seconds | None, _doc("In a Ray job, seconds to wait for CPUs and GPUs. By default, 300.")
    ] = None
    cluster_secret: Annotated[
        Text | None, _doc("What the router and its ranks share. By default, new at each start.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for pool, least, most in (
            ("prefill", self.prefill, self.max_prefill),
            ("decode", self.decode, self.max_decode),
        ):
            if least and most and most < least:
                raise StartupError(f"--max-{pool} {most} is less than --{pool} {least}.")
        if self.prefill == 0:
            if self.disaggregate == "always":
                raise StartupError(
                    "--disaggregate always needs a prefill pool, and --prefill 0 leaves none."
                )
            for name in ("dp_size", "tp_size", "cpus", "memory_gib", "engine_args"):
                if getattr(self, option := f"prefill_{name}") and not self.max_prefill:
                    raise StartupError(f"{flag(option)} has no pool to apply to under --prefill 0.")
        if self.scale_down_delay and not (self.max_prefill or self.max_decode):
            raise StartupError("--scale-down-delay needs --max-prefill or --max-decode.")
        for option in ("engine_python", "engine_args", "prefill_engine_args", "decode_engine_args"):
            if getattr(self, option) and self.engine == "twinpool":
                raise StartupError(f"{flag(option)} needs --engine vllm or --engine sglang.")

    def engine_arguments(self, pool: str) -> tuple[str, ...]:
        """Returns the user's flags for the engines of one pool."""
        words = []
        for option in ("engine_args", f"{pool}_engine_args"):
            try:
                words += shlex.split(getattr(self, option) or "")
            except ValueError as error:
                raise StartupError(f"Bad value for {flag(option)}. {error}.") from error
        return tuple(words)


@dataclass(frozen=True, kw_only=True, repr=False)
class WorkerSettings(ClusterOptions, HttpOptions, EngineOptions):
    role: Annotated[Literal["prefill", "decode"], _doc("The pool that this worker is in.")]
    bootstrap_port: Annotated[
        Port | None,
        _doc("Where routers and other workers call. By default 8998 for prefill, any for decode."),
    ] = None
    cores: Annotated[
        Text | None,
        _doc("CPUs such as 0-3,8, or all. By default, prefill and decode each take their half."),
    ] = None
    peer: Annotated[
        tuple[Text, ...], _doc("A host that another router may give as bootstrap_host. Repeatable.")
    ] = ()
    leg_timeout: Annotated[
        Seconds | None,
        _doc("Seconds that a leg from another router waits for the other. By default, 30."),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.peer and self.role != "decode":
            raise StartupError("--peer applies only to decode workers, which do the dialling.")
        if self.leg_timeout and self.role != "prefill":
            raise StartupError(
                "--leg-timeout applies only to prefill workers, which time both legs."
            )


@dataclass(frozen=True, kw_only=True, repr=False)
class RouteSettings(ClusterOptions, RouterOptions, ModelOptions):
    prefill: Annotated[
        tuple[Text, ...],
        _doc("The URL of a prefill worker. Repeatable. With none, decode workers do both phases."),
    ] = ()
    decode: Annotated[tuple[Text, ...], _doc("The URL of a decode worker. Repeatable.")]
    worker_key: Annotated[
        Text | None,
        _doc("The bearer token that the workers ask for. By default, the first --api-key."),
    ] = None
    model: Annotated[
        Text | None, _doc("Where this host finds the tokenizer. By default, the workers' MODEL.")
    ] = None
    pass_through: Annotated[
        bool,
        _doc("Never tokenize for SGLang or vLLM workers: pass every request through."),
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.disaggregate == "always" and not self.prefill:
            raise StartupError("--disaggregate always needs a prefill worker. Give --prefill.")


COMMANDS: dict[str, type[Options]] = {
    "serve": ServeSettings,
    "worker": WorkerSettings,
    "route": RouteSettings,
}

Option = dataclasses.Field[Any]


def options_of(kind: Any) -> dict[str, Option]:
    return {option.name: option for option in dataclasses.fields(kind)}


def is_required(option: Option) -> bool:
    return option.default is dataclasses.MISSING


def json_type(option: Option) -> str | None:
    """Returns the JSON Schema type of an option's values, such as "array" or "integer"."""
    schema = msgspec.json.schema(option.type)
    return cast(str | None, schema.get("anyOf", [schema])[0].get("type"))


def is_repeatable(option: Option) -> bool:
    return json_type(option) == "array"


def takes_json(option: Option) -> bool:
    return json_type(option) == "object"


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
