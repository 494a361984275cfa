"""Chooses the guessed tokens that a step verifies: those worth more than the time that they add.

A guess that is right with chance p and adds t seconds raises the rank's token rate only if p / t is
above that rate. So drafts shorten as they miss and as streams fill the step, and then stop.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from decode_worker.hit_rate import HitRate
from decode_worker.prompt_lookup import PromptLookup
from decode_worker.scheduler import MAX_RUNNING
from engine_core.batch import Ask, Batch, Sequence, Span
from engine_core.cost_model import work_of
from engine_core.pages import PageTable
from wire_protocol.costs import Costs
from wire_protocol.ranks import DraftCounts

MOST_STREAMS = 64  # beyond this, searching for guesses would itself hold up the step
LEAST_GAIN = 1.03  # in token rate; a smaller one is within the error of the costs
MODEL_PRIOR = 0.75  # a draft model's hit rate, until it is known
HORIZON = 256  # tokens that an answer is expected to go on for, if its limit allows


@dataclass(slots=True)
class _Stream:
    lookup: PromptLookup = field(default_factory=PromptLookup)
    model_rate: HitRate = field(default_factory=lambda: HitRate(MODEL_PRIOR))
    drafted: int = 0  # leading tokens whose KV the draft model has
    shared_pages: int = 0  # the leading pages of those that other sequences can find


class _Offer(NamedTuple):
    tokens: list[int] | None  # None if they are yet to be asked of the draft model
    chances: list[float]  # that each is right, with all those before it
    seconds: float  # that each adds to the step

    def worth(self, rate: float) -> "_Offer":
        return self._replace(chances=[p for p in self.chances if p > rate * self.seconds])

    def surplus(self, rate: float) -> float:
        return sum(self.chances) - rate * self.seconds * len(self.chances)


class Drafting:
    """A draft model keeps its KV in a pool of its own, under the same page numbers."""

    def __init__(self, pages: PageTable, most_tokens: int, model: Costs | None = None) -> None:
        self.counts = DraftCounts()
        self._pages = pages
        self._most_tokens = most_tokens
        self._model = model
        self._streams: dict[Sequence, _Stream] = defaultdict(_Stream)
        self._drafted_pages: dict[int, bytes] = {}  # the key of what each holds in that pool

    def add(self, batch: Batch, costs: Costs, seconds: float, spare: int) -> None:
        """Gives drafts to a batch of streams, within `seconds` in all and leaving `spare` pages."""
        if not self._most_tokens or not 0 < len(batch.spans) <= MOST_STREAMS:
            return
        plain = costs.of(work_of(batch))
        if plain >= seconds:
            return
        offers = [self._offers(span, costs, len(batch.spans)) for span in batch.spans]
        catching_up = 0
        if model := self._model:
            catching_up = int(min(model.chunk_tokens, (seconds - plain) / model.token))
        for span, offer in zip(batch.spans, _best(offers, plain, seconds), strict=False):
            count = self._pages.extend(span.sequence, len(offer.chances), spare)
            if offer.tokens is not None:
                span.draft = offer.tokens[:count]
            elif count:
                start = self._streams[span.sequence].drafted
                end = min(span.end, start + 2 + max(catching_up, 0))  # it is often 2 behind
                catching_up -= end - start
                span.ask = Ask(start, end, count if end == span.end else 0)

    def learn(self, span: Span, drawn: int) -> None:
        """After a step in which the span drew so many tokens, all but the last of them guessed."""
        hits = drawn - 1
        if span.draft:
            guessed, accepted = self.counts.guessed, self.counts.accepted
            self.counts = DraftCounts(guessed + len(span.draft), accepted + hits)
        if not self._model or not (stream := self._streams.get(span.sequence)):
            return
        if not span.ask:
            stream.model_rate.record(0, guesses=0, tokens=drawn)
            return
        stream.model_rate.record(hits, guesses=min(drawn, len(span.draft)), tokens=drawn)
        stream.drafted = span.ask.end + min(hits, max(len(span.draft) - 1, 0))

    def discard(self, sequence: Sequence) -> None:
        self._streams.pop(sequence, None)

    def _offers(self, span: Span, costs: Costs, streams: int) -> list[_Offer]:
        sequence = span.sequence
        stream = self._streams[sequence]
        left = (sequence.request.sampling_params.max_new_tokens or 0) - sequence.generated - 1
        count = min(self._most_tokens, left)
        verifying = costs.token + costs.draw + costs.pair * span.end
        tokens, chances = stream.lookup.guess(sequence.tokens, count)
        offers = [_Offer(tokens, [*accumulate(chances, mul)], verifying)]
        if (model := self._model) and count:
            self._share_drafted_pages(sequence, stream)
            horizon = min(left, max(HORIZON, sequence.generated))
            catching_up = model.prompt(stream.drafted, span.start) / horizon
            drafting = model.step / streams + model.streams(1, span.end) + catching_up
            chances = [stream.model_rate.chance**depth for depth in range(1, count + 1)]
            offers.append(_Offer(None, chances, verifying + drafting))
        return offers

    def _share_drafted_pages(self, sequence: Sequence, stream: _Stream) -> None:
        """So the draft model reads a prefix once for all the turns and choices that have it."""
        size, keys = self._pages.page_tokens, self._pages.keys(sequence)
        for index in range(stream.shared_pages, sequence.computed // size):
            page, end = sequence.pages[index], (index + 1) * size
            if end > stream.drafted and self._drafted_pages.get(page) != keys[index]:
                return
            self._drafted_pages[page] = keys[index]
            stream.drafted, stream.shared_pages = max(stream.drafted, end), index + 1


def _best(offers: list[list[_Offer]], plain: float, limit: float) -> list[_Offer]:
    """An offer for each stream, cut for the most tokens a second, unless that gains little."""
    streams = len(offers)
    asked = least = streams / plain
    while True:
        cut = [[offer.worth(asked) for offer in each] for each in offers]
        picks = [max(each, key=lambda offer: offer.surplus(asked)) for each in cut]
        seconds = plain + sum(pick.seconds * len(pick.chances) for pick in picks)
        rate = (streams + sum(sum(pick.chances) for pick in picks)) / seconds
        if seconds > limit or streams + sum(len(pick.chances) for pick in picks) > MAX_RUNNING:
            asked *= LEAST_GAIN
        elif rate > asked * LEAST_GAIN:
            asked = rate
        else:
            return picks if rate > least * LEAST_GAIN else []
