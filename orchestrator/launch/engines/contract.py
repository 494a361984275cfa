"""What another engine must say to be started in a group. Nothing here does I/O."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from orchestrator.launch.layout import CpuShare
from wire_protocol.config.settings import (
    DRAFT_TOKENS,
    EngineOptions,
    ServeSettings,
    flag,
    options_of,
)
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role

Flags = dict[str, object]  # True is a flag with no value, and None leaves the flag out.

NEED_OWN_RANKS = {
    "routers": "It needs Twinpool's own engine",
    "image_hosts": "The engine fetches images itself, so limit that in --engine-args",
}


@dataclass(frozen=True, kw_only=True)
class EngineStart:
    """What one node runs of one group's engine."""

    options: EngineOptions  # Its model is a hub name at a commit, or a folder.
    group: str
    role: Role
    hands_off: bool  # Without it, no KV ever leaves or enters this engine.
    served_names: tuple[str, ...]
    chat_template: str | None = None
    tp_size: int = 1
    dp_size: int = 1  # The group has `dp_size * tp_size` shards, over all of its nodes.
    node_count: int = 1
    node_rank: int = 0
    device: Literal["cpu", "cuda"]
    shards: tuple[CpuShare, ...]  # There is one for each shard on this node.
    memory_share: float | None = None  # A shard takes this much of its GPU, or else the default.
    kv_cache_bytes: int | None = None  # On CPUs, each shard's KV pool should take this much.
    arguments: tuple[str, ...] = ()  # These are the user's own flags.
    key: str = field(repr=False)  # The router sends this bearer token.
    python: str | None = None
    directory: str | None = None  # Relative paths start here, or else in the actor's own folder.

    def gives(self, name: str) -> bool:
        """Whether the user's own flags include this one."""
        return name in flag_names(self.arguments)


@dataclass(frozen=True)
class Node:
    """What a node has set aside for one start of the engine."""

    host: str
    ports: range  # The first is for HTTP.
    folder: Path  # Only this user can open it, and it is removed with the engine.
    template_file: Path | None = None


@dataclass(frozen=True)
class Command:
    arguments: list[str]  # These follow the interpreter. Any user of the host can read them.
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    defaults: dict[str, str] = field(default_factory=dict)  # The user's own variables win.


class EngineLauncher(ABC):
    """Translates Twinpool's options into one engine's command line."""

    name: ClassVar[str]  # As users see it.
    module: ClassVar[str]  # This is its Python package, and its value of `--engine`.
    # These options are refused, with this advice, unless they are at their defaults.
    unsupported: ClassVar[Mapping[str, str]] = {}
    # The user may not give these flags of the engine's. A key lists a flag's spellings.
    reserved: ClassVar[Mapping[str, str]] = {}
    health_path: ClassVar[str] = "/health"
    longest_step_seconds: ClassVar[float] = 300.0  # An engine that is silent for longer is frozen.

    def check(self, settings: ServeSettings) -> None:
        """Refuses what this engine would not honour, before anything is started."""
        options = options_of(ServeSettings)
        for name, advice in {**NEED_OWN_RANKS, **self.unsupported}.items():
            if getattr(settings, name) != options[name].default:
                raise StartupError(f"{flag(name)} does not apply to {self.name}. {advice}.")
        if settings.quantization == "int8":
            raise StartupError(
                f"--quantization int8 does not apply to {self.name}. Serve a quantized checkpoint, "
                f"or name one of {self.name}'s methods in --engine-args."
            )
        if settings.draft_tokens not in (0, DRAFT_TOKENS) and not settings.draft_model:
            raise StartupError(
                f"--draft-tokens applies to {self.name} only with --draft-model. For its other "
                "methods, put its own --speculative flags in --engine-args."
            )
        given = {name for role in Role for name in flag_names(settings.engine_arguments(role))}
        for spellings, advice in self.reserved.items():
            for name in given.intersection(spellings.split()):
                raise StartupError(f"{self.name} cannot be given {name} here. {advice}.")

    @abstractmethod
    def port_count(self, start: EngineStart) -> int:
        """Returns how many consecutive ports the engine needs on each node."""

    @abstractmethod
    def command(self, start: EngineStart, node: Node, leader: Node) -> Command:
        """`leader` is the group's first node, which serves HTTP. On one host, it is `node`."""


def flag_names(arguments: Sequence[str]) -> set[str]:
    """Returns the flags among `arguments`, without their values, and with `_` spelled as `-`."""
    return {word.partition("=")[0].replace("_", "-") for word in arguments if word.startswith("-")}


def flag_words(flags: Flags) -> list[str]:
    words = []
    for name, value in flags.items():
        if value is True:
            words.append(name)
        elif isinstance(value, tuple):
            words += [name, *value]
        elif value is not None and value != {}:
            words += [name, str(value)]
    return words
