"""A model whose every token depends on every KV entry before it, so any wrong page shows."""

from zlib import crc32

from engine_core.batch import PAGE_TOKENS, SpanResult
from wire_protocol.outputs import Finish, Token

VOCABULARY = 50
EOS = 0


def entry(context, token, salt):
    return crc32(f"{token} {salt}".encode(), context)


def fold(context, value):
    return crc32(value.to_bytes(4), context)


def draw(context, seed, position, last):
    """With an even seed the last token mostly decides, so that prompt lookup is often right."""
    noise = crc32(f"{seed} {position}".encode(), context) // 7
    return last % 9 + 1 if seed % 2 == 0 and noise // VOCABULARY % 4 else noise % VOCABULARY


def expected(request, choice):
    """The tokens and finish of one choice, computed with no pages at all."""
    params, context, output = request.sampling_params, 0, []
    for token in request.input_ids:
        context = fold(context, entry(context, token, request.cache_salt))
    while len(output) < params.max_new_tokens:
        last = (output or request.input_ids)[-1]
        output.append(draw(context, params.seed + choice, len(output), last))
        if output[-1] == EOS and not params.ignore_eos:
            return output, Finish.STOP
        context = fold(context, entry(context, output[-1], request.cache_salt))
    return output, Finish.LENGTH


def guess(span, rng):
    """A draft model that is mostly right."""
    sequence = span.sequence
    answer = expected(sequence.request, sequence.choice)[0][sequence.generated :]
    return [t if rng.random() < 0.8 else t + 1 for t in answer[: span.ask.tokens]]


def run_span(pool, span):
    sequence, request, contexts = span.sequence, span.sequence.request, [0]
    tokens = sequence.tokens[: span.end] + span.draft
    for position, token in enumerate(tokens):
        page, slot = pool[sequence.pages[position // PAGE_TOKENS]], position % PAGE_TOKENS
        if position >= span.start:
            page[slot] = entry(contexts[-1], token, request.cache_salt)
        contexts.append(fold(contexts[-1], page[slot]))

    def draw_at(end, choice):
        seed = request.sampling_params.seed + sequence.choice + choice
        return draw(contexts[end], seed, end - sequence.prompt_length, tokens[end - 1])

    drawn = [draw_at(span.end, choice) for choice in range(span.draws)]
    while span.draft and drawn == span.draft[: len(drawn)]:
        drawn.append(draw_at(span.end + len(drawn), 0))
    return SpanResult([Token(token) for token in drawn])
