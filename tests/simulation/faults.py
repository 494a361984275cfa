"""One seeded run of the real life-cycle, room, scheduler and page code, under every fault.

python -m tests.simulation.faults FIRST_SEED COUNT
"""

import logging
import random
import sys
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from decode_worker.speculation.drafting import Drafting
from engine_core.batch import NO_PAGE, PAGE_TOKENS, SpanResult
from engine_core.kv_cache.page_pool import PagePool
from engine_core.runner.cost_model import CostModel
from orchestrator.router.policy.load import Load
from orchestrator.router.policy.load_stats import Size
from orchestrator.router.policy.targets import Targets
from orchestrator.tools.planner.world import ROUTER, World
from tests.simulation import toy_model
from tests.support.simulated import sustain_load
from wire_protocol.cache_groups import CacheGroups
from wire_protocol.commands import CommandCall, FlushCache
from wire_protocol.costs import Costs
from wire_protocol.mailbox import decode, encode
from wire_protocol.outputs import Released, StepOutput
from wire_protocol.ranks import Link, Role
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput
from worker_host.rank import Rank

FAULTY_SECONDS = 6.0
SETTLING_SECONDS = 120.0
DRAFT_COSTS = Costs(0.0002, 0.00005, 0.00005, 0, 0, 0, 24)
# Every third seed has sliding windows. A draft model needs the first group to keep its pages.
WINDOWS = [(None, 17), (None, 20, 20), (None, None, 40, 9), (None, 2), (17,), (33,), (30, 12)]


class Client:
    """Checks each token as it comes, and sometimes stops a choice or hangs up."""

    def __init__(self, world, request):
        self.world, self.request = world, request
        choices = range(request.sampling_params.n)
        self.expected = [toy_model.expected(request, i, world.windows) for i in choices]
        self.received = [0] * len(self.expected)
        self.open = set(range(len(self.expected)))
        self.prompts = 0
        self.job = world.lifecycle.submit(request, self, world.now)

    def on_prompt(self, report):
        self.prompts += 1
        assert self.prompts == 1 and self.open
        self.world.seen["reused a tail"] += report.cached_tokens % PAGE_TOKENS > 0
        assert report.cached_tokens < len(self.request.input_ids)

    def on_token(self, choice, token, finish):
        assert choice in self.open and self.prompts == 1, "a token outside its stream"
        tokens, reason = self.expected[choice]
        if tokens:
            assert token.id == tokens[self.received[choice]], "a wrong token"
            self.received[choice] += 1
        assert finish == (reason if self.received[choice] == len(tokens) else None), "a wrong end"
        if finish:
            self.open.remove(choice)
            self.world.seen["finished"] += 1
        elif self.world.rng.random() < 0.005:
            self.stop([choice])

    def on_error(self, error):
        assert self.open, "ended twice"
        # The one error that faults may cause is the cap on attempts that get nowhere.
        assert max(choice.route.attempts for choice in self.job.choices) > 5, error.message
        self.world.seen["gave up"] += 1
        self.open.clear()

    def stop(self, choices):
        self.open -= set(choices)
        self.world.lifecycle.stop(self.job, [self.job.choices[index] for index in choices])


@dataclass
class Layout:
    disaggregate: str = "always"
    groups: tuple = (1, 1)  # in the prefill and the decode pool
    dp_sizes: tuple = (1, 1)
    pages: int = 24
    chunk: int = 16
    targets: Targets = field(default_factory=Targets)
    drafting: tuple = (0, None)  # the most tokens, and a draft model's costs
    windows: tuple = (None,)  # of the cache groups, each of which brings `pages`

    @classmethod
    def random(cls, rng):
        return cls(
            disaggregate=rng.choice(["always", "always", "auto", "auto", "never"]),
            groups=tuple(rng.choices([1, 1, 2], k=2)),
            dp_sizes=tuple(rng.choices([1, 1, 2], k=2)),
            pages=rng.choice([5, 8, 12, 24]),
            chunk=rng.choice([8, 16, 40]),
            targets=Targets(gap=rng.choice([None, 0.012, 0.2])),
            drafting=rng.choice([(0, None), (8, None), (20, DRAFT_COSTS)]),
        )


