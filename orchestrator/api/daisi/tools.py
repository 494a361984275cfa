"""The tools that the operator offers to Daisi clients."""

import codecs
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.api.core.chat.tools import read_tools
from orchestrator.api.core.fields import Fields
from orchestrator.api.daisi.protocol import TOOL_GROUPS, name_of
from orchestrator.api.errors import invalid
from orchestrator.text.tool_formats import Tool
from wire_protocol.errors import RequestError, StartupError


class Toolbox:
    """The tools of `--daisi-tools`, whose file maps each group's name to function tools."""

    def __init__(self, path: str | None) -> None:
        self._groups = _load(Path(path)) if path else {}

    @property
    def everything(self) -> list[Tool]:
        return _distinct(self._groups.values())

    def of_groups(self, field: str, values: Collection[int]) -> list[Tool]:
        """Returns the groups' tools. Clients name many groups, so only one needs to have any."""
        self._require_some(field)
        names = dict.fromkeys(name_of(field, value, TOOL_GROUPS) for value in values)
        if tools := _distinct([self._groups.get(name, []) for name in names]):
            return tools
        known = ", ".join(self._groups)
        raise invalid(field, f"names {', '.join(names)}, but this server has only {known}")

    def named(self, name: str, group: int | None) -> Tool:
        self._require_some("ToolName")
        among = self.everything if group is None else self.of_groups("ToolGroup", [group])
        for tool in among:
            if tool.name == name:
                return tool
        known = ", ".join(tool.name for tool in among)
        raise invalid("ToolName", f"is {name[:128]!r}, which is not among these tools: {known}")

    def _require_some(self, field: str) -> None:
        if not self._groups:
            problem = f"{field} asks for tools, but the server was started without --daisi-tools."
            raise RequestError(problem, field, 412)


def _distinct(groups: Collection[list[Tool]]) -> list[Tool]:
    return list({tool.name: tool for tools in groups for tool in tools}.values())


def _load(path: Path) -> dict[str, list[Tool]]:
    try:
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        listed = msgspec.json.decode(content, type=dict[str, list[Any]])
        groups = {
            name: read_tools(Fields({"tools": tools}, name)) for name, tools in listed.items()
        }
    except OSError as error:
        raise StartupError(f"Cannot read --daisi-tools {path}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RequestError) as error:
        raise StartupError(f"Bad --daisi-tools file {path}: {error}") from error
    if unknown := sorted(groups.keys() - TOOL_GROUPS):
        problem = f"{unknown[0]!r} is not one of {', '.join(TOOL_GROUPS)}"
        raise StartupError(f"Bad --daisi-tools file {path}: {problem}.")
    by_name = {tool.name: tool for tool in _distinct(groups.values())}
    for tools in groups.values():
        for tool in tools:
            if tool != by_name[tool.name]:
                raise StartupError(f"Bad --daisi-tools file {path}: two tools are {tool.name!r}.")
    return {name: tools for name, tools in groups.items() if tools}
