"""Chooses the guessed tokens that a step verifies: those worth more than the time that they add.

A guess that is right with chance p and adds t seconds raises the rank's token rate only if p / t is
above that rate. So drafts shorten as they miss and as streams fill the step, and then stop.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from decode_worker.scheduler import tokens_left
from decode_worker.speculation.hit_rate import HitRate
from decode_worker.speculation.prompt_lookup import PromptLookup
from engine_core.batch import Ask, Batch, Sequence, Span
from engine_core.kv_cache.page_pool import PagePool
from engine_core.runner.cost_model import work_of
from wire_protocol.costs import Costs
from wire_protocol.outputs import Token
from wire_protocol.ranks import DraftCounts

MOST_STREAMS = 64  # beyond this, searching for guesses would itself hold up the step
MOST_ROWS = 256  # in a step with drafts, which bounds its logits
LEAST_GAIN = 1.03  # in token rate; a smaller one is within the error of the costs
MODEL_PRIOR = 0.75  # a draft model's hit rate, until it is known
USUAL_LAG = 2  # tokens that a draft model has yet to read, once its whole draft was right
HORIZON = 256  # tokens that an answer is expected to go on for, if its limit allows


@dataclass(slots=True)
class _Stream:
    lookup: PromptLookup = field(default_factory=PromptLookup)
    # How often a right guess counts. A slow grammar has no mask in time for the draw after it.
    in_time: HitRate = field(default_factory=lambda: HitRate(1.0))
    model_rate: HitRate = field(default_factory=lambda: HitRate(MODEL_PRIOR))
    declined: bool = False  # by the draft model, which is then not asked again
    drafted: int = 0  # leading tokens whose KV the draft model has
    shared_pages: int = 0  # the leading pages of those that other sequences can find


class _Offer(NamedTuple):
    tokens: list[int] | None  # None if they are yet to be asked of the draft model
    chances: list[float]  # that each is right, with all those before it
    seconds: float  # that each adds to the step, beside the draft model's passes

    def within(self, passes: int) -> "_Offer":
        return self._replace(chances=self.chances[:passes]) if self.tokens is None else self

    def surplus(self, rate: float, added_seconds: float = 0.0) -> float:
        """The tokens that it gains over a rank that goes on at `rate`."""
        price = rate * (self.seconds + added_seconds)
        return sum(chance - price for chance in self.chances if chance > price)


class _Plan(NamedTuple):
    rate: float  # in tokens a second
    offers: list[_Offer]  # one for each stream
    counts: list[int]  # of the guesses taken from each


class Drafting:
    """A draft model keeps its KV in a pool of its own, under the same page numbers."""

    def __init__(
        self,
        pages: PagePool,
        most_tokens: int,
        model: Costs | None = None,
    ) -> None:
        self.counts = DraftCounts()
        self._pages = pages
        self._most_tokens = most_tokens
        self._model = model
        self._streams: dict[Sequence, _Stream] = defaultdict(_Stream)
        self._drafted_pages: dict[int, bytes] = {}  # the key of what each holds in that pool

    def needs_tokens(self, streams: int) -> bool:
        """Whether a step must wait for the last one's tokens, as a draft model starts from them."""
        return self._model is not None and 0 < streams <= MOST_STREAMS

    def add(self, batch: Batch, costs: Costs, seconds: float, spare: int) -> None:
        """Gives drafts to a batch of streams, within `seconds` in all and leaving `spare` pages."""
        if not self._most_tokens or not 0 < len(batch.spans) <= MOST_STREAMS:
            return
        plain = costs.of(work_of(batch))
        if plain >= seconds:
            return
        plan = self._plan(batch.spans, costs, plain, seconds)
        if plan.rate <= LEAST_GAIN * len(batch.spans) / plain:
            return
        asked = []
        for span, offer, wanted in zip(batch.spans, plan.offers, plan.counts, strict=True):
            count = self._pages.extend(span.sequence, span.end, wanted, spare)
            if offer.tokens is not None:
                span.draft = offer.tokens[:count]
            elif count:
                asked.append((span, count))
        if self._model:
            self._ask(self._model, asked, seconds - plain)

    def learn(self, span: Span, drawn: list[Token]) -> None:
        """After a step in which the span drew these tokens, all but the last of them guessed."""
        if not (stream := self._streams.get(span.sequence)):
            return
        tokens, hits = len(drawn), len(drawn) - 1
        if span.draft:
            guessed, accepted = self.counts.guessed, self.counts.accepted
            self.counts = DraftCounts(guessed + len(span.draft), accepted + hits)
        cut_short = span.draft[hits:tokens] == [drawn[-1].id]
        stream.in_time.record(hits, hits + cut_short, tokens)
        if not span.ask:
            stream.model_rate.record(0, 0, tokens)
            return
        stream.model_rate.record(hits, min(tokens, len(span.draft)), tokens)
        # The model has computed each of its guesses but the last.
        stream.drafted = span.ask.end + min(hits, max(len(span.draft) - 1, 0))
        stream.declined = span.declined

    def discard(self, sequence: Sequence) -> None:
        self._streams.pop(sequence, None)

    def _plan(self, spans: list[Span], costs: Costs, plain: float, limit: float) -> _Plan:
        offers = [self._lookup_offer(span, costs) for span in spans]
        best = _take(offers, plain, limit)
        if not (model := self._model):
            return best
        rate, share = len(spans) / plain, model.step / len(spans)
        for index, (span, lookup) in enumerate(zip(spans, offers, strict=True)):
            offer = self._model_offer(model, span, lookup.seconds)
            if offer.surplus(rate, share) > lookup.surplus(rate):
                offers[index] = offer
        # A pass of the model takes its time however few streams are in it.
        last_rate = 0.0
        for passes in range(1, self._most_tokens + 1):
            cut = [offer.within(passes) for offer in offers]
            plan = _take(cut, plain + passes * model.step, limit)
            if plan.rate <= last_rate:
                break
            last_rate, best = plan.rate, plan if plan.rate > best.rate else best
        return best

    def _lookup_offer(self, span: Span, costs: Costs) -> _Offer:
        sequence = span.sequence
        stream = self._streams[sequence]
        # The tokens that are still in flight must be guessed too, and be right, for a draft to be.
        unseen, pending = span.end - len(sequence.tokens), sequence.pending
        count = min(self._most_tokens, tokens_left(sequence, span.end))
        tokens, chances = stream.lookup.guess(sequence.tokens, unseen + count)
        if pending and tokens[: len(pending.draft)] != pending.draft:
            tokens, chances = [], []
        in_time = stream.in_time.chance
        chances = [*accumulate((in_time * chance for chance in chances), mul)]
        seconds = costs.token + costs.draw + costs.pair * span.end
        return _Offer(tokens[unseen:], chances[unseen:], seconds)

    def _model_offer(self, model: Costs, span: Span, verifying: float) -> _Offer:
        sequence = span.sequence
        stream, left = self._streams[sequence], tokens_left(sequence, span.end)
        if stream.declined or not left or span.awaits_token:
            return _Offer(None, [], verifying)
        self._share_drafted_pages(sequence, stream)
        horizon = min(left, max(HORIZON, sequence.generated))
        catching_up = model.prompt(stream.drafted, span.start) / horizon
        chances = [*accumulate([stream.model_rate.chance] * min(self._most_tokens, left), mul)]
        return _Offer(None, chances, verifying + model.streams(1, span.end) + catching_up)

    def _ask(self, model: Costs, asked: list[tuple[Span, int]], seconds: float) -> None:
        """A stream that the model is far behind on gets no guess yet, only a part of one chunk."""
        chunk = model.chunk_tokens
        for span, count in asked:
            start, each = self._streams[span.sequence].drafted, model.token + model.pair * span.end
            behind = max(span.end - start - USUAL_LAG, 0)
            tokens = int(min(behind, chunk, seconds / each))
            chunk, seconds = chunk - tokens, seconds - tokens * each
            end = span.end - behind + tokens
            span.ask = Ask(start, end, count if end == span.end else 0)

    def _share_drafted_pages(self, sequence: Sequence, stream: _Stream) -> None:
        """So the draft model reads a prefix once for all the turns and choices that have it."""
        size, keys = self._pages.page_tokens, self._pages.keys(sequence)
        for index in range(stream.shared_pages, sequence.computed // size):
            page, end = sequence.pages[index], (index + 1) * size
            if end > stream.drafted and self._drafted_pages.get(page) != keys[index]:
                return
            self._drafted_pages[page] = keys[index]
            stream.drafted, stream.shared_pages = max(stream.drafted, end), index + 1


def _take(offers: list[_Offer], seconds: float, limit: float) -> _Plan:
    """Adds the best guesses to a step of `seconds`, for as long as they fit and raise its rate."""
    guesses = [
        (chance / offer.seconds, chance, index)
        for index, offer in enumerate(offers)
        for chance in offer.chances
    ]
    tokens, counts = float(len(offers)), [0] * len(offers)
    for worth, chance, index in sorted(guesses, reverse=True)[: MOST_ROWS - len(offers)]:
        if worth <= tokens / seconds or seconds + offers[index].seconds > limit:
            break
        tokens, seconds = tokens + chance, seconds + offers[index].seconds
        counts[index] += 1
    return _Plan(tokens / seconds, offers, counts)
