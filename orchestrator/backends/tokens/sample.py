"""Runs one choice of one attempt on another engine, and reports it as our own ranks would.

An engine cannot be given a sequence that is under way. So the accepted tokens are appended to the
prompt, if that leaves every later draw's distribution as it was. If not, a request whose draws
repeat is run from its start, and must give those tokens again. Any other request ends there.
"""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from engine_core.kv_cache.page_keys import extend_keys
from orchestrator.backends.tokens.cache import FINGERPRINT, PAGE_TOKENS, Salts
from orchestrator.backends.tokens.costs import prompt_work
from orchestrator.backends.tokens.protocol import TokenSink
from orchestrator.backends.tokens.rank import EngineRank
from wire_protocol.errors import RequestError
from wire_protocol.outputs import (
    AnyEvent,
    Failed,
    Finish,
    HandoffReport,
    PromptReport,
    Token,
    TokenReport,
)
from wire_protocol.request import TokenizedGenerateReqInput

TRANSPORT = "engine"  # The engine moves KV by its own means.
# An engine's noise starts again with each call, so a continuation must not reuse its seed.
_SEED_STRIDE = 0x9E3779B97F4A7C15

Generate = Callable[[TokenizedGenerateReqInput, EngineRank, EngineRank, TokenSink], Awaitable[None]]


@dataclass
class EngineAttempt:
    """What the samples of an attempt share."""

    rid: str
    request: TokenizedGenerateReqInput
    prefill: EngineRank
    decode: EngineRank
    obstacle: str | None  # This field keeps the accepted tokens out of the prompt.
    reporter: "Sample | None" = None  # The first sample to be prefilled reports the prompt.


class _Diverged(Exception):
    """The engine has drawn another token than the one that the client was given."""


