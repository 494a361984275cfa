"""Checks drafts against the very draws that single steps would make, so the output is the same."""

from dataclasses import replace
from itertools import accumulate

from torch import Tensor

from engine_core.batch import Span
from engine_core.sampling.guide import needs_guide
from engine_core.sampling.penalties import is_penalized
from engine_core.sampling.sampler import Sampler
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Token


def draw_while_right(
    sampler: Sampler, logits: Tensor, spans: list[Span]
) -> list[list[Token] | RequestError]:
    """Each span's draws, and one more after each guess that proves right.

    `logits` has a row for each span's last token, followed by one for each token of its draft.
    """
    if len(logits) == len(spans):
        return sampler.draw(logits, spans)
    first_rows = [0, *accumulate(1 + len(span.draft) for span in spans)]
    drawn: list[list[Token]] = [[] for _ in spans]
    errors: dict[int, RequestError] = {}

    def is_next(index: int, depth: int) -> bool:
        tokens = drawn[index]
        return len(tokens) == depth and [t.id for t in tokens] == spans[index].draft[:depth]

    # Grammars and penalties cannot step back, so they see a guess only once it is accepted.
    turn = {
        (index, depth): _after(span, depth)
        for index, span in enumerate(spans)
        for depth in range(1 if _has_state(span) else 1 + len(span.draft))
    }
    while turn:
        rows = [first_rows[index] + depth for index, depth in turn]
        outcomes = sampler.draw(
            logits if len(rows) == len(logits) else logits[rows], [*turn.values()]
        )
        for (index, depth), outcome in zip(turn, outcomes, strict=True):
            if not isinstance(outcome, RequestError):
                drawn[index] += outcome if is_next(index, depth) else []
            elif not depth:  # a later error waits for its own step, as the answer may end first
                errors[index] = outcome
        turn = {
            (index, depth + 1): _after(spans[index], depth + 1)
            for index, depth in turn
            if _has_state(spans[index]) and is_next(index, depth + 1)
        }
        waits = sampler.prepare([span.sequence for span in turn.values()])
        turn = {key: turn[key] for key, wait in zip(turn, waits, strict=True) if wait is None}
    return [errors.get(index, tokens) for index, tokens in enumerate(drawn)]


def _has_state(span: Span) -> bool:
    request = span.sequence.request
    return needs_guide(request) or is_penalized(request.sampling_params)


def _after(span: Span, guesses: int) -> Span:
    """The span that follows that many of its guesses. Its sequence shares the `derived` state."""
    if not guesses:
        return span
    sequence = span.sequence
    if _has_state(span):
        sequence = replace(sequence, tokens=sequence.tokens + span.draft[:guesses])
    else:  # the draw reads only `generated`, and a long context takes a while to copy
        sequence = replace(sequence, prompt_length=sequence.prompt_length - guesses)
    return Span(sequence, span.end + guesses - 1, span.end + guesses, draws=1)
