"""Plays requests against one arrangement of workers, whose hardware is a `Profile`."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from bootstrap.receiver import Copy
from engine_core.batch import Batch, Sequence, SpanResult
from engine_core.kv_cache.page_pool import PagePool
from engine_core.runner.cost_model import CostModel, work_of
from orchestrator.router.policy.targets import Targets
from orchestrator.router.profile import Profile
from orchestrator.tools.planner.streams import OUTPUT_TOKEN, Coasting, SimulatedClient
from orchestrator.tools.planner.world import SimulatedRank, World
from orchestrator.tools.workloads import Item
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Token
from wire_protocol.ranks import HEARTBEAT_SECONDS, Role
from wire_protocol.request import Address, Message, SamplingParams, TokenizedGenerateReqInput
from worker_host.core_lending import MOST_CORES
from worker_host.heartbeat import Identity
from worker_host.rank import Rank

MESSAGE_SECONDS = 0.0001
IDLE_SECONDS = 2.0  # A longer pause with nothing to do is cut short.
_DRAWN, _NOT_DRAWN = SpanResult([Token(OUTPUT_TOKEN)]), SpanResult()


class Arrangement(NamedTuple):
    disaggregate: str
    prefill: int
    decode: int

    @property
    def name(self) -> str:
        names = {"auto": "auto", "never": "colocated"}
        return names.get(self.disaggregate, f"{self.prefill}P{self.decode}D")


@dataclass(slots=True)
class _Device:
    coasting: Coasting
    host: list[SimulatedRank]  # These ranks, its own among them, share their cores.


class _Pages(PagePool):
    """Takes the keys of a prompt from the router, since hashing them again is most of a replay."""

    def __init__(self, replay: "Replay", fingerprint: str) -> None:
        total, groups = replay.profile.page_pool(replay.page_tokens)
        super().__init__(total, fingerprint, replay.page_tokens, groups)
        self._replay = replay

    def keys(self, sequence: Sequence) -> list[bytes]:
        if not sequence.page_keys and (client := self._replay.client_of(sequence)):
            sequence.page_keys = list(client.job.page_keys)
        return super().keys(sequence)


class Replay(World):
    def __init__(
        self, profile: Profile, arrangement: Arrangement, targets: Targets, page_tokens: int
    ) -> None:
        super().__init__(arrangement.disaggregate, targets, seed=0)
        self.profile, self.page_tokens = profile, page_tokens
        self.judged_by = targets
        self.sent = self.met = self.missed = 0
        self._devices: dict[SimulatedRank, _Device] = {}
        self._gap_target = targets.token_gap(profile.costs)
        self._fresh_ids = itertools.count(OUTPUT_TOKEN + 1)
        self._block_ids: dict[int, int] = defaultdict(self._fresh_ids.__next__)
        roles = [Role.PREFILL] * arrangement.prefill + [Role.DECODE] * arrangement.decode
        host: list[SimulatedRank] = []
        for number, role in enumerate(roles):
            if number % profile.ranks_per_host == 0:
                host = []
            node = self.add_rank(f"{role}-{number}", 0, role, self._build_rank)
            host.append(node)
            self._devices[node] = _Device(Coasting(node.rank.pages), host)
        self.run(until=lambda: self.now > 3 * HEARTBEAT_SECONDS)  # By then all links are probed.

    def play(self, items: list[Item], most_missed: float = math.inf) -> float:
        """Returns the share of requests that met both targets, stopping if too many miss."""
        previous = 0.0
        for item in items:
            self._wait(item.arrival - previous)
            previous = item.arrival
            self.submit(self._prompt(item), item.output_tokens)
            if self.missed > most_missed:
                break
        self.run(until=lambda: self.met + self.missed == self.sent or self.missed > most_missed)
        return 1 - self.missed / self.sent

    def submit(self, prompt: list[int], output_tokens: int) -> SimulatedClient:
        costs, params = self.profile.costs, SamplingParams(max_new_tokens=output_tokens, seed=0)
        self._gap_target = self.judged_by.token_gap(costs)
        ttft_target = self.judged_by.first_token(costs, len(prompt))
        client = SimulatedClient(
            self._clock, self._count, self.now, ttft_target, self._gap_target, output_tokens
        )
        self.sent += 1
        request = TokenizedGenerateReqInput(
            input_ids=prompt, sampling_params=params, created_time=self.now
        )
        try:
            client.job = self.lifecycle.submit(request, client, self.now)
        except RequestError as refusal:
            client.on_error(refusal)
        self.after(ttft_target, partial(_expire, client))
        return client

    def client_of(self, sequence: Sequence) -> SimulatedClient | None:
        attempt = self.lifecycle.attempts.by_rid.get(str(sequence.request.rid))
        listener = attempt.job.listener if attempt else None
        return listener if isinstance(listener, SimulatedClient) else None

    def send(self, sender: Address, to: Address, message: Message) -> None:
        self.after(MESSAGE_SECONDS, partial(self.deliver, to, message))

    def copy(self, node: SimulatedRank, copy: Copy) -> None:
        seconds = self.profile.costs.copy * len(copy.targets) * self.page_tokens
        seconds /= len(self.profile.windows)
        finish = partial(node.rank.end_copy, copy, "simulated", self.now + seconds)
        self.after(seconds, partial(self.visit, node, finish))

    def begin_step(self, node: SimulatedRank, has_news: bool = True) -> None:
        device, costs = self._devices[node], self.profile.costs
        coasting, width = device.coasting, self._width(node, device)
        seconds = costs.streams(coasting.streams, coasting.context)
        batch = node.rank.begin_step(self.now, width, seconds) if has_news else None
        if batch or coasting.streams:
            seconds += costs.of(work_of(batch)) if batch else costs.step
            seconds /= costs.speedup(width)
            node.stepping, node.has_news = True, False
            self.after(seconds, partial(self._finish_step, node, batch, seconds))

    def _finish_step(self, node: SimulatedRank, batch: Batch | None, seconds: float) -> None:
        coasting = self._devices[node].coasting
        node.has_news |= coasting.count_step(seconds > self._gap_target, self.now + MESSAGE_SECONDS)
        node.stepping = False
        if batch:
            self.visit(node, partial(self._report_step, node, batch))
        elif node.has_news:
            self.visit(node, lambda: None)
        else:
            self.begin_step(node, has_news=False)

    def _report_step(self, node: SimulatedRank, batch: Batch) -> None:
        results = [_DRAWN if span.draws else _NOT_DRAWN for span in batch.spans]
        node.rank.end_step(batch, results, self.now)
        for span in batch.spans:
            sequence = span.sequence
            goes_on = span.draws and len(sequence.tokens) > span.end
            if goes_on and (client := self.client_of(sequence)):
                self._devices[node].coasting.add(sequence, client)

    def _width(self, node: SimulatedRank, device: _Device) -> float:
        if not (own := self.profile.cores):
            return 1.0
        busy = [other for other in device.host if other.stepping or other is node]
        idle_cores = own * (len(device.host) - len(busy))
        borrowed = len(range(busy.index(node), idle_cores, len(busy)))
        return 1 + min(borrowed, max(0, MOST_CORES - own)) / own

    def _build_rank(self, identity: Identity) -> Rank:
        pages = _Pages(self, identity.peer.fingerprint)
        return Rank(identity, pages, CostModel(self.profile.costs), eos=frozenset())

    def _prompt(self, item: Item) -> list[int]:
        tokens: list[int] = []
        for block, count in item.pieces():
            tokens += [next(self._fresh_ids) if block is None else self._block_ids[block]] * count
        return tokens

    def _wait(self, seconds: float) -> None:
        end = self.now + seconds
        self.after(seconds, lambda: None)
        self.run(until=lambda: self.now >= end or not self.lifecycle.jobs)
        end = min(end, self.now + IDLE_SECONDS)
        self.run(until=lambda: self.now >= end)

    def _clock(self) -> float:
        return self.now

    def _count(self, client: SimulatedClient) -> None:
        self.met += bool(client.met)
        self.missed += not client.met


def _expire(client: SimulatedClient) -> None:
    if client.ttft is None:
        client.judge(met=False)
