"""The ways in which model families write tool calls."""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None  # tidied
    strict: bool
    definition: dict[str, Any]  # as the client sent it, which is what templates expect


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as `opening call separator call closing`."""

    opening: tuple[str, ...]
    separator: tuple[str, ...]
    closing: tuple[str, ...]
    opener: str  # the marker that announces calls
    closer: str | None = None
    # A call is `{"name": name, arguments_key: {...}}`, or else `name arguments_marker {...}`.
    arguments_key: str = "arguments"
    arguments_marker: str | None = None
    short_ids: bool = False  # the template insists on ids of nine letters and digits

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.closer, self.arguments_marker)))

    @property
    def needs_opener(self) -> bool:
        """Whether calls follow the opener. If not, a reply may begin with a bare call object."""
        return self.opener in self.opening

    def new_id(self) -> str:
        return self.template_id(f"call_{secrets.token_hex(12)}")

    def template_id(self, call_id: str) -> str:
        """Returns the id in a form that the template accepts, even if another server made it."""
        if not self.short_ids or (len(call_id) == 9 and call_id.isalnum()):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]


HERMES = ToolFormat(
    opening=("<tool_call>", "\n"),
    separator=("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    closing=("\n", "</tool_call>"),
    opener="<tool_call>",
    closer="</tool_call>",
)
LLAMA3 = ToolFormat(
    opening=(), separator=("; ",), closing=(), opener="<|python_tag|>", arguments_key="parameters"
)
MISTRAL = ToolFormat(
    opening=("[TOOL_CALLS]", " ["),
    separator=(", ",),
    closing=("]",),
    opener="[TOOL_CALLS]",
    short_ids=True,
)
MISTRAL_ARGS = ToolFormat(
    opening=("[TOOL_CALLS]",),
    separator=("[TOOL_CALLS]",),
    closing=(),
    opener="[TOOL_CALLS]",
    arguments_marker="[ARGS]",
    short_ids=True,
)
# Its calls are messages, like its reasoning and its answer, so `HarmonyParser` reads all three.
HARMONY = ToolFormat(
    opening=("<|channel|>", "commentary to=functions."),
    separator=(),
    closing=(),
    opener="<|channel|>",
    arguments_marker="<|message|>",
)


def detect_format(template_source: str) -> ToolFormat | None:
    if all(marker in template_source for marker in HARMONY.markers):
        return HARMONY
    if "[TOOL_CALLS]" in template_source:
        return MISTRAL_ARGS if "[ARGS]" in template_source else MISTRAL
    # Some templates put XML between the same tags.
    if "<tool_call>" in template_source and "<function=" not in template_source:
        return HERMES
    if "<|start_header_id|>" in template_source and "ipython" in template_source:
        return LLAMA3
    return None
