"""Steps a runner by hand, and notes the logprobs of a few tokens at each row that it computes."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

from engine_core.batch import PAGE_TOKENS, Batch, Sequence, Span
from engine_core.runner.model_runner import Runner
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

MOST_NEW_TOKENS = 256


class Case(NamedTuple):
    group: str
    name: str


class Observation(NamedTuple):
    case: Case
    text: int
    position: int
    logprobs: list[float]


@dataclass(eq=False)
class Stream:
    text: int
    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    computed: int = 0
    sequence: Sequence | None = None

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


class Driver:
    """Streams follow `texts` as far as those go, and add to them the tokens that they draw.

    So a second driver repeats the tokens of the first, and one reference serves both.
    """

    def __init__(
        self, runner: Runner, free: list[int], vocab: int, probes: list[int], texts: list[list[int]]
    ) -> None:
        self.chunk_tokens = runner.chunk_tokens
        self.observations: list[Observation] = []
        self._runner = runner
        self._free = free
        self._vocab = vocab
        self._probes = probes
        self._texts = texts
        self._streams = 0
        self._random = random.Random(0)

    def stream(self) -> Stream:
        if self._streams == len(self._texts):
            self._texts.append([])
        self._streams += 1
        return Stream(self._streams - 1)

    def prompt(self, stream: Stream, rows: int, scored: int = 0) -> Stream:
        """Starts a request with `rows` beyond the stream's KV, of which the last are `scored`."""
        while stream.pending < rows:
            self._extend(stream, self._random.randrange(self._vocab))
        request = TokenizedGenerateReqInput(
            rid=str(stream.text),
            input_ids=list(stream.tokens),
            sampling_params=SamplingParams(
                max_new_tokens=MOST_NEW_TOKENS, seed=stream.text, ignore_eos=True
            ),
            return_logprob=True,
            logprob_start_len=len(stream.tokens) - scored if scored else -1,
            token_ids_logprob=self._probes,
        )
        stream.sequence = Sequence(request, list(stream.tokens), len(stream.tokens))
        return stream

    def step(self, cases: dict[Case, list[Stream]], most_rows: int | None = None) -> None:
        """One batch, with what each stream has pending."""
        work = [(case, stream) for case, streams in cases.items() for stream in streams]
        spans = [self._span(stream, most_rows or stream.pending) for _, stream in work]
        results = self._runner.run(Batch(spans))
        for (case, stream), span, result in zip(work, spans, results, strict=True):
            if result.retry_after:
                self.step({case: [stream]}, most_rows)
                continue
            if result.error or len(result.drawn) != span.draws:
                raise RuntimeError(f"{case.group}, {case.name}: {result.error or 'no token'}")
            tokens = result.scored + result.drawn
            self.observations += [
                Observation(case, stream.text, position, token.probed or [])
                for position, token in enumerate(tokens, span.end - len(tokens))
            ]
            stream.computed = span.end
            if result.drawn:
                self._follow(stream, span.sequence, result.drawn[0].id)

    def _span(self, stream: Stream, most_rows: int) -> Span:
        sequence = stream.sequence
        assert sequence
        end = stream.computed + min(stream.pending, most_rows)
        while len(stream.pages) < -(-end // PAGE_TOKENS) * len(self._runner.pool.groups):
            stream.pages.append(self._free.pop())
        sequence.pages += stream.pages[len(sequence.pages) :]
        sequence.computed = stream.computed
        return Span(sequence, stream.computed, end, draws=int(end == len(stream.tokens)))

    def _follow(self, stream: Stream, sequence: Sequence, drawn: int) -> None:
        if self._extend(stream, drawn) == drawn:
            sequence.tokens.append(drawn)
        else:  # the runner may remember its draw, so go on as a stream from another rank would
            stream.sequence = Sequence(sequence.request, stream.tokens[:], sequence.prompt_length)

    def _extend(self, stream: Stream, token: int) -> int:
        text = self._texts[stream.text]
        if len(text) == len(stream.tokens):
            text.append(token)
        stream.tokens.append(text[len(stream.tokens)])
        return stream.tokens[-1]
