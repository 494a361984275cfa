"""The ways in which model families write tool calls, as data for one parser and one grammar."""

import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None  # tidied
    strict: bool
    definition: dict[str, Any]  # as the client sent it, which is what templates expect


class Slot(enum.Enum):
    """A word that differs from call to call. Its value is the pattern that a grammar allows."""

    NAME = None
    INDEX = "[0-9]{1,6}"
    SHORT_ID = "[A-Za-z0-9]{9}"


@dataclass(frozen=True)
class Maybe:
    """Parts that a model may leave out. The first of them is a marker or a space."""

    parts: "Parts"


# Each marker is a part of its own. A grammar insists on whitespace, and the parser does not.
Parts = tuple[str | Slot | Maybe, ...]


def is_marker(part: str) -> bool:
    return len(part) > 1 and any(bracket in part for bracket in "<>[")


def texts_of(parts: Parts) -> Iterator[str]:
    for part in parts:
        if isinstance(part, Maybe):
            yield from texts_of(part.parts)
        elif isinstance(part, str):
            yield part


@dataclass(frozen=True)
class JsonArguments:
    # If set, the object is the whole call: `{"name": name, key: arguments}`.
    key: str | None = None


@dataclass(frozen=True)
class TaggedArguments:
    """Each is `key_opener KEY key_closer value_opening VALUE value_closer gap`.

    A string is bare text, and any other value is JSON, so only the schema tells "1" from 1.
    """

    key_opener: str
    key_closer: str
    value_closer: str
    value_opening: tuple[str, ...] = ()
    gap: str = "\n"
    padding: str = ""  # stands on both sides of a value, and is no part of it
    json_key_closer: str | None = None  # If set, it ends the key of every value but a string.
    python_words: bool = False  # whether the template writes True, False and None


