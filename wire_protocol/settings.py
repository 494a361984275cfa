"""The options of `serve`, `worker` and `route`, declared once for flags, variables and files."""

import dataclasses
import difflib
import tomllib
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from wire_protocol.errors import StartupError

ENV_PREFIX = "TWINPOOL_"

Count = Annotated[int, Meta(ge=1, le=1024)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Tokens = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Text = Annotated[str, Meta(min_length=1)]


def _doc(description: str) -> Meta:
    return Meta(description=description)


class Options:
    """A set of options that commands share. None has a `repr`, which would show the keys."""

    def __post_init__(self) -> None:
        """Refuses options that contradict each other."""


@dataclass(frozen=True, kw_only=True, repr=False)
class HttpOptions(Options):
    """Of every command that listens."""

    host: Annotated[Text, _doc("Where to listen. Beyond loopback, set --api-key or --no-auth.")] = (
        "127.0.0.1"
    )
    port: Annotated[Port, _doc("The HTTP port; 0 picks a free one.")] = 8000
    served_model_name: Annotated[
        Text | None, _doc("The name that clients ask for. By default, MODEL.")
    ] = None
    api_key: Annotated[Text | None, _doc("The bearer token that clients must send.")] = None
    admin_key: Annotated[Text | None, _doc("The bearer token for the admin routes.")] = None
    no_auth: Annotated[bool, _doc("Serve beyond loopback with no API key.")] = False
    tls_cert: Annotated[Text | None, _doc("A PEM certificate chain, for HTTP and gRPC.")] = None
    tls_key: Annotated[Text | None, _doc("The PEM private key of --tls-cert.")] = None
    request_timeout: Annotated[
        Seconds | None, _doc("Seconds after which a request is ended. By default, never.")
    ] = None
    image_hosts: Annotated[
        tuple[Text, ...], _doc("A host, or host:port, that pictures may come from. Repeatable.")
    ] = ()
    log_requests: Annotated[bool, _doc("Log one line for each request, with its id.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.tls_cert) != bool(self.tls_key):
            raise StartupError("--tls-cert and --tls-key go together. Set both.")
        if self.api_key and self.no_auth:
            raise StartupError("--api-key and --no-auth contradict each other. Set only one.")


@dataclass(frozen=True, kw_only=True, repr=False)
class RouterOptions(HttpOptions):
    """Of the router that drives Twinpool's own ranks."""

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
class EngineOptions(Options):
    """Of whatever starts ranks."""

    model: Annotated[Text, _doc("A name on the Hugging Face hub, or a folder.")]
    dp_size: Annotated[Count, _doc("Attention-DP ranks in each group.")] = 1
    tp_size: Annotated[Count, _doc("Tensor-parallel shards in each rank.")] = 1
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
    device: Annotated[Literal["auto", "cpu", "cuda"], _doc("What runs the model.")] = "auto"
    load_format: Annotated[
        Literal["auto", "dummy"], _doc("dummy serves random weights, and reads no checkpoint.")
    ] = "auto"


@dataclass(frozen=True, kw_only=True, repr=False)
class ClusterOptions(Options):
    """Of processes that are started apart, and have to find and trust each other."""

    cluster_secret: Annotated[
        Text | None,
        _doc("What a router and its workers share. By default, one made for this user and host."),
    ] = None
    advertise_host: Annotated[
        Text | None, _doc("Where other hosts reach this one. By default, its host name's address.")
    ] = None


@dataclass(frozen=True, kw_only=True, repr=False)
class ServeSettings(RouterOptions, EngineOptions):
    prefill: Annotated[
        Count | None, _doc("Worker groups that read prompts. By default, from the hardware.")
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
    pool_label: Annotated[
        Text | None, _doc("In a Ray job, use only nodes where this label is prefill or decode.")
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
        if self.scale_down_delay and not (self.max_prefill or self.max_decode):
            raise StartupError("--scale-down-delay needs --max-prefill or --max-decode.")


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
        Seconds, _doc("Seconds that a request from another router waits for its other half.")
    ] = 30.0


@dataclass(frozen=True, kw_only=True, repr=False)
class RouteSettings(ClusterOptions, RouterOptions):
    prefill: Annotated[tuple[Text, ...], _doc("The URL of a prefill worker. Repeatable.")]
    decode: Annotated[tuple[Text, ...], _doc("The URL of a decode worker. Repeatable.")]
    worker_key: Annotated[
        Text | None, _doc("The bearer token that the workers ask for. By default, --api-key.")
    ] = None
    model: Annotated[
        Text | None, _doc("Where this host finds the tokenizer. By default, the workers' MODEL.")
    ] = None


Settings = TypeVar("Settings", bound=Options)
Option = dataclasses.Field[Any]
Given = tuple[str, Any, str]  # an option, its value, and how an error refers to its source

_EXAMPLES: dict[type[Options], str] = {
    ServeSettings: "serve HuggingFaceTB/SmolLM2-135M-Instruct",
    WorkerSettings: "worker HuggingFaceTB/SmolLM2-135M-Instruct --role prefill",
    RouteSettings: "route --prefill http://127.0.0.1:8001 --decode http://127.0.0.1:8002",
}


def options_of(kind: Any) -> dict[str, Option]:
    return {option.name: option for option in dataclasses.fields(kind)}


def is_required(option: Option) -> bool:
    return option.default is dataclasses.MISSING


def is_repeatable(option: Option) -> bool:
    return bool(msgspec.json.schema(option.type).get("type") == "array")


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def load_settings(
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    config: Path | None = None,
    kind: type[Settings] = ServeSettings,  # type: ignore[assignment]
) -> Settings:
    """Flags win over the environment, which wins over the config file. None means not given."""
    options = options_of(kind)
    given = [
        *(_from_file(config, options) if config else ()),
        *_from_environment(environment, options),
        *((option, value, flag(option)) for option, value in flags.items()),
    ]
    values = {
        option: _convert(options[option], value, source)
        for option, value, source in given
        if value not in (None, [], ())
    }
    for name, option in options.items():
        if is_required(option) and name not in values:
            wanted = "Name a model" if name == "model" else f"Give {flag(name)}"
            raise StartupError(f"{wanted}, as in: twinpool {_EXAMPLES[kind]}")
    return kind(**values)


def _convert(option: Option, value: Any, source: str) -> Any:
    if isinstance(value, str) and is_repeatable(option):
        value = value.replace(",", " ").split() or [""]
    try:
        return msgspec.convert(value, option.type, strict=False)
    except msgspec.ValidationError as error:
        choices = msgspec.json.schema(option.type).get("enum")
        reason = f"Choose from {', '.join(choices)}" if choices else str(error)
        reason = reason.replace(" | null", "").removesuffix(", got `str`")
        raise StartupError(f"Bad value for {source}. {reason}.") from error


def _nearest(name: str, options: Iterable[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(name, options, n=1, cutoff=cutoff)), None)


def _from_environment(environment: Mapping[str, str], options: Container[str]) -> Iterator[Given]:
    """One environment may serve several commands, so each passes over the others' variables."""
    known = {name for kind in _EXAMPLES for name in options_of(kind)}
    for variable, value in environment.items():
        # Kubernetes sets TWINPOOL_PORT=tcp://... in every pod beside a Service of that name.
        if not variable.startswith(ENV_PREFIX) or not value or value.startswith("tcp://"):
            continue
        option = variable.removeprefix(ENV_PREFIX).lower()
        if option in options:
            yield option, value, variable
        elif option not in known and (meant := _nearest(option, known, cutoff=0.8)):
            raise StartupError(
                f"Unknown variable {variable}. Did you mean {ENV_PREFIX}{meant.upper()}?"
            )


def _from_file(path: Path, options: Collection[str]) -> Iterator[Given]:
    seen = set()
    for key, value in _read_entries(path):
        option = key.replace("-", "_")
        if option not in options:
            meant = _nearest(option.lower(), options, cutoff=0.6)
            hint = f"Did you mean {flag(meant)[2:]!r}?" if meant else "See --help."
            raise StartupError(f"Unknown key {key!r} in {path}. {hint}")
        if option in seen:
            raise StartupError(f"The key {key!r} appears twice in {path}.")
        seen.add(option)
        yield option, value, f"{key!r} in {path}"


def _read_entries(path: Path) -> Iterable[tuple[str, Any]]:
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".yaml", ".yml"):
        raise StartupError(f"The config file {path} must end in .yaml, .yml or .toml.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text).items() if suffix == ".toml" else _yaml_entries(text)
    except OSError as error:
        raise StartupError(f"Cannot read the config file {path}: {error.strerror}.") from error
    except ValueError as error:
        raise StartupError(f"Cannot read the config file {path}: {error}.") from error


def _yaml_entries(text: str) -> list[tuple[str, Any]]:
    """Keeps values as they were typed: YAML's own guesses would turn a key of 0123 into 83."""
    import yaml

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        # The library's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        raise ValueError("bad YAML" + (f" at line {mark.line + 1}" if mark else "")) from error
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it must map options to values")

    def typed(node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [item.value for item in node.value]
        return None if node.tag.endswith(":null") else node.value

    return [(str(key.value), typed(value)) for key, value in root.value]
