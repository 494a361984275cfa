"""Builds and advances guides on other threads, so that a slow grammar delays only its own stream.

llguidance releases the GIL while it compiles a grammar and while it computes a mask.
"""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple

import msgspec

from engine_core.batch import Sequence
from engine_core.sampling.grammar_state import PROMPT_TAIL, Guide, needs_guide, needs_masks
from engine_core.sampling.grammars import GrammarCompiler, grammar_fields
from engine_core.sampling.lanes import Lanes
from engine_core.sampling.vocabulary import Vocabulary
from wire_protocol.errors import RequestError
from wire_protocol.request import TokenizedGenerateReqInput

_THREADS = 4
# Missing a step costs a sequence far more than the usual mask takes, so a step waits a little.
_WAIT_SECONDS = 0.002
_WAIT_SECONDS_PER_MASK = 0.0005


class _Job(NamedTuple):
    length: int  # of the sequence that the guide is for
    guide: Future[Guide]


class BackgroundGuides:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiler = GrammarCompiler(vocabulary)
        # Apart, so that running streams' masks never queue behind compilations.
        self._builders = Lanes(_THREADS, "guide-build")
        self._maskers = ThreadPoolExecutor(_THREADS, "guide-mask")

    def prepare(self, sequences: list[Sequence]) -> dict[Sequence, Future[Guide]]:
        """The guides still at work after a short wait, which no guide is granted twice."""
        guided = [sequence for sequence in sequences if needs_guide(sequence.request)]
        if started := [_guide(sequence) for sequence in guided if self._start(sequence)]:
            wait(started, _WAIT_SECONDS + _WAIT_SECONDS_PER_MASK * len(started))
        return {sequence: _guide(sequence) for sequence in guided if not _guide(sequence).done()}

    def current(self, sequence: Sequence) -> Guide | RequestError | None:
        """Blocks only if `prepare` was skipped or its answer ignored."""
        if not needs_guide(sequence.request):
            return None
        self._start(sequence)
        match _guide(sequence).exception():
            case None:
                return _guide(sequence).result()
            case RequestError() as error:
                return error
            case error:
                return RequestError(f"Setting up sampling failed: {error!r}", status=500)

    def _start(self, sequence: Sequence) -> bool:
        """Set the guide to catching up with the tokens. False if there was no need."""
        tokens, prompt_length = sequence.tokens, sequence.prompt_length
        job: _Job | None = sequence.derived.get("guide")
        if job and job.length == len(tokens):
            return False
        if job and job.length < len(tokens) and job.guide.done() and not job.guide.exception():
            guide = job.guide
            if needs_masks(sequence.request.sampling_params):
                new = tokens[job.length :]
                guide = self._maskers.submit(_advance, sequence, guide.result(), new)
        else:
            tail = tokens[max(prompt_length - PROMPT_TAIL, 0) : prompt_length]
            build = partial(self._build, sequence, tail, tokens[prompt_length:])
            guide = self._builders.submit(_recipe(sequence.request), build)
        sequence.derived["guide"] = _Job(len(tokens), guide)
        return True

    def _build(self, sequence: Sequence, prompt_tail: list[int], generated: list[int]) -> Guide:
        _stop_if_dropped(sequence)
        guide = Guide(sequence.request, prompt_tail, self._vocabulary, self._compiler)
        return _advance(sequence, guide, generated)


def _recipe(request: TokenizedGenerateReqInput) -> bytes:
    """What is costly in a guide. The first build with it fills the caches for the others."""
    params = request.sampling_params
    grammars = [getattr(params, field) for field in grammar_fields(params)]
    return msgspec.msgpack.encode([grammars, request.custom_logit_processor, params.custom_params])


def _advance(sequence: Sequence, guide: Guide, tokens: list[int]) -> Guide:
    _stop_if_dropped(sequence)
    return guide.advance(tokens)


def _stop_if_dropped(sequence: Sequence) -> None:
    if sequence.dropped:
        raise RequestError("The sequence was dropped.", status=500)


def _guide(sequence: Sequence) -> Future[Guide]:
    job: _Job = sequence.derived["guide"]
    return job.guide
