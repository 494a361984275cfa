"""One running request, as every dialect sees it: text, stop strings and usage."""

import enum
import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any, Protocol

from orchestrator.api.core.output_budget import OutputBudget
from orchestrator.observability import request_ids
from orchestrator.router.contract import RequestHandle, Route
from orchestrator.text.detokenizer import Detokenizer
from orchestrator.text.scanner import Scanner
from orchestrator.text.tokenizer import Tokenizer
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Finish, PromptReport, Token
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

logger = logging.getLogger(__name__)


class Ending(enum.StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"


class Choice:
    """One sequence of a request. Its text never includes what might yet become a stop string."""

    def __init__(self, index: int, params: SamplingParams, detokenizer: Detokenizer) -> None:
        self.index = index  # among all the choices of a batch
        self.tokens: list[Token] = []
        self.offsets: list[int] = []  # where each token begins in the text
        self.ending: Ending | None = None
        self.matched: int | str | None = None  # the token id or the string that stopped it
        self.route = Route()  # set when it ends
        self._params = params
        self._detokenizer = detokenizer
        self._stops = Scanner(*params.stop) if params.stop else None
        self._pieces: list[str] = []
        self._taken = 0
        self._decoded_chars = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def tokens_within(self, chars: int) -> int:
        """Counts the tokens in the first `chars` characters, less one that runs on into a stop."""
        count = bisect_left(self.offsets, chars)
        end = self.offsets[count] if count < len(self.offsets) else self._decoded_chars
        return count - (end > chars and not self._params.no_stop_trim)

    def token_at(self, char: int) -> Token:
        """Returns the token that wrote this character of the text."""
        return self.tokens[bisect_right(self.offsets, char) - 1]

    def take_text(self) -> str:
        """Returns the text that is new since the last call."""
        start, self._taken = self._taken, len(self._pieces)
        return "".join(self._pieces[start:])

    def add(self, token: Token, finish: Finish | None) -> None:
        self.tokens.append(token)
        self.offsets.append(self._decoded_chars)
        if finish is Finish.STOP:
            self.matched = token.id
            if not self._params.no_stop_trim:
                return
        text = self._detokenizer.feed(token.id)
        self._decoded_chars += len(text)
        if self._stops:
            self._scan(self._stops, text)
        else:
            self._pieces.append(text)

    def end(self, ending: Ending) -> None:
        self._pieces.append(
            (self._stops.flush() if self._stops else "") + self._detokenizer.flush()
        )
        self.ending = ending

    def _scan(self, stops: Scanner, text: str) -> None:
        while text:
            before, stop, text = stops.feed(text)
            self._pieces.append(before)
            if stop is None:
                return
            too_early = len(self.tokens) <= self._params.min_new_tokens
            if too_early or self._params.no_stop_trim:
                self._pieces.append(stop)
            if not too_early:
                self.ending, self.matched = Ending.STOP, stop
                return


class Sink(Protocol):
    """A dialect's side of a generation. It is never called from inside `Service.start`."""

    def on_output(self, generation: "Generation", choice: Choice) -> None:
        """Is called at a choice's first token, every `stream_interval` tokens, and at its end."""

    def on_error(self, error: RequestError) -> None:
        """Is called if the generation fails. No other call follows."""


class Generation:
    """The router's `Listener` for one prompt and its `n` choices."""

    def __init__(
        self,
        request: TokenizedGenerateReqInput,
        sink: Sink,
        tokenizer: Tokenizer,
        hidden_ids: frozenset[int],
        first_index: int,
        on_close: Callable[["Generation"], None],
        budget: OutputBudget,
    ) -> None:
        params = request.sampling_params
        self.request = request
        self.rid = str(request.rid)  # the client's id, which the router may replace
        self.prompt_tokens = len(request.input_ids or ())
        self.prompt = PromptReport(self.rid, cached_tokens=0)
        spaced = params.spaces_between_special_tokens and not params.skip_special_tokens
        self.choices = [
            Choice(first_index + offset, params, Detokenizer(tokenizer, hidden_ids, spaced))
            for offset in range(params.n)
        ]
        self.abort_message: str | None = None
        self.handle: RequestHandle | None = None  # None if nothing was submitted
        self._log_name = request_ids.log_name(self.rid)
        self._sink = sink
        self._on_close = on_close
        self._budget = budget if budget.applies_to(request) else None
        self._interval = params.stream_interval or 1
        self._unfinished = params.n

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    def finish_reason(self, choice: Choice) -> dict[str, Any]:
        """Returns why a choice ended, in the shape that `/generate` and the engine wire share."""
        if choice.ending is Ending.STOP:
            return {"type": choice.ending, "matched": choice.matched}
        if choice.ending is Ending.LENGTH:
            return {"type": choice.ending, "length": len(choice.tokens)}
        status = 400 if self.request.validation_error else None
        return {"type": choice.ending, "message": self.abort_message, "status_code": status}

    def route(self, choice: Choice) -> Route:
        """Returns where a choice is running, or where it ended."""
        if choice.ending or not self.handle:
            return choice.route
        return self.handle.route(choice.index - self.choices[0].index)

    def on_prompt(self, report: PromptReport) -> None:
        self.prompt = report

    def on_token(self, choice: int, token: Token | None, finish: Finish | None) -> None:
        try:
            own = self.choices[choice]
            if token is not None:
                if self._budget and (error := self._budget.spend(self.request)):
                    self.on_error(error)
                    return
                own.add(token, finish)
            if own.ending:
                self._conclude(choice, stop=finish is None)
            elif finish:
                own.end(Ending(finish.value))
                self._conclude(choice, stop=False)
            elif (count := len(own.tokens)) % self._interval == 0 or count == 1:
                self._sink.on_output(self, own)
        except Exception:
            # The caller is in the middle of delivering other requests' tokens.
            logger.exception("request %s could not be answered", self._log_name)
            self.on_error(RequestError("The server could not write the reply.", status=500))

    def on_error(self, error: RequestError) -> None:
        self.cancel()
        self._sink.on_error(error)

    def abort(self, message: str) -> None:
        """Ends every choice where it stands, and tells the sink."""
        self.abort_message = message
        for number, choice in enumerate(self.choices):
            if self._unfinished and not choice.ending:
                choice.end(Ending.ABORT)
                self._conclude(number, stop=True)

    def cancel(self) -> None:
        """Frees everything, and tells the sink nothing. It does nothing after the end."""
        if self._unfinished:
            self._unfinished = 0
            if self.handle:
                self.handle.cancel()
            self._on_close(self)

    def _conclude(self, number: int, stop: bool) -> None:
        choice = self.choices[number]
        if self.handle:
            choice.route = self.handle.route(number)
            if stop:
                self.handle.stop(number)
        self._unfinished -= 1
        if not self._unfinished:
            self._on_close(self)
        self._sink.on_output(self, choice)
