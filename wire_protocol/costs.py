"""A rank's measured step costs, from which the router and the schedulers predict times."""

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
    borrowing: float = 0.5  # the speed that a borrowed core adds, as a fraction of an own core's

    def speedup(self, width: float) -> float:
        """Returns how much faster a step runs on `width` times the rank's own cores."""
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
        """Returns the seconds that `count` streams, with `context` tokens in all, add to a step."""
        return (self.token + self.draw) * count + self.context * context

    def prompt(self, start: int, end: int) -> float:
        """Returns the seconds that prompt positions `start` to `end` add to their steps."""
        tokens, middle = end - start, (start + end) / 2
        chunks = max(1.0, tokens / self.chunk_tokens)
        return tokens * (self.token + self.pair * middle) + chunks * self.context * middle

    def lone_prompt(self, start: int, end: int) -> float:
        """Returns the seconds to the first token on an idle rank."""
        steps = max(1.0, (end - start) / self.chunk_tokens)
        return steps * self.step + self.prompt(start, end) + self.draw