class Sample:
    """A `TokenSink`."""

    def __init__(self, attempt: EngineAttempt, choice: int, salts: Salts) -> None:
        request = attempt.request
        self.is_finished = False
        self._attempt = attempt
        self._choice = choice
        self._salts, self._epoch = salts, salts.epoch
        self._prompt = request.input_ids or []
        self._accepted = list(request.output_ids)
        params = request.sampling_params
        self._repeats = request.has_own_seed or not params.temperature or params.top_k == 1
        self._keys: list[bytes] = []
        self._calls = 0
        # These describe the latest call. Each time is 0 until its event has come.
        self._prefill = attempt.prefill
        self._input_tokens = self._moved_tokens = self._position = 0
        self._started = self._prefilled = self._last_token = 0.0

    async def run(self, generate: Generate) -> None:
        attempt = self._attempt
        try:
            if self._accepted and attempt.obstacle and not self._repeats:
                raise _Diverged
            await self._call(generate, attempt.prefill)
        except _Diverged:
            if field := attempt.obstacle:
                problem = f"{field} keeps this request from continuing after its interruption."
                attempt.decode.report([Failed(attempt.rid, problem, field, 502)])
                return
            await self._call(generate, attempt.decode)  # It has just pulled the prompt's KV.
        if not self.is_finished:
            raise RequestError(f"{attempt.decode.address.host} cut its stream short", status=502)

    def on_prefilled(self, cached_tokens: int | None, scored: Sequence[Token] = ()) -> None:
        attempt, prefill, is_first = self._attempt, self._prefill, not self._prefilled
        cached = self._cached_on(prefill) if cached_tokens is None else cached_tokens
        if is_first:
            self._prefilled = time.monotonic()
            if prefill.meter:
                work = prompt_work(cached, self._input_tokens)
                prefill.meter.end_prompt(self, work, self._prefilled - self._started)
        # The other samples find the first one's prompt cached, which the client is not to be told.
        if self._calls == 1 and (attempt.reporter or self) is self:
            attempt.reporter = self
            shown = min(cached, len(self._prompt))
            prefill.report([PromptReport(attempt.rid, shown, list(scored))])
        if is_first:
            self._remember(prefill, self._input_tokens)
            self._moved_tokens = self._input_tokens - self._cached_on(attempt.decode)

    def on_first_token(self, token: Token, finish: Finish | None) -> bool:
        """Sends the token ahead of the KV, if decode should draw it too, and can be put right."""
        if self._repeats and not self._attempt.obstacle:
            self._prefill.report([self._accept(token, finish)])
        return self.is_finished

    def on_tokens(self, tokens: Sequence[Token], finish: Finish | None) -> None:
        if not tokens or self.is_finished:
            return
        decode, now = self._attempt.decode, time.monotonic()
        if not self._last_token:
            self._on_decoding(now)
        elif decode.meter:
            decode.meter.count_gap(self._last_token, now, len(tokens))
        self._last_token = now
        events: list[AnyEvent] = []
        for place, token in enumerate(tokens, 1):
            if self._position == len(self._accepted):
                events.append(self._accept(token, finish if place == len(tokens) else None))
            elif token.id != self._accepted[self._position]:
                raise _Diverged
            self._position += 1
        decode.report(events)

    async def _call(self, generate: Generate, prefill: EngineRank) -> None:
        decode, request = self._attempt.decode, self._next_request()
        self._prefill, self._input_tokens = prefill, len(request.input_ids or ())
        self._position = self._input_tokens - len(self._prompt)  # This is the engine's next.
        self._started, self._prefilled, self._last_token = time.monotonic(), 0.0, 0.0
        if prefill.meter:
            prefill.meter.begin_prompt(self)
        try:
            await generate(request, prefill, decode, self)
        finally:
            if prefill.meter and not self._prefilled:
                prefill.meter.end_prompt(self, None, 0)
            if self._last_token:  # The last token has no KV yet.
                self._remember(decode, len(self._prompt) + self._position - 1)

    def _next_request(self) -> TokenizedGenerateReqInput:
        attempt, request = self._attempt, self._attempt.request
        params, given = request.sampling_params, [] if attempt.obstacle else self._accepted
        self._calls += 1
        seed = ((params.seed or 0) + self._choice + len(given) * _SEED_STRIDE) % 2**63
        params = replace(
            params,
            n=1,
            # A seed slows an engine's sampler for the whole batch, so it gets only a client's.
            seed=seed if request.has_own_seed else None,
            max_new_tokens=max((params.max_new_tokens or 0) - len(given), 1),
            min_new_tokens=max(params.min_new_tokens - len(given), 0),
            stop=None,
            stop_strs=None,
        )
        return replace(
            request,
            rid=f"{attempt.rid}.{self._choice}.{self._calls}",
            input_ids=self._prompt + given,
            output_ids=[],
            sampling_params=params,
            cache_salt=self._salts.of(request),
            logprob_start_len=-1 if self._accepted else request.logprob_start_len,
        )

    def _accept(self, token: Token, finish: Finish | None) -> TokenReport:
        rid, position = self._attempt.rid, len(self._accepted)
        if not self._attempt.request.sampling_params.max_new_tokens:
            self.is_finished = True
            return TokenReport(rid, self._choice, 0, None, Finish.LENGTH)
        self._accepted.append(token.id)
        self.is_finished = finish is not None
        return TokenReport(rid, self._choice, position, token, finish)

    def _on_decoding(self, now: float) -> None:
        attempt, decode = self._attempt, self._attempt.decode
        if self._prefill is not decode:
            moved, seconds = self._moved_tokens, now - self._prefilled
            if decode.meter:
                decode.meter.count_copy(moved, seconds)
            if attempt.rid in decode.rids:  # A request for one token is the prefill rank's alone.
                self._prefill.rids.discard(attempt.rid)
                decode.report([HandoffReport(attempt.rid, TRANSPORT, moved, 1e3 * seconds)])

    def _cached_on(self, rank: EngineRank) -> int:
        return min(rank.cache.cached_tokens(self._page_keys()), self._input_tokens - 1)

    def _remember(self, rank: EngineRank, tokens: int) -> None:
        if self._epoch == self._salts.epoch:
            rank.cache.assume(self._page_keys(), tokens)
            rank.report_cache()

    def _page_keys(self) -> list[bytes]:
        tokens = self._prompt + self._accepted
        return extend_keys(self._keys, tokens, self._attempt.request, FINGERPRINT, PAGE_TOKENS)
