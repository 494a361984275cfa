"""Grammar states are built on other threads, so that a slow grammar delays only its own stream.

llguidance releases the GIL while it compiles a grammar and while it computes a mask.
"""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple

import msgspec

from engine_core.batch import Sequence
from engine_core.sampling.grammar_state import (
    PROMPT_TAIL,
    GrammarState,
    needs_grammar_state,
    needs_masks,
)
from engine_core.sampling.grammars import GrammarCompiler, grammar_fields
from engine_core.sampling.keyed_thread_pool import KeyedThreadPool
from engine_core.sampling.vocabulary import Vocabulary
from wire_protocol.errors import RequestError
from wire_protocol.request import TokenizedGenerateReqInput

_JOB = "grammar_state"  # This is the key of a sequence's `_Job` in `Sequence.derived`.
_THREADS = 4
# Missing a step costs a sequence far more than the usual mask takes, so a step waits a little.
_WAIT_SECONDS = 0.002
_WAIT_SECONDS_PER_MASK = 0.0005


class _Job(NamedTuple):
    length: int  # The grammar state is for the sequence at this length.
    state: Future[GrammarState]


class BackgroundGrammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiler = GrammarCompiler(vocabulary)
        # The pools are separate, so that streams' masks never queue behind compilations.
        self._builders = KeyedThreadPool(_THREADS, "grammar-build")
        self._maskers = ThreadPoolExecutor(_THREADS, "grammar-mask")

    def prepare(self, sequences: list[Sequence]) -> dict[Sequence, Future[GrammarState]]:
        """Waits briefly, once for each job, and returns the states that are still at work."""
        guided = [sequence for sequence in sequences if needs_grammar_state(sequence.request)]
        if started := [self._start(sequence) for sequence in guided if _is_behind(sequence)]:
            wait(started, _WAIT_SECONDS + _WAIT_SECONDS_PER_MASK * len(started))
        states = {sequence: sequence.derived[_JOB].state for sequence in guided}
        return {sequence: state for sequence, state in states.items() if not state.done()}

    def current(self, sequence: Sequence) -> GrammarState | RequestError | None:
        """Returns the state. It blocks only if `prepare` was skipped or its answer ignored."""
        if not needs_grammar_state(sequence.request):
            return None
        state = self._start(sequence) if _is_behind(sequence) else sequence.derived[_JOB].state
        if error := state.exception():
            if isinstance(error, RequestError):
                return error
            return RequestError(f"Setting up sampling failed: {error!r}", status=500)
        return state.result()

    def _start(self, sequence: Sequence) -> Future[GrammarState]:
        """Starts the grammar state catching up with the tokens."""
        tokens, prompt_length = sequence.tokens, sequence.prompt_length
        job: _Job | None = sequence.derived.get(_JOB)
        if job and job.length < len(tokens) and job.state.done() and not job.state.exception():
            state = job.state
            if needs_masks(sequence.request.sampling_params):
                state = self._maskers.submit(
                    _advance, sequence, state.result(), tokens[job.length :]
                )
        else:
            tail = tokens[max(prompt_length - PROMPT_TAIL, 0) : prompt_length]
            build = partial(self._build, sequence, tail, tokens[prompt_length:])
            state = self._builders.submit(_build_key(sequence.request), build)
        sequence.derived[_JOB] = _Job(len(tokens), state)
        return state

    def _build(self, sequence: Sequence, tail: list[int], generated: list[int]) -> GrammarState:
        _stop_if_dropped(sequence)
        state = GrammarState(sequence.request, tail, self._vocabulary, self._compiler)
        return _advance(sequence, state, generated)


def _build_key(request: TokenizedGenerateReqInput) -> bytes:
    """Returns a key for what is costly to build. The first build fills caches for the rest."""
    params = request.sampling_params
    grammars = [getattr(params, field) for field in grammar_fields(params)]
    return msgspec.msgpack.encode([grammars, request.custom_logit_processor, params.custom_params])


def _advance(sequence: Sequence, grammar_state: GrammarState, tokens: list[int]) -> GrammarState:
    _stop_if_dropped(sequence)
    return grammar_state.advance(tokens)


def _stop_if_dropped(sequence: Sequence) -> None:
    if sequence.dropped:
        raise RequestError("The sequence was dropped.", status=500)


def _is_behind(sequence: Sequence) -> bool:
    job: _Job | None = sequence.derived.get(_JOB)
    return job is None or job.length != len(sequence.tokens)
