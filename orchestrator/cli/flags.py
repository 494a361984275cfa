"""The flags that commands share: one for each setting, a hint for any other, and numbers."""

import inspect
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from typer.core import TyperCommand

from wire_protocol.config.hints import as_option, hint_for
from wire_protocol.config.settings import (
    ALIASES,
    ENV_PREFIX,
    Option,
    Options,
    flag,
    is_repeatable,
    is_required,
    options_of,
)

Command = Callable[..., None]

_METAVARS = {"integer": "N", "number": "S", "string": "TEXT", "object": "JSON"}
_FLAG = re.compile(r"--?[A-Za-z]")


def _check_positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be above 0")
    return value


def positive(metavar: str, described: str) -> Any:
    """Returns an option whose value must be finite and above 0."""
    return typer.Option(metavar=metavar, help=described, callback=_check_positive)


TimeScale = Annotated[float | None, positive("X", "Multiplies the trace's times; 0.5 is faster.")]
InputScale = Annotated[float | None, positive("X", "Multiplies the trace's prompt lengths.")]
OutputScale = Annotated[float | None, positive("X", "Multiplies the trace's output lengths.")]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        envvar=ENV_PREFIX + "CONFIG", metavar="FILE", help="A YAML or TOML file of options."
    ),
]


class HintingCommand(TyperCommand):
    """Reports every unknown flag with our hint. Click would suggest any flag that looks alike."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {name: each for each in self.get_params(ctx) for name in each.opts}
        options = [as_option(name) for name in known if name.startswith("--")]
        unknown, words = [], iter(args)
        for word in words:
            if word == "--":
                break
            if not _FLAG.match(word):
                continue
            name, has_value, _ = word.partition("=")
            if name not in known:
                unknown.append(f"No such option: {name}. {hint_for(name, options, flag)}")
            elif not has_value and not getattr(known[name], "is_flag", False):
                next(words, None)  # Its value may begin with a dash.
        if unknown:
            ctx.fail("\n".join(unknown))
        return super().parse_args(ctx, args)


def _parameter(option: Option) -> inspect.Parameter:
    """Declares a flag as text, so that one parser checks flags, variables and files alike."""
    schema = msgspec.json.schema(option.type)
    described = schema["description"]
    kind: Any = str | None
    if option.name == "model" and is_required(option):
        default = typer.Argument(None, help=described, metavar=option.name.upper())
    elif is_repeatable(option):
        kind = list[str] | None
        default = typer.Option(None, flag(option.name), help=described, metavar="TEXT")
    elif option.default is False:
        kind = bool | None
        default = typer.Option(None, flag(option.name), help=described)
    else:
        if option.default is not None and not is_required(option):
            described += f"  [default: {option.default}]"
        value = schema.get("anyOf", [schema])[0]
        metavar = "|".join(value["enum"]) if "enum" in value else _METAVARS[value["type"]]
        if value.get("maximum") == 1:  # Every other number is in seconds.
            metavar = "F"
        names = [option.name, *(alias for alias, name in ALIASES.items() if name == option.name)]
        default = typer.Option(None, *map(flag, names), help=described, metavar=metavar)
    return _keyword(option.name, default, kind)


def _keyword(name: str, default: Any, kind: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def with_settings(kind: type[Options]) -> Callable[[Command], Command]:
    """Replaces a command's `**flags` with one parameter for each setting."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        options = options_of(kind)
        parameters = [*own, *map(_parameter, options.values())]
        if is_required(options["model"]):  # It is then an argument, which cannot also be a flag.
            spelling = typer.Option(None, help="Another spelling of MODEL.", metavar="TEXT")
            parameters.append(_keyword("model_path", spelling, str | None))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate
