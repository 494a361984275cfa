"""Speaks for one DP rank of another engine, in the messages that Twinpool's own ranks send."""

import math

from engine_core.runner.cost_model import FittedCostModel
from orchestrator.backends.base import ListedWorker
from orchestrator.backends.proxy.worker import UNLIMITED, HttpWorker, RankStats
from orchestrator.backends.tokens.cache import FINGERPRINT, PAGE_TOKENS, CacheMirror, Salts
from orchestrator.backends.tokens.costs import CostMeter
from orchestrator.backends.tokens.kv_events import KvEvent
from orchestrator.router.channel import Receive
from orchestrator.router.policy.load import Load
from wire_protocol.costs import Costs
from wire_protocol.outputs import AnyEvent, StepOutput
from wire_protocol.ranks import Heartbeat, Link, PageCounts
from wire_protocol.request import Address, Peer

# Without the tokenizer nothing is measured, and all ranks get these figures. A prompt then goes
# where the least is left to read, and a stream where the fewest run.
NOMINAL_COSTS = Costs(
    step=1e-4, token=1e-5, draw=0, pair=0, context=1e-11, copy=2e-5, chunk_tokens=PAGE_TOKENS
)


def blank_heartbeat(worker: ListedWorker, dp_rank: int) -> Heartbeat:
    # Nothing dials this address. A rank keeps its incarnation, and so its load, when its worker
    # fails a health check, as that worker may still be finishing requests that passed through.
    address = Address(worker.id, dp_rank)
    return Heartbeat(
        group=worker.id,
        dp_rank=dp_rank,
        role=worker.role,
        peer=Peer(str(address), address, FINGERPRINT, (), 0, b""),
        pages=PageCounts(total=UNLIMITED, free=UNLIMITED, cached=0, held=0),
        page_tokens=PAGE_TOKENS,
        max_streams=worker.max_streams or UNLIMITED,
        costs=NOMINAL_COSTS,
        links={},
        pid=worker.pid or 0,
    )


class EngineRank:
    """It lasts for as long as its worker stays up."""

    def __init__(
        self,
        worker: HttpWorker,
        dp_rank: int,
        load: Load,
        model: FittedCostModel | None,
        salts: Salts,
        receive: Receive,
    ) -> None:
        assert worker.info
        self.worker = worker
        self.dp_rank = dp_rank
        self.address = Address(worker.listed.id, dp_rank)
        self.load = load
        self.stats: RankStats | None = worker.info.stats[dp_rank] if worker.info.stats else None
        kv_tokens = self.stats.kv_tokens if self.stats else None
        self.cache = CacheMirror(salts, kv_tokens, worker.info.block_tokens)
        self.meter = CostMeter(model, load) if model else None
        self.rids: set[str] = set()
        self.links: dict[str, Link] = {}
        self.acks: list[int] = []
        self._model = model
        self._receive = receive
        self._incarnation = str(self.address)
        self._cache_serial = 0

    def can_pull(self, source: "EngineRank") -> bool:
        link = self.links.get(str(source.address))
        return bool(link and link.transport)

    def report(self, events: list[AnyEvent]) -> None:
        self._receive(StepOutput(self._incarnation, events, self._held_pages, {}))

    def report_cache(self, is_whole: bool = False) -> None:
        if (changes := self.cache.take_changes()) or is_whole:
            self._cache_serial += 1
            serial, held = self._cache_serial, self._held_pages
            self._receive(StepOutput(self._incarnation, [], held, changes, serial, is_whole))

    def on_kv_events(self, events: list[KvEvent], follows_gap: bool) -> None:
        self.cache.apply(events, follows_gap)
        self.report_cache()

    def beat(self) -> None:
        beat = blank_heartbeat(self.worker.listed, self.dp_rank)
        beat.links, beat.rids = self.links, list(self.rids)
        beat.acks, self.acks = self.acks, []
        if self._model and self.meter:
            self.meter.tick()
            beat.costs = self._model.costs
        if self.stats:
            total, held = math.ceil(self.stats.kv_tokens / PAGE_TOKENS), self._held_pages
            cached = max(min(len(self.cache), total) - held, 0)
            beat.pages = PageCounts(total, total - cached - held, cached, held)
            beat.running, beat.waiting = self.stats.running, self.stats.waiting
        self._receive(beat)

    @property
    def _held_pages(self) -> int:
        """A drain waits for this to reach 0, so it leaves out what only other routers hold."""
        is_used = self.rids or self.load.streams or self.load.prompts
        return math.ceil(self.stats.held_tokens / PAGE_TOKENS) if self.stats and is_used else 0