class FaultyWorld(World):
    def __init__(self, seed, layout=None):
        self.rng = rng = random.Random(seed)
        if not layout:
            layout = Layout.random(rng)
            if seed % 3 == 2:
                layout.windows = rng.choice(WINDOWS[: 4 if layout.drafting[1] else None])
        self.windows = layout.windows
        step_tokens = rng.choice([8, 16]) if any(self.windows) else layout.chunk
        self.groups = CacheGroups.of(self.windows, PAGE_TOKENS, step_tokens)
        self.seen = Counter()
        self.faulty = False
        self.overlaps, self.launched = seed % 2, {}  # as GPUs do
        self.loss, self.repeats = rng.choice([0, 0, 0.01, 0.05]), rng.choice([0, 0.05])
        self.lateness = rng.choice([0, 0.02, 0.2])
        self.page_count = layout.pages * self.groups.count
        self.chunk, self.drafting = layout.chunk, layout.drafting
        self.pools, self.frozen_until, self.cut_until, self.clients = {}, {}, {}, []
        self.calls = {}  # the ids of the commands that have reached each rank
        self.flushes = Counter()  # that each rank has carried out
        self.last_call = {}  # the id of the newest command that the router has sent to each rank
        self.openings = [self.random_tokens(64) for _ in range(3)]
        self.dp_size = dict(zip(Role, layout.dp_sizes, strict=True))
        super().__init__(layout.disaggregate, layout.targets, seed)
        for role, groups in zip(Role, layout.groups, strict=True):
            for number in range(groups):
                for dp_rank in range(self.dp_size[role]):
                    self.start_rank(f"{role}-{number}", dp_rank, role)

    def random_tokens(self, count):
        return [self.rng.randrange(1, toy_model.VOCABULARY) for _ in range(count)]

    def chance(self, probability):
        return self.faulty and self.rng.random() < probability

    def start_rank(self, group, dp_rank, role):
        def build(identity):
            costs = Costs(0.005, 0.001, 0.001, 0, 0, 0.00001, self.chunk)
            pages = PagePool(self.page_count, identity.peer.fingerprint, groups=self.groups)
            drafting = Drafting(pages, *self.drafting)
            return Rank(identity, pages, CostModel(costs), frozenset([toy_model.EOS]), drafting)

        def obey(command):
            self.flushes[node.address] += 1
            assert self.flushes[node.address] <= len(self.calls[node.address]), "obeyed twice"
            Rank._obey(node.rank, command)

        node = self.add_rank(group, dp_rank, role, build)
        node.rank._obey = obey
        self.pools[node.address] = [[0] * PAGE_TOKENS for _ in range(self.page_count)]

    def is_cut(self, one, other):
        return self.cut_until.get(frozenset([one, other]), 0) > self.now

    def can_read(self, node, peer):
        return peer.address in self.nodes and not self.is_cut(node.address, peer.address)

    def send(self, sender, to, message):
        if isinstance(message, StepOutput):
            for event in message.events:
                self.seen[event.cause if isinstance(event, Released) else type(event).__name__] += 1
        else:
            self.seen[type(message).__name__] += 1
        if isinstance(message, CommandCall):
            self.last_call[to] = message.id
        if self.is_cut(sender, to) or self.chance(self.loss):
            return
        data = encode(message)
        for _ in range(1 + self.chance(self.repeats)):
            delay = self.rng.expovariate(10) if self.chance(self.lateness) else 0.001
            self.after(delay, lambda: self.deliver(to, decode(data)))

    def deliver(self, to, message):
        if isinstance(message, CommandCall):
            self.calls.setdefault(to, set()).add(message.id)
        super().deliver(to, message)

    def visit(self, node, action):
        if (thaw := self.frozen_until.get(node, 0)) > self.now:
            self.after(thaw - self.now + 1e-9, partial(self.visit, node, action))
        else:
            super().visit(node, action)

    def begin_step(self, node):
        if batch := self.launched.pop(node, None) or node.rank.begin_step(self.now):
            node.stepping = True
            self.compute(node, batch)
            if self.overlaps and (following := node.rank.begin_step(self.now)):
                self.launched[node] = following

    def compute(self, node, batch):
        def finish():  # the writes land as late as they can
            pool = self.pools[node.address]
            self.assert_held(node, [page for copy in batch.copies for page in copy])
            for source, target in batch.copies:
                pool[target] = list(pool[source])
            self.end_step(node, batch, [self.run_span(node, span) for span in batch.spans])

        seconds = self.rng.uniform(1, 4) if self.chance(0.002) else self.rng.uniform(0.005, 0.04)
        self.after(seconds, finish)

    def run_span(self, node, span):
        self.assert_held(node, span.sequence.pages)
        if span.cancelled:  # too late to stop its writes, which are now of no use
            self.seen["cancelled"] += 1
            for index, slot in (divmod(p, PAGE_TOKENS) for p in range(span.start, span.reach)):
                for page in node.rank.pages._pages_at(span.sequence, index):
                    self.pools[node.address][page][slot] = 1
            return SpanResult()
        if span.draws and self.chance(0.01):  # a slow grammar
            resume = partial(setattr, span.sequence, "paused", False)
            thaw = max(0, self.frozen_until.get(node, 0) - self.now)
            self.after(thaw + self.rng.uniform(0.01, 0.3), partial(self.visit, node, resume))
            return SpanResult(retry_after=Future())
        if span.ask:
            span.draft = toy_model.guess(span, self.rng, self.windows)
        self.assert_slid(span.sequence)
        result = toy_model.run_span(self.pools[node.address], span, self.windows)
        if span.draft:
            self.seen["model hit" if span.ask else "lookup hit"] += len(result.drawn) - 1
        return result

    def copy(self, node, copy):
        def finish():
            works = self.can_read(node, copy.peer) and not self.chance(0.02)
            self.assert_held(node, copy.targets)
            for source, target in zip(copy.sources, copy.targets, strict=True):
                data = self.pools[copy.peer.address][source] if works else [1] * PAGE_TOKENS
                self.pools[node.address][target] = list(data)
            node.rank.end_copy(copy, "simulated" if works else None, self.now)

        seconds = self.rng.uniform(0.1, 1) if self.chance(0.1) else 0.002
        self.after(seconds, partial(self.visit, node, finish))

    def end_step(self, node, batch, results):
        def finish():
            node.stepping = False
            node.rank.end_step(batch, results, self.now)

        self.visit(node, finish)

    def probe(self, node, peer):
        link = Link("simulated") if self.can_read(node, peer) else Link(None, "out of reach")
        self.after(0.002, partial(self.visit, node, lambda: node.rank.end_probe(peer, link)))

    def assert_held(self, node, pages):
        references = node.rank.pages._references
        assert all(references[page] for page in pages if page != NO_PAGE), "a page in use was freed"

    def assert_slid(self, sequence):
        groups, index = self.groups, sequence.computed // PAGE_TOKENS
        for group in groups.sliding:
            behind = sequence.pages[group :: groups.count][: groups.first_seen(group, index)]
            assert set(behind) <= {NO_PAGE}, "a page behind a window is still held"
            self.seen["slid"] += bool(behind)
        self.seen["reserved in part"] += bool(sequence.unreserved)

    def submit(self):
        longest = 192 if self.groups.sliding else 128
        rng, capacity = self.rng, min(self.groups.longest(self.page_count) * PAGE_TOKENS, longest)
        length = rng.choice([1, 15, 16, 17, 32, 33, rng.randrange(1, capacity)])
        prompt = (rng.choice(self.openings)[: rng.randrange(65)] + self.random_tokens(longest))[
            :length
        ]
        if self.clients and rng.random() < 0.3:  # the next turn of a conversation
            earlier = rng.choice(self.clients)
            history = earlier.request.input_ids + earlier.expected[0][0]
            prompt = (history + self.random_tokens(5))[: capacity - 1]
            length = len(prompt)
        params = SamplingParams(
            max_new_tokens=min(capacity - length, rng.choice([0, 1, 2, 5, 20, 40, 60])),
            n=rng.choice([1, 1, 1, 2, 3]),
            seed=rng.randrange(1000),
            ignore_eos=rng.random() < 0.5,
        )
        request = TokenizedGenerateReqInput(
            input_ids=prompt,
            sampling_params=params,
            created_time=self.now,
            cache_salt=rng.choice([None, None, "salt"]),
            priority=rng.choice([0, 0, 0, 1]),
            data_parallel_rank=rng.choice([None, None, rng.randrange(self.dp_size[Role.DECODE])]),
        )
        client = Client(self, request)
        self.clients.append(client)
        if rng.random() < 0.15:
            self.after(rng.expovariate(8), lambda: client.stop(range(params.n)))

    def crash(self, node):
        del self.nodes[node.address]
        settings = node.identity.settings
        restart = partial(self.start_rank, settings.group, settings.dp_rank, settings.role)
        self.after(self.rng.uniform(0.1, 3), restart)
        for view in self.lifecycle.fleet:
            if view.address == node.address and self.rng.random() < 0.7:  # its socket closes
                self.after(0.01, lambda view=view: self.lifecycle.on_death(view, self.now))

    def freeze(self, node):
        until = self.now + self.rng.uniform(0.1, 6)
        self.frozen_until[node] = max(until, self.frozen_until.get(node, 0))

    def cut(self, node):
        other = self.rng.choice([ROUTER, *self.nodes])
        self.cut_until[frozenset([node.address, other])] = self.now + self.rng.uniform(0.1, 6)

    def drain(self, node):
        group = self.lifecycle.fleet.groups[node.identity.settings.group]
        self.lifecycle.fleet.set_draining(group, True)
        self.lifecycle.evacuate(group, self.now)
        resume = partial(self.lifecycle.fleet.set_draining, group, False)
        self.after(self.rng.uniform(0.1, 3), resume)

    def swap_role(self, node):
        group = self.lifecycle.fleet.groups[node.identity.settings.group]
        self.lifecycle.fleet.set_role(group, next(role for role in Role if role != group.role))

    def surge(self, node):
        """Makes the router act as under heavy traffic: it packs streams and defers the large."""
        load_stats = self.lifecycle.placer.load_stats
        for _ in range(self.rng.choice([0, 1000])):
            load_stats.count_arrival(Size(0, 0.05), 0.05, self.now)
        sustain_load(self)

    def flush(self, node):
        self.visit(node, node.rank.pages.flush)

    def command(self, node):
        """Has the router flush every rank, or only those of this node's group."""
        group = self.lifecycle.fleet.groups[node.identity.settings.group]
        self.lifecycle.commands.issue(FlushCache(), self.rng.choice([None, group.ranks.values()]))

    def strike(self):
        faults = [self.crash, self.freeze, self.cut, self.drain, self.swap_role, self.command]
        if self.nodes:
            self.rng.choice([*faults, self.surge])(self.rng.choice(list(self.nodes.values())))

    def settled(self):
        return not self.lifecycle.jobs and not any(
            node.rank.pages.counts().held or node.rank._requests.by_rid
            for node in self.nodes.values()
        )

    def commands_are_done(self):
        """Whether the router awaits no rank, and each has obeyed the last call that it was sent."""
        return not self.lifecycle.commands.owing(FlushCache()) and all(
            call_id in self.calls.get(at, ()) and self.flushes[at] == len(self.calls[at])
            for at, call_id in self.last_call.items()
            if at in self.nodes
        )

    def index_equals_caches(self):
        index = self.lifecycle.fleet.prefixes._keys
        indexed = {view.address: keys for view, keys in index.items() if keys}
        pools = {at: node.rank.pages for at, node in self.nodes.items()}
        cached = {at: set(filter(pool._is_indexed, pool._page_of)) for at, pool in pools.items()}
        return indexed == {at: keys for at, keys in cached.items() if keys}


def simulate(seed):
    """Raises AssertionError if a promise is broken. Returns counts of what happened."""
    world = FaultyWorld(seed)
    rng = world.rng
    world.run(until=lambda: world.now > 0.8)
    world.faulty = True
    for _ in range(rng.randrange(2, 6)):
        burst = rng.uniform(0, FAULTY_SECONDS - 1)
        for _ in range(rng.randrange(1, 8)):
            world.after(burst + rng.uniform(0, 0.3), world.submit)
        for _ in range(rng.randrange(3)):
            world.after(burst + rng.uniform(0, 0.8), world.strike)
    end = world.now + FAULTY_SECONDS
    world.run(until=lambda: world.now > end)
    world.faulty = False
    world.run(until=lambda: world.settled() or world.now > end + SETTLING_SECONDS)
    assert world.settled(), "work or pages are left after the faults stopped"
    assert not any(client.open for client in world.clients), "a request never ended"
    assert not world.lifecycle.prompt_tokens
    assert not world.lifecycle.attempts.by_rid and not world.lifecycle.admission
    for view in world.lifecycle.fleet:
        assert view.load == Load(held_pages=view.load.held_pages), "the router's accounts are off"
    world.run(until=lambda: world.commands_are_done() or world.now > end + SETTLING_SECONDS)
    assert world.commands_are_done(), "a command was not obeyed, or not acknowledged"
    world.run(until=lambda: world.index_equals_caches() or world.now > end + SETTLING_SECONDS)
    assert world.index_equals_caches(), "the router's prefix index differs from the caches"
    return world.seen


def simulate_many(first, count):
    seen = Counter()
    for seed in range(first, first + count):
        try:
            seen += simulate(seed)
        except Exception as error:
            error.add_note(f"replay with: python -m tests.simulation.faults {seed} 1")
            raise
    return seen


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print(dict(simulate_many(int(sys.argv[1]), int(sys.argv[2]))))
