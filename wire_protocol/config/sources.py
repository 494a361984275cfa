"""Reads settings from flags, variables and a config file, and names the source of a bad one."""

import contextlib
import difflib
import json
import re
import tomllib
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from wire_protocol.config.hints import hint_for
from wire_protocol.config.settings import (
    ALIASES,
    COMMANDS,
    ENV_PREFIX,
    ONE_A_LINE,
    SECRETS,
    Option,
    Options,
    RouteSettings,
    ServeSettings,
    WorkerSettings,
    flag,
    is_repeatable,
    is_required,
    json_type,
    options_of,
    takes_json,
)
from wire_protocol.errors import StartupError

Settings = TypeVar("Settings", bound=Options)
Given = tuple[str, Any, str]  # an option, its value, and how an error refers to its source

_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}
_PLACEHOLDER = re.compile(r"\$\{[A-Za-z_][^}]*\}|\$\(\w+\)|^\$[A-Z_][A-Z0-9_]*$|^\{\{.*\}\}$")

_EXAMPLES: dict[type[Options], str] = {
    ServeSettings: "serve HuggingFaceTB/SmolLM2-135M-Instruct",
    WorkerSettings: "worker HuggingFaceTB/SmolLM2-135M-Instruct --role prefill",
    RouteSettings: "route --prefill http://127.0.0.1:8001 --decode http://127.0.0.1:8002",
}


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
        *_from_flags(flags),
    ]
    values = {
        option: _convert(options[option], value, source)
        for option, value, source in given
        if _is_set(value) and option not in SECRETS
    }
    # Only the source that wins is checked, as a file may leave a gap for a variable to fill.
    secrets = {option: (value, source) for option, value, source in given if option in SECRETS}
    for name, (value, source) in secrets.items():
        values[name] = _convert_secret(options[name], value, source)
    for name, option in options.items():
        if is_required(option) and name not in values:
            wanted = "Name a model" if name == "model" else f"Give {flag(name)}"
            raise StartupError(f"{wanted}, as in: twinpool {_EXAMPLES[kind]}")
    return kind(**values)


def _is_set(value: Any) -> bool:
    return value not in (None, [], ())


def _convert_secret(option: Option, value: Any, source: str) -> Any:
    texts = value if isinstance(value, list | tuple) else [value]
    if not texts or any(text is None or not str(text).strip() for text in texts):
        raise StartupError(f"Bad value for {source}. It is empty: give a value, or leave it out.")
    converted = _convert(option, value, source)
    if any(map(_PLACEHOLDER.search, converted if is_repeatable(option) else [converted])):
        raise StartupError(
            f"Bad value for {source}. It names a variable, and nothing expands those here. "
            f"Put the value itself in {ENV_PREFIX}{option.name.upper()}."
        )
    return converted


def _read_text(option: Option, text: str) -> Any:
    """Reads the spellings that YAML has and JSON lacks, where the option's type asks for them."""
    if option.name in ONE_A_LINE:
        return [line.strip() for line in text.split("\n") if line.strip()] or [""]
    if is_repeatable(option):
        return text.replace(",", " ").split() or [""]
    kind = json_type(option)
    if kind == "boolean":
        return _BOOLEANS.get(text.lower(), text)
    if kind in ("integer", "number"):
        with contextlib.suppress(ValueError):
            return int(text) if kind == "integer" else float(text)
    return text


def _read_json(value: Any, source: str) -> Any:
    """Parses JSON. A file's mapping goes through it too, as TOML has values that JSON lacks."""
    try:
        return msgspec.json.decode(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, msgspec.DecodeError) as error:
        raise StartupError(f"Bad value for {source}. {error}.") from error


def _convert(option: Option, value: Any, source: str) -> Any:
    if takes_json(option):
        value = _read_json(value, source)
    elif isinstance(value, str):
        value = _read_text(option, value.strip())  # A Secret made from a file ends in a newline.
    elif isinstance(value, list | tuple):
        value = [item.strip() if isinstance(item, str) else item for item in value]
    try:
        return msgspec.convert(value, option.type, strict=False)
    except msgspec.ValidationError as error:
        choices = msgspec.json.schema(option.type).get("enum")
        reason = f"Choose from {', '.join(choices)}" if choices else str(error)
        reason = reason.replace(" | null", "").removesuffix(", got `str`")
        raise StartupError(f"Bad value for {source}. {reason}.") from error


def _from_flags(flags: Mapping[str, Any]) -> Iterator[Given]:
    for name, value in flags.items():
        if not _is_set(value):
            continue
        option = ALIASES.get(name, name)
        if option != name and _is_set(flags.get(option)):
            raise StartupError(f"{flag(name)} is another spelling of {option.upper()}. Give one.")
        yield option, value, flag(name)


def _from_environment(environment: Mapping[str, str], options: Container[str]) -> Iterator[Given]:
    """Reads variables, and skips other commands', as one environment may serve several."""
    known = {name for kind in COMMANDS.values() for name in options_of(kind)}
    for variable, value in environment.items():
        # Kubernetes sets TWINPOOL_PORT=tcp://... in every pod beside a Service of that name.
        if not variable.startswith(ENV_PREFIX) or value.startswith("tcp://"):
            continue
        option = variable.removeprefix(ENV_PREFIX).lower()
        option = ALIASES.get(option, option)
        if not value and option not in SECRETS:
            continue
        if option in options:
            yield option, value, variable
        elif option not in known and difflib.get_close_matches(option, known, cutoff=0.8):
            hint = hint_for(option, sorted(known), lambda meant: ENV_PREFIX + meant.upper())
            raise StartupError(f"Unknown variable {variable}. {hint}")


def _from_file(path: Path, options: Collection[str]) -> Iterator[Given]:
    seen, unknown = set(), []
    for key, value in _read_entries(path):
        option = key.replace("-", "_")
        option = ALIASES.get(option, option)
        if option not in options:
            hint = hint_for(key, options, lambda meant: repr(flag(meant)[2:]))
            unknown.append(f"Unknown key {key!r} in {path}. {hint}")
            continue
        if option in seen:
            raise StartupError(f"The key {key!r} appears twice in {path}.")
        seen.add(option)
        yield option, value, f"{key!r} in {path}"
    if unknown:
        raise StartupError(" ".join(unknown))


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

    def as_json(node: yaml.Node) -> Any:
        """Reads a value that has no declared type. JSON's rules go first, so 1e6 is a number."""
        if isinstance(node, yaml.MappingNode):
            return {str(key.value): as_json(value) for key, value in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [as_json(item) for item in node.value]
        if isinstance(node, yaml.ScalarNode) and not node.style:
            with contextlib.suppress(msgspec.DecodeError):
                return msgspec.json.decode(node.value)
            if node.tag.endswith((":null", ":bool", ":int", ":float")):
                return yaml.safe_load(node.value)
        return node.value

    def typed(node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return as_json(node)
        if isinstance(node, yaml.SequenceNode):
            return [None if item.tag.endswith(":null") else item.value for item in node.value]
        return None if node.tag.endswith(":null") else node.value

    try:
        return [(str(key.value), typed(value)) for key, value in root.value]
    except RecursionError as error:
        raise ValueError("a value contains itself") from error
