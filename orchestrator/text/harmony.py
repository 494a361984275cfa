"""Reads a reply in Harmony, the format of gpt-oss, as it is written.

A reply is a run of messages, each `<|start|>assistant HEADER <|message|> TEXT <|end|>`. The header
names a channel, and in a call also a recipient, which may stand before or after the channel.
"""

import enum
import re
from collections.abc import Callable, Collection

from orchestrator.text.scanner import Scanner
from orchestrator.text.tool_parser import CallDelta

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END = "<|message|>", "<|end|>"
_ENDINGS = (END, "<|call|>", "<|return|>")
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *_ENDINGS)
EFFORTS = ("low", "medium", "high")

_TO = " to="
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")
_ANALYSIS = re.compile(re.escape(CHANNEL) + r"\s*analysis")
_MAX_HEADER_CHARS = 512  # The rest of a header that never ends is dropped.


def awaits_header(prompt: str) -> bool:
    """Whether the prompt ends where the header of the assistant's message begins."""
    return prompt.endswith(f"{START}assistant")


class _Part(enum.Enum):
    REASONING = enum.auto()
    CONTENT = enum.auto()
    ARGUMENTS = enum.auto()
    UNWANTED_CALL = enum.auto()


class HarmonyParser:
    """Drops markers and headers. Text that has no header is content."""

    is_plain = False  # Another message can follow any text.

    def __init__(
        self,
        names: Collection[str],
        is_special: Callable[[int], bool],
        *,
        in_header: bool = True,
        parallel: bool = True,
        splits_reasoning: bool = True,
    ) -> None:
        """`is_special` says whether a special token wrote the reply's character at an index.

        A model that quotes a marker spells it in ordinary tokens, and that must stay text.
        """
        self.calls = 0
        self._names = names
        self._is_special = is_special
        self._parallel = parallel
        self._splits_reasoning = splits_reasoning
        self._markers = Scanner(*MARKERS)
        self._position = 0  # how many characters were fed
        self._header = "" if in_header else None
        self._part = _Part.CONTENT
        self._gaps: dict[_Part, str] = {}  # what goes before the next text of a part that has some
        self._texts = {_Part.REASONING: "", _Part.CONTENT: ""}
        self._deltas: list[CallDelta] = []

    def feed(self, text: str, is_last: bool) -> tuple[str, str, list[CallDelta]]:
        """Returns the new reasoning, content, and parts of calls."""
        self._position += len(text)
        while text:
            before, marker, text = self._markers.feed(text)
            if marker and not self._is_special(self._position - len(text) - 1):
                before, marker = before + marker, None
            self._read_text(before)
            if marker:
                self._read_marker(marker)
        # A stop string can end the reply in the middle of a marker.
        if is_last and (held := self._markers.flush()) and not self._is_special(self._position - 1):
            self._read_text(held)
        (reasoning, content), deltas = self._texts.values(), self._deltas
        self._texts, self._deltas = dict.fromkeys(self._texts, ""), []
        return reasoning, content, deltas

    def _read_text(self, text: str) -> None:
        if self._header is not None:
            text = self._header + text
            # A header begins with a marker or a recipient.
            if "<|" in self._header or _TO.startswith(text[: len(_TO)]):
                self._header = text[:_MAX_HEADER_CHARS]
                return
            self._open("")
        if not text:
            return
        if self._part is _Part.ARGUMENTS:
            if not self._deltas:
                self._deltas.append(CallDelta(self.calls - 1, None))
            self._deltas[-1].arguments.append(text)
        elif self._part is not _Part.UNWANTED_CALL:
            self._texts[self._part] += self._gaps.get(self._part, "") + text
            self._gaps[self._part] = ""

    def _read_marker(self, marker: str) -> None:
        if marker in _ENDINGS:
            self._header = ""
        elif marker == MESSAGE:
            if self._header is not None:
                self._open(self._header)
        elif self._header is not None or marker != CONSTRAIN:
            self._header = (self._header or "") + marker

    def _open(self, header: str) -> None:
        """Begins a message. Its recipient makes it a call, as calls also come in `analysis`."""
        self._header = None
        self._gaps = dict.fromkeys(self._gaps, "\n\n")
        recipient = _RECIPIENT.search(header)
        if not recipient or recipient[1] not in self._names:
            is_reasoning = self._splits_reasoning and _ANALYSIS.search(header)
            self._part = _Part.REASONING if is_reasoning else _Part.CONTENT
        elif self.calls and not self._parallel:
            self._part = _Part.UNWANTED_CALL
        else:
            self._part = _Part.ARGUMENTS
            self._deltas.append(CallDelta(self.calls, recipient[1]))
            self.calls += 1
