"""Splits the reasoning that opens a reply from the answer that follows it."""

import enum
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

    def __init__(self, tags: ThinkingTags, opened_by_prompt: bool) -> None:
        self._opener = tags.opener
        self._labelled = tags.opener + tags.label
        self._closer = Scanner(tags.closer, "\n" + tags.closer)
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
        if self._stage is _Stage.THINKING:
            reasoning, closer, text = self._closer.feed(self._trim(text))
            if closer:
                self._stage, self._after_tag = _Stage.ANSWERING, True
            elif is_last:
                reasoning += self._closer.flush()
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