@dataclass(frozen=True)
class QuotedArguments:
    """Like JSON with no spaces, but keys are bare and sorted, and strings have no escapes."""

    quote: str


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `opening call separator call closing`, and each is `head arguments tail`."""

    name: str
    sign: str  # a pattern that is found in a template of this format, or in what it writes
    opening: Parts
    separator: Parts
    closing: Parts
    arguments: JsonArguments | TaggedArguments | QuotedArguments = JsonArguments()
    head: Parts = ()
    tail: Parts = ()
    # If set, a reply may begin with a bare call, and calls may also follow this marker.
    optional_opener: str | None = None
    ids: Literal["any", "short", "numbered"] = "any"

    @cached_property
    def opener(self) -> str:
        """The marker that announces calls."""
        return self.optional_opener or next(texts_of(self.opening))

    @cached_property
    def closer(self) -> str | None:
        return next(filter(is_marker, texts_of(self.closing)), None)

    @cached_property
    def call_key(self) -> str | None:
        """The key of the arguments, if a call is one JSON object."""
        return self.arguments.key if isinstance(self.arguments, JsonArguments) else None

    @cached_property
    def markers(self) -> tuple[str, ...]:
        texts = [self.opener, *texts_of((*self.head, *self.tail, *self.closing))]
        if isinstance(tags := self.arguments, TaggedArguments):
            texts += (tags.key_opener, tags.key_closer, tags.json_key_closer or "")
            texts += (*tags.value_opening, tags.value_closer)
        elif isinstance(tags, QuotedArguments):
            texts.append(tags.quote)
        return tuple(dict.fromkeys(filter(is_marker, texts)))


HERMES = ToolFormat(
    "Hermes",
    sign="<tool_call>",
    opening=("<tool_call>", "\n"),
    separator=("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    closing=("\n", "</tool_call>"),
    arguments=JsonArguments("arguments"),
)
QWEN3_CODER = replace(
    HERMES,
    name="Qwen3-Coder",
    sign=r"<tool_call>\s*<function=",
    head=("<function=", Slot.NAME, ">", "\n"),
    arguments=TaggedArguments("<parameter=", ">", "</parameter>", padding="\n", python_words=True),
    tail=("</function>",),
)
GLM_4_5 = ToolFormat(
    "GLM-4.5",
    sign=r"<tool_call>\w+\n<arg_key>",
    opening=("<tool_call>",),
    head=(Slot.NAME, "\n"),
    arguments=TaggedArguments("<arg_key>", "</arg_key>", "</arg_value>", ("\n", "<arg_value>")),
    separator=("</tool_call>", "\n", "<tool_call>"),
    closing=("</tool_call>",),
)
GLM_4_7 = replace(
    GLM_4_5,
    name="GLM-4.7",
    sign=r"<tool_call>\w+<arg_key>",
    head=(Slot.NAME,),
    arguments=TaggedArguments("<arg_key>", "</arg_key>", "</arg_value>", ("<arg_value>",), gap=""),
    separator=("</tool_call>", "<tool_call>"),
)
MINIMAX_M2 = ToolFormat(
    "MiniMax-M2",
    sign="<minimax:tool_call>",
    opening=("<minimax:tool_call>", "\n"),
    head=('<invoke name="', Slot.NAME, '">', "\n"),
    arguments=TaggedArguments('<parameter name="', '">', "</parameter>"),
    tail=("</invoke>",),
    separator=("\n",),
    closing=("\n", "</minimax:tool_call>"),
)
KIMI_K2 = ToolFormat(
    "Kimi K2",
    sign=re.escape("<|tool_calls_section_begin|>"),
    opening=("<|tool_calls_section_begin|>",),
    head=(
        *("<|tool_call_begin|>", "functions.", Slot.NAME, ":", Slot.INDEX),
        "<|tool_call_argument_begin|>",
    ),
    tail=("<|tool_call_end|>",),
    separator=(),
    closing=("<|tool_calls_section_end|>",),
    ids="numbered",
)
DEEPSEEK_V3 = ToolFormat(
    "DeepSeek-V3",
    sign="function<｜tool▁sep｜>",
    opening=("<｜tool▁calls▁begin｜>",),
    head=("<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>", Slot.NAME, "\n", "```json", "\n"),
    tail=("\n", "```", "<｜tool▁call▁end｜>"),
    separator=("\n",),
    closing=("<｜tool▁calls▁end｜>",),
)
DEEPSEEK_V3_1 = replace(
    DEEPSEEK_V3,
    name="DeepSeek-V3.1",
    sign=r"<｜tool▁call▁begin｜>\w+<｜tool▁sep｜>\{",
    head=("<｜tool▁call▁begin｜>", Slot.NAME, "<｜tool▁sep｜>"),
    tail=("<｜tool▁call▁end｜>",),
    separator=(),
)
DEEPSEEK_V3_2 = ToolFormat(
    "DeepSeek-V3.2",
    sign="<｜DSML｜function_calls>",
    opening=("<｜DSML｜function_calls>", "\n"),
    head=('<｜DSML｜invoke name="', Slot.NAME, '">', "\n"),
    arguments=TaggedArguments(
        '<｜DSML｜parameter name="',
        '" string="true">',
        "</｜DSML｜parameter>",
        json_key_closer='" string="false">',
    ),
    tail=(Maybe(("\n",)), "</｜DSML｜invoke>"),
    separator=("\n",),
    closing=("\n", "</｜DSML｜function_calls>"),
)
DEEPSEEK_V4 = replace(
    DEEPSEEK_V3_2,
    name="DeepSeek-V4",
    sign="<｜DSML｜tool_calls>",
    opening=("<｜DSML｜tool_calls>", "\n"),
    closing=("\n", "</｜DSML｜tool_calls>"),
)
GEMMA_4 = ToolFormat(
    "Gemma 4",
    sign=re.escape("<|tool_call>call:"),
    opening=("<|tool_call>",),
    head=("call:", Slot.NAME),
    arguments=QuotedArguments('<|"|>'),
    separator=("<tool_call|>", "<|tool_call>"),
    closing=("<tool_call|>",),
)
GRANITE_3 = ToolFormat(
    "Granite 3",
    sign=re.escape("<|tool_call|> followed by a JSON list"),
    opening=("<|tool_call|>", "["),
    separator=(", ",),
    closing=("]",),
    arguments=JsonArguments("arguments"),
)
LLAMA3 = ToolFormat(
    "Llama 3",
    sign=r"(?s)\A(?=.*<\|start_header_id\|>).*ipython",
    opening=(),
    separator=("; ",),
    closing=(),
    arguments=JsonArguments("parameters"),
    optional_opener="<|python_tag|>",
)
MISTRAL = ToolFormat(
    "Mistral",
    sign=r"\[TOOL_CALLS]",
    opening=("[TOOL_CALLS]", Maybe((" ",)), "["),
    separator=(", ",),
    closing=("]",),
    arguments=JsonArguments("arguments"),
    ids="short",
)
MISTRAL_ARGS = ToolFormat(
    "Mistral [ARGS]",
    sign=r"(?s)\[TOOL_CALLS].*\[ARGS]",
    opening=("[TOOL_CALLS]",),
    head=(Slot.NAME, Maybe(("[CALL_ID]", Slot.SHORT_ID)), "[ARGS]"),
    separator=("[TOOL_CALLS]",),
    closing=(),
    ids="short",
)
# Its calls are messages, like its reasoning and its answer, so `HarmonyParser` reads all three.
HARMONY = ToolFormat(
    "Harmony",
    sign=r"(?s)\A(?=.*<\|channel\|>).*<\|message\|>",
    opening=("<|channel|>",),
    separator=(),
    closing=(),
)

# A format comes before any whose sign its own templates also have.
FORMATS = (
    *(HARMONY, MISTRAL_ARGS, MISTRAL, QWEN3_CODER, GLM_4_5, GLM_4_7, MINIMAX_M2, KIMI_K2),
    *(DEEPSEEK_V3_1, DEEPSEEK_V3, DEEPSEEK_V3_2, DEEPSEEK_V4, GEMMA_4, GRANITE_3, HERMES, LLAMA3),
)
