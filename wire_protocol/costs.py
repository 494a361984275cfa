"""How long a rank takes to do things, as it has measured. Predictions start from this."""

from typing import NamedTuple

import msgspec

GPU_CHUNK_TOKENS = 2048  # the `chunk_tokens` of a CUDA rank


class Work(NamedTuple):
    """The size of some steps, in the units that their time is linear in."""

    steps: float = 0  # each reads the weights once
    tokens: float = 0  # rows through the layers
    draws: float = 0  # rows through the head and the sampler
    pairs: float = 0  # (query, key) pairs within prompt chunks
    context: float = 0  # tokens of KV that are read


class Costs(msgspec.Struct, frozen=True):
    """Seconds for each unit of `Work`, and for each token of KV pulled from a peer."""

    step: float
    token: float
    draw: float
    pair: float
    context: float
    copy: float
    chunk_tokens: int  # the smallest prompt chunk that runs at near full efficiency
    borrowing: float = 0.5  # what a borrowed core adds, as a share of one of its own

    def speedup(self, width: float) -> float:
        """Of a step that has `width` times the rank's own cores."""
        return 1 + self.borrowing * (width - 1)

    def of(self, work: Work) -> float:
        return (
            self.step * work.steps
            + self.token * work.tokens
            + self.draw * work.draws
            + self.pair * work.pairs
            + self.context * work.context
        )

    def streams(self, count: int, context: int) -> float:
        """What decoding adds to a step, for `count` streams with `context` tokens in all."""
        return (self.token + self.draw) * count + self.context * context

    def prompt(self, start: int, end: int) -> float:
        """What the positions from `start` to `end` add to the steps that compute them."""
        tokens, middle = end - start, (start + end) / 2
        chunks = max(1.0, tokens / self.chunk_tokens)
        return tokens * (self.token + self.pair * middle) + chunks * self.context * middle

    def lone_prompt(self, start: int, end: int) -> float:
        """The time to the first token on an idle rank."""
        steps = max(1.0, (end - start) / self.chunk_tokens)
        return steps * self.step + self.prompt(start, end) + self.draw
