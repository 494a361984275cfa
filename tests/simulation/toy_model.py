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


def draw(context, seed, position):
    return crc32(f"{seed} {position}".encode(), context) // 7 % VOCABULARY


def expected(request, choice):
    """The tokens and finish of one choice, computed with no pages at all."""
    params, context, output = request.sampling_params, 0, []
    for token in request.input_ids:
        context = fold(context, entry(context, token, request.cache_salt))
    while len(output) < params.max_new_tokens:
        output.append(draw(context, params.seed + choice, len(output)))
        if output[-1] == EOS and not params.ignore_eos:
            return output, Finish.STOP
        context = fold(context, entry(context, output[-1], request.cache_salt))
    return output, Finish.LENGTH


def run_span(pool, span):
    sequence, request, context = span.sequence, span.sequence.request, 0
    for position in range(span.end):
        page, slot = pool[sequence.pages[position // PAGE_TOKENS]], position % PAGE_TOKENS
        if position >= span.start:
            page[slot] = entry(context, sequence.tokens[position], request.cache_salt)
        context = fold(context, page[slot])
    seed = request.sampling_params.seed + sequence.choice
    return SpanResult(
        [Token(draw(context, seed + i, sequence.generated)) for i in range(span.draws)]
    )
