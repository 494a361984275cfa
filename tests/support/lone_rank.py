"""A real rank and runner that a test steps by hand, with no sockets."""

from collections import defaultdict
from functools import partial

from decode_worker.speculation.drafting import Drafting
from engine_core.config.model import ModelConfig
from engine_core.kv_cache.page_pool import PagePool
from engine_core.runner.cost_model import CostModel
from engine_core.runner.draft_model import DraftModel
from engine_core.runner.engine import Engine
from engine_core.runner.model_runner import Runner
from engine_core.runner.overlap import Overlap
from tests.support.cluster import make_request
from wire_protocol.costs import Costs
from wire_protocol.dispatch import Dispatch
from wire_protocol.outputs import Failed, TokenReport
from wire_protocol.ranks import RankSettings, Role
from wire_protocol.request import Address, Peer
from worker_host.heartbeat import Identity
from worker_host.loading import cache_groups
from worker_host.rank import Rank

COSTS = Costs(1, 0.001, 0.001, 0, 0, 0, 48)  # at which nearly every guess is worth checking
NOWHERE = Address("", 1)
settings_of = partial(
    RankSettings, model="", group="", role=Role.DECODE, router=NOWHERE, kv_cache_tokens=0
)


class LoneRank:
    def __init__(
        self, folder, draft_tokens, draft=None, device="cpu", overlap=False, pages=96, **settings
    ):
        config = ModelConfig.load(folder)
        draft_config = draft and ModelConfig.load(draft)
        engine = Engine(folder, config, pages, device, draft=draft_config)
        self.runner, pages, groups = Runner(engine), engine.pool.pages, cache_groups(engine, draft)
        self.overlap = overlap and Overlap(self.runner)
        self.draft_model = draft and DraftModel(
            Engine(draft, draft_config, pages, device, gpu_share=None),
            config.vocab_size,
            1,
            groups.count,
        )
        self.pages = PagePool(pages, "", groups=groups)
        self.drafting = Drafting(
            self.pages, draft_tokens, draft and Costs(0.01, 1e-5, *[0] * 4, 48)
        )
        identity = Identity(settings_of(**settings), Peer("", NOWHERE, "", (), 0, b""), 0, 0)
        self.rank = Rank(
            identity, self.pages, CostModel(COSTS), config.eos_token_ids, self.drafting
        )
        self.asks, self.requests = [], 0
        self.batches = []  # None for each turn in which the device would have waited for the host
        self.events = defaultdict(list)

    def add(self, prompt, tokens, sampling=None, **fields):
        self.requests += 1
        rid = str(self.requests)
        self.rank.receive(Dispatch(make_request(prompt, tokens, sampling, rid=rid, **fields)), 0)
        return rid

    def step(self):
        """Returns whether there was any work."""
        batch = self.rank.begin_step(0)
        if not self.rank.is_stepping:
            return False
        self.batches.append(batch)
        if batch and self.draft_model:
            self.asks += [span.ask for span in batch.spans if span.ask]
            self.draft_model.propose(batch, 1)
        if ended := self.overlap.run(batch) if self.overlap else (batch, self.runner.run(batch)):
            self.rank.end_step(*ended, 0)
            for span, result in zip(ended[0].spans, ended[1], strict=True):
                if result.retry_after:
                    result.retry_after.exception()  # waits; a dropped sequence's fails
                    span.sequence.paused = False
        for action in self.rank.take_actions(0):
            for event in action.message.events:
                self.events[event.rid].append(event)
        return True

    def finish(self):
        while self.step():
            pass
        assert not self.pages.counts().held

    def tokens(self, rid):
        assert not any(isinstance(event, Failed) for event in self.events[rid])
        reports = [event for event in self.events[rid] if isinstance(event, TokenReport)]
        reports.sort(key=lambda report: report.choice)
        return [(r.choice, r.position, r.token, r.finish) for r in reports]

    def answer(self, prompt, tokens, sampling, **fields):
        rid = self.add(prompt, tokens, sampling, **fields)
        self.finish()
        return self.tokens(rid)
