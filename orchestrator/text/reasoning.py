"""Splits the reasoning that opens a reply from the answer that follows it."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from engine_core.sampling.thinking import LABELS, TAGS, opens_thinking
from orchestrator.text.scanner import Scanner


class ThinkingTags(NamedTuple):
    opener: str
    closer: str

    @classmethod
    def of_template(cls, source: str) -> "ThinkingTags":
        return next((tags for tags in _OTHER_TAGS if tags.opener in source), _USUAL_TAGS)

    @property
    def label(self) -> str:
        """The word that follows the opener, and is no part of the reasoning."""
        return LABELS.get(self.opener, "")

    def opened_by(self, prompt: str) -> bool:
        return opens_thinking(prompt, self.opener)


_USUAL_TAGS, *_OTHER_TAGS = (ThinkingTags(*pair) for pair in TAGS)


class _Stage(enum.Enum):
    UNDECIDED = enum.auto()
    THINKING = enum.auto()
    ANSWERING = enum.auto()


class ReasoningParser:
    """Drops the tags, and the blank lines around them. A later opener is ordinary text."""

    def __init__(
        self,
        tags: ThinkingTags,
        opened_by_prompt: bool,
        call_opener: str | None = None,
        is_quoted: Callable[[str, int], bool] = lambda marker, chars_after: False,
    ) -> None:
        """Models may call a tool with no closing tag, so a line that opens a call also ends it."""
        self._opener = tags.opener
        self._labelled = tags.opener + tags.label
        self._call_line = call_opener and "\n" + call_opener
        self._closer = Scanner(tags.closer, "\n" + tags.closer, *filter(None, [self._call_line]))
        self._is_quoted = is_quoted
        self._stage = _Stage.THINKING if opened_by_prompt else _Stage.UNDECIDED
        self._after_tag = opened_by_prompt
        self._blanks: list[str] = []  # these two hold the reply so far, while undecided
        self._start = ""

    @property
    def done(self) -> bool:
        """Whether all further text is answer, unchanged."""
        return self._stage is _Stage.ANSWERING and not self._after_tag

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the new (reasoning, answer)."""
        reasoning = ""
        if self._stage is _Stage.UNDECIDED:
            text = self._decide(text, is_last)
        while self._stage is _Stage.THINKING:
            before, closer, text = self._closer.feed(self._trim(text))
            reasoning += before
            if not closer:
                return reasoning + (self._closer.flush() if is_last else ""), ""
            if closer == self._call_line:
                if self._is_quoted(closer, len(text)):
                    reasoning += closer
                    continue
                text = closer + text
            self._stage, self._after_tag = _Stage.ANSWERING, True
        return reasoning, self._trim(text)

    def _decide(self, text: str, is_last: bool) -> str:
        if not self._start:
            visible = text.lstrip()
            self._blanks.append(text[: len(text) - len(visible)])
            text = visible
        self._start += text
        if self._labelled[:-1].startswith(self._start) and not is_last:
            return ""
        for opening in (self._labelled, self._opener):
            if self._start.startswith(opening):
                self._stage, self._after_tag = _Stage.THINKING, True
                return self._start.removeprefix(opening)
        self._stage = _Stage.ANSWERING
        return "".join(self._blanks) + self._start

    def _trim(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
