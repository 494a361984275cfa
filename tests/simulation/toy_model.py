"""A model whose every token depends on every KV entry before it, so any wrong page shows.

Each cache group holds other entries, and is read as far back as its window.
"""

from array import array
from functools import reduce
from itertools import chain
from zlib import crc32

from engine_core.batch import NO_PAGE, PAGE_TOKENS, SpanResult
from wire_protocol.outputs import Finish, Token

VOCABULARY = 50
EOS = 0


def entry(context, token, salt, group):
    return crc32(f"{token} {salt} {group}".encode(), context)


def draw(context, seed, position, last):
    """With an even seed the last token mostly decides, so that prompt lookup is often right."""
    noise = crc32(f"{seed} {position}".encode(), context) // 7
    return last % 9 + 1 if seed % 2 == 0 and noise // VOCABULARY % 4 else noise % VOCABULARY


def context_at(end, windows, read):
    """What a model knows after `end` tokens. `read(group, start, end)` gives a group's entries."""
    context = 0
    for group, window in enumerate(windows):
        start = max(end + 1 - window, 0) if window else 0
        context = crc32(array("I", read(group, start, end)), context)
    return context


def expected(request, choice, windows=(None,)):
    """The tokens and finish of one choice, computed with no pages at all."""
    params, output, entries = request.sampling_params, [], [[] for _ in windows]

    def add(context, token):
        for group, own in enumerate(entries):
            own.append(entry(context, token, request.cache_salt, group))
        return context_at(len(own), windows, lambda group, start, _: entries[group][start:])

    context = reduce(add, request.input_ids, 0)
    while len(output) < params.max_new_tokens:
        last = (output or request.input_ids)[-1]
        output.append(draw(context, params.seed + choice, len(output), last))
        if output[-1] == EOS and not params.ignore_eos:
            return output, Finish.STOP
        context = add(context, output[-1])
    return output, Finish.LENGTH


def guess(span, rng, windows):
    """A draft model that is mostly right."""
    sequence = span.sequence
    answer = expected(sequence.request, sequence.choice, windows)[0][sequence.generated :]
    return [t if rng.random() < 0.8 else t + 1 for t in answer[: span.ask.tokens]]


def run_span(pool, span, windows):
    sequence, request, count = span.sequence, span.sequence.request, len(windows)
    tokens = sequence.tokens[: span.end] + span.draft

    def read(group, start, end):
        first, skipped = divmod(start, PAGE_TOKENS)
        pages = sequence.pages[first * count + group : -(-end // PAGE_TOKENS) * count : count]
        assert start == end or NO_PAGE not in pages, "a page in a window is missing"
        return [*chain.from_iterable(pool[page] for page in pages)][skipped : skipped + end - start]

    contexts = {span.start: context_at(span.start, windows, read)}
    for position in range(span.start, len(tokens)):
        index, slot = divmod(position, PAGE_TOKENS)
        for group in range(count):
            value = entry(contexts[position], tokens[position], request.cache_salt, group)
            pool[sequence.pages[index * count + group]][slot] = value
        contexts[position + 1] = context_at(position + 1, windows, read)

    def draw_at(end, choice):
        seed = request.sampling_params.seed + sequence.choice + choice
        return draw(contexts[end], seed, end - sequence.prompt_length, tokens[end - 1])

    drawn = [draw_at(span.end, choice) for choice in range(span.draws)]
    while span.draft and drawn == span.draft[: len(drawn)]:
        drawn.append(draw_at(span.end + len(drawn), 0))
    return SpanResult([Token(token) for token in drawn])
