"""Checks drafts against the very draws that single steps would make, so the output is the same."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from engine_core.batch import Span
from engine_core.ops.transfers import download, upload, upload_indices
from engine_core.sampling.grammar_state import needs_grammar_state
from engine_core.sampling.kernels import NO_TOKEN
from engine_core.sampling.penalties import is_penalized
from engine_core.sampling.sampler import Draws, Outcome, Sampler
from wire_protocol.errors import RequestError

_NO_DRAFT = -2  # No draw equals this.


def draw_and_verify(sampler: Sampler, logits: Tensor, spans: list[Span]) -> Draws:
    """Makes each span's draws, and one more after each draft token that is accepted.

    `logits` has a row for each span's last token, followed by one for each token of its draft.
    """
    if len(logits) == len(spans):
        return sampler.draw(logits, spans)
    first_rows = [*accumulate((1 + len(span.draft) for span in spans[:-1]), initial=0)]
    tokens, turns = _draw_rows(sampler, logits, spans, first_rows)

    longest = max(len(span.draft) for span in spans)
    drafts = [span.draft + [_NO_DRAFT] * (longest + 1 - len(span.draft)) for span in spans]
    rows = np.minimum(np.add.outer(first_rows, np.arange(longest + 1)), len(logits) - 1)
    on_device = upload(np.array([rows, drafts], np.int64), logits.device)
    drawn, drafted = tokens[on_device[0]], on_device[1]
    # A draft token counts only if the next draw succeeded. An error there waits for its own step,
    # as the answer may end first.
    hits = ((drawn == drafted)[:, :-1] & (drawn[:, 1:] != NO_TOKEN)).cumprod(1).sum(1)
    host_hits = download(hits)

    def read() -> list[Outcome]:
        by_row = {
            row: outcome
            for own, draws in turns
            for row, outcome in zip(own, draws.read(), strict=True)
        }
        outcomes = []
        for first, count in zip(first_rows, host_hits.tolist(), strict=True):
            outcome = by_row[first]
            for later in (by_row[first + depth] for depth in range(1, count + 1)):
                assert not isinstance(outcome, RequestError) and not isinstance(later, RequestError)
                outcome = outcome + later
            outcomes.append(outcome)
        return outcomes

    last = drawn.gather(1, hits[:, None])[:, 0]
    return Draws(last, read, (drafted != _NO_DRAFT).sum(1) - hits)


def _draw_rows(
    sampler: Sampler, logits: Tensor, spans: list[Span], first_rows: list[int]
) -> tuple[Tensor, list[tuple[list[int], Draws]]]:
    """Returns each row's token, or `NO_TOKEN` if it was not drawn, and the rows of each turn.

    Grammars and penalties cannot step back, so they see a draft token only once accepted. Only
    their spans take more than one turn, and wait for the device between turns.
    """
    tokens = torch.full([len(logits)], NO_TOKEN, device=logits.device)
    turns = []
    stateful = {index for index, span in enumerate(spans) if span.draft and _has_state(span)}
    turn = {
        (index, depth): _after(span, depth)
        for index, span in enumerate(spans)
        for depth in range(1 if index in stateful else 1 + len(span.draft))
    }
    while turn:
        rows = [first_rows[index] + depth for index, depth in turn]
        places = upload_indices(rows, logits.device)
        draws = sampler.draw(
            logits if len(rows) == len(logits) else logits[places], [*turn.values()]
        )
        tokens[places] = draws.tokens
        turns.append((rows, draws))
        if not stateful:
            break
        turn = {
            (index, depth + 1): _after(spans[index], depth + 1)
            for (index, depth), token in zip(turn, draws.tokens.tolist(), strict=True)
            if index in stateful and spans[index].draft[depth : depth + 1] == [token]
        }
        waits = sampler.prepare([span.sequence for span in turn.values()])
        turn = {key: span for key, span in turn.items() if span.sequence not in waits}
    return tokens, turns


def _has_state(span: Span) -> bool:
    request = span.sequence.request
    return needs_grammar_state(request) or is_penalized(request.sampling_params)


def _after(span: Span, accepted: int) -> Span:
    """Returns the span after that many draft tokens. Its sequence shares the `derived` state."""
    if not accepted:
        return span
    sequence = span.sequence
    if _has_state(span):
        sequence = replace(sequence, tokens=sequence.tokens + span.draft[:accepted])
    else:  # The draw reads only `generated`, and a long context takes a while to copy.
        sequence = replace(sequence, prompt_length=sequence.prompt_length - accepted)
    return Span(sequence, span.end + accepted - 1, span.end + accepted, draws=1)
