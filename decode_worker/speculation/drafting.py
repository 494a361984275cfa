"""Chooses the draft tokens that a step verifies: those worth more than the time that they add.

A draft token that is accepted with chance p and adds t seconds raises the rank's token rate only if
p / t > rate. So drafts shorten as they miss and as streams fill the step, and then stop.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from decode_worker.scheduler import tokens_left
from decode_worker.speculation.hit_rate import HitRate
from decode_worker.speculation.prompt_lookup import PromptLookup
from engine_core.batch import MAX_ROWS_WITH_DRAFTS, Ask, Batch, Sequence, Span
from engine_core.kv_cache.page_pool import PagePool
from engine_core.runner.cost_model import work_of
from wire_protocol.costs import Costs
from wire_protocol.outputs import Token
from wire_protocol.ranks import DraftCounts

MOST_STREAMS = 64  # beyond this, searching for drafts would itself hold up the step
LEAST_GAIN = 1.03  # the least ratio of token rates; less is within the error of the costs
MODEL_PRIOR = 0.75  # a draft model's hit rate, until it is known
USUAL_LAG = 2  # tokens that a draft model has yet to read, once its whole draft was right
HORIZON = 256  # tokens that an answer is expected to go on for, if its limit allows


@dataclass(slots=True)
class _Stream:
    lookup: PromptLookup = field(default_factory=PromptLookup)
    # How often a right draft token is accepted: a slow grammar's next mask may come too late.
    in_time: HitRate = field(default_factory=lambda: HitRate(1.0))
    model_rate: HitRate = field(default_factory=lambda: HitRate(MODEL_PRIOR))
    declined: bool = False  # the draft model refused this stream, and is not asked again
    drafted: int = 0  # leading tokens whose KV the draft model has
    shared_pages: int = 0  # leading pages of that KV that other sequences can find


class _Proposal(NamedTuple):
    tokens: list[int] | None  # None if they are yet to be asked of the draft model
    chances: list[float]  # each token's chance of acceptance, along with all before it
    seconds: float  # what each token adds to the step, beside the draft model's passes

    def within(self, passes: int) -> "_Proposal":
        return self._replace(chances=self.chances[:passes]) if self.tokens is None else self

    def surplus(self, rate: float, added_seconds: float = 0.0) -> float:
        """Returns the expected gain in tokens: the sum of max(0, chance - rate * seconds)."""
        price = rate * (self.seconds + added_seconds)
        return sum(chance - price for chance in self.chances if chance > price)


class _DraftPlan(NamedTuple):
    tokens_per_second: float
    proposals: list[_Proposal]  # one for each stream
    counts: list[int]  # how many tokens are taken from each proposal


class Drafting:
    """Adds drafts to batches. A draft model has its own KV pool, with the same page numbers."""

    def __init__(self, pages: PagePool, max_tokens: int, model: Costs | None = None) -> None:
        self.counts = DraftCounts()
        self._pages = pages
        self._max_tokens = max_tokens
        self._model = model
        self._streams: dict[Sequence, _Stream] = defaultdict(_Stream)
        self._drafted_pages: dict[int, bytes] = {}  # the key of each page of the draft model's pool

    def needs_tokens(self, streams: int) -> bool:
        """Whether a step must wait for the last one's tokens, as a draft model starts from them."""
        return self._model is not None and 0 < streams <= MOST_STREAMS

    def add(self, batch: Batch, costs: Costs, seconds: float, spare: int) -> None:
        """Gives drafts to a batch of streams, within `seconds` in all and leaving `spare` pages."""
        if not self._max_tokens or not 0 < len(batch.spans) <= MOST_STREAMS:
            return
        plain = costs.of(work_of(batch))
        if plain >= seconds:
            return
        plan = self._plan(batch.spans, costs, plain, seconds)
        if plan.tokens_per_second <= LEAST_GAIN * len(batch.spans) / plain:
            return
        asked = []
        for span, proposal, wanted in zip(batch.spans, plan.proposals, plan.counts, strict=True):
            count = self._pages.extend(span.sequence, span.end, wanted, spare)
            if proposal.tokens is not None:
                span.draft = proposal.tokens[:count]
            elif count:
                asked.append((span, count))
        if self._model:
            self._ask(self._model, asked, seconds - plain)

    def learn(self, span: Span, drawn: list[Token]) -> None:
        """Updates the hit rates after a step. All of `drawn` but the last were draft tokens."""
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
        # The model has computed each of its draft tokens but the last.
        stream.drafted = span.ask.end + min(hits, max(len(span.draft) - 1, 0))
        stream.declined = span.declined

    def discard(self, sequence: Sequence) -> None:
        self._streams.pop(sequence, None)

    def _plan(self, spans: list[Span], costs: Costs, plain: float, limit: float) -> _DraftPlan:
        proposals = [self._lookup_proposal(span, costs) for span in spans]
        best = _take(proposals, plain, limit)
        if not (model := self._model):
            return best
        rate, share = len(spans) / plain, model.step / len(spans)
        for index, (span, lookup) in enumerate(zip(spans, proposals, strict=True)):
            proposal = self._model_proposal(model, span, lookup.seconds)
            if proposal.surplus(rate, share) > lookup.surplus(rate):
                proposals[index] = proposal
        # A pass of the model takes its time however few streams are in it.
        last_rate = 0.0
        for passes in range(1, self._max_tokens + 1):
            cut = [proposal.within(passes) for proposal in proposals]
            plan = _take(cut, plain + passes * model.step, limit)
            if plan.tokens_per_second <= last_rate:
                break
            last_rate = plan.tokens_per_second
            best = plan if last_rate > best.tokens_per_second else best
        return best

    def _lookup_proposal(self, span: Span, costs: Costs) -> _Proposal:
        sequence = span.sequence
        stream = self._streams[sequence]
        # The tokens still in flight are predicted too, and a draft is right only if they are.
        unseen, pending = span.end - len(sequence.tokens), sequence.pending
        count = min(self._max_tokens, tokens_left(sequence, span.end))
        tokens, chances = stream.lookup.propose(sequence.tokens, unseen + count)
        if pending and tokens[: len(pending.draft)] != pending.draft:
            tokens, chances = [], []
        in_time = stream.in_time.chance
        chances = [*accumulate((in_time * chance for chance in chances), mul)]
        seconds = costs.token + costs.draw + costs.pair * span.end
        return _Proposal(tokens[unseen:], chances[unseen:], seconds)

    def _model_proposal(self, model: Costs, span: Span, verify_seconds: float) -> _Proposal:
        sequence = span.sequence
        stream, left = self._streams[sequence], tokens_left(sequence, span.end)
        if stream.declined or not left or span.awaits_token:
            return _Proposal(None, [], verify_seconds)
        self._share_drafted_pages(sequence, stream)
        horizon = min(left, max(HORIZON, sequence.generated))
        catching_up = model.prompt(stream.drafted, span.start) / horizon
        chances = [*accumulate([stream.model_rate.chance] * min(self._max_tokens, left), mul)]
        return _Proposal(None, chances, verify_seconds + model.streams(1, span.end) + catching_up)

    def _ask(self, model: Costs, asked: list[tuple[Span, int]], seconds: float) -> None:
        """Sets each span's `ask`. A draft model that is far behind only reads part of a chunk."""
        chunk = model.chunk_tokens
        for span, count in asked:
            start, each = self._streams[span.sequence].drafted, model.token + model.pair * span.end
            behind = max(span.end - start - USUAL_LAG, 0)
            tokens = int(min(behind, chunk, seconds / each))
            chunk, seconds = chunk - tokens, seconds - tokens * each
            end = span.end - behind + tokens
            span.ask = Ask(start, end, count if end == span.end else 0)

    def _share_drafted_pages(self, sequence: Sequence, stream: _Stream) -> None:
        """Lets the draft model read a prefix once for all the turns and choices that share it."""
        size, keys = self._pages.page_tokens, self._pages.keys(sequence)
        for index in range(stream.shared_pages, sequence.computed // size):
            page, end = sequence.pages[index * self._pages.groups.count], (index + 1) * size
            if end > stream.drafted and self._drafted_pages.get(page) != keys[index]:
                return
            self._drafted_pages[page] = keys[index]
            stream.drafted, stream.shared_pages = max(stream.drafted, end), index + 1


def _take(proposals: list[_Proposal], seconds: float, limit: float) -> _DraftPlan:
    """Adds the best draft tokens to a step of `seconds`, while they fit and raise its rate."""
    candidates = [
        (chance / proposal.seconds, chance, index)
        for index, proposal in enumerate(proposals)
        for chance in proposal.chances
    ]
    tokens, counts = float(len(proposals)), [0] * len(proposals)
    for worth, chance, index in sorted(candidates, reverse=True)[
        : MAX_ROWS_WITH_DRAFTS - len(proposals)
    ]:
        if worth <= tokens / seconds or seconds + proposals[index].seconds > limit:
            break
        tokens, seconds = tokens + chance, seconds + proposals[index].seconds
        counts[index] += 1
    return _DraftPlan(tokens / seconds, proposals, counts)
