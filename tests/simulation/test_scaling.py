"""The scaler among real ranks on a simulated clock. Clients check each token as it comes."""

from functools import partial

import pytest

from orchestrator.launch.autoscaler import Pool, Scaler
from orchestrator.router.fleet import State
from orchestrator.router.policy.targets import Targets
from orchestrator.router.policy.thresholds import CANCEL_SECONDS
from tests.simulation.faults import Client, FaultyWorld, Layout
from wire_protocol.ranks import Role
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

SHRINK_SECONDS = 10
FIRST = {"prefill-0", "decode-0"}


class ElasticWorld(FaultyWorld):
    def __init__(self, mode, most, dp_size=1, start_seconds=3, least=(1, 1)):
        layout = Layout(mode, least, dp_sizes=(dp_size, dp_size), targets=Targets(gap=0.2))
        super().__init__(0, layout)
        self.run(until=lambda: self.now > 1)
        pools = [
            Pool(role, tuple(f"{role}-{n}" for n in range(count)), fewest, dp_size)
            for role, fewest, count in zip(Role, least, most, strict=True)
        ]
        self.scaler = Scaler(self.lifecycle, self.begin_drain, pools, SHRINK_SECONDS, self.now)
        self.start_seconds = start_seconds
        self.asked, self.evicted, self.history = set(self.lifecycle.fleet.groups), set(), []
        self.scale()

    def begin_drain(self, name):
        group = self.lifecycle.fleet.groups[name]
        self.lifecycle.fleet.set_draining(group, True)
        busy = self.lifecycle.attempts.on
        return not any(rank.state == State.DRAINING or busy(rank) for rank in group.ranks.values())

    def scale(self):
        changes = self.scaler.decide(self.now, self.evicted)
        for name in changes.stop:
            self.asked.remove(name)
            self.evicted.discard(name)
            self.history.append(f"-{name}")
            self.nodes = {at: node for at, node in self.nodes.items() if at.host != name}
        for name in changes.start:
            assert name not in self.asked
            self.asked.add(name)
            self.history.append(f"+{name}")
            self.after(self.start_seconds, partial(self.start_group, name))
        self.after(0.5, self.scale)

    def start_group(self, name):
        role = Role(name.partition("-")[0])
        for dp_rank in range(self.dp_size[role] if name in self.asked else 0):
            self.start_rank(name, dp_rank, role)

    def serve(self, seconds, clients, prompt=8, output=100):
        end, jobs = self.now + seconds, self.lifecycle.jobs
        while self.now < end:
            while len(jobs) < clients:
                params = SamplingParams(max_new_tokens=output, seed=1, ignore_eos=True)
                request = TokenizedGenerateReqInput(
                    input_ids=self.random_tokens(prompt), sampling_params=params
                )
                self.clients.append(Client(self, request))
            self.run(until=lambda: len(jobs) < clients or self.now >= end)

    def assert_no_stream_was_harmed(self):
        self.run(until=lambda: not self.lifecycle.jobs)
        assert not self.seen["gave up"] and not any(client.open for client in self.clients)
        assert {client.job.choices[0].route.attempts for client in self.clients} == {1}


@pytest.mark.parametrize("mode", ["always", "auto", "never"])
def test_pools_grow_to_their_bounds_and_shrink_back_under_live_streams(mode):
    world = ElasticWorld(mode, most=(1, 3))
    world.serve(30, clients=16)
    assert world.history == ["+decode-1", "+decode-2"]
    world.serve(SHRINK_SECONDS - 1, clients=1)
    assert len(world.asked) == 4
    world.serve(30, clients=1)
    assert len(world.history) == 4 and len(world.asked) == 2
    assert set(world.lifecycle.fleet.groups) == world.asked
    world.assert_no_stream_was_harmed()


@pytest.mark.parametrize("mode", ["auto", "never"])
@pytest.mark.parametrize("most", [(0, 3), (2, 1), (1, 2)])
def test_a_prefill_pool_that_starts_empty_ends_empty(mode, most):
    world = ElasticWorld(mode, most, least=(0, 1))
    world.serve(30, clients=16)
    world.serve(15, clients=8, prompt=120, output=2)
    assert len(world.asked) == 3
    world.serve(50, clients=1, output=20)
    groups = world.lifecycle.fleet.groups.values()
    assert [(group.id[:-2], group.role) for group in groups] == [("decode", Role.DECODE)]
    world.assert_no_stream_was_harmed()


def test_long_prompts_grow_only_the_prefill_pool():
    world = ElasticWorld("always", most=(2, 2), dp_size=2)
    world.serve(20, clients=8, prompt=120, output=2)
    assert world.history == ["+prefill-1"] and len(world.lifecycle.fleet.pool(None, None)) == 6


def test_a_burst_changes_nothing_and_a_steady_load_settles():
    world = ElasticWorld("auto", most=(1, 8))
    world.serve(2, clients=8, output=40)
    world.serve(20, clients=0)
    assert not world.history
    world.serve(40, clients=12)
    grown = list(world.history)
    world.serve(3 * SHRINK_SECONDS, clients=12)
    assert world.history == grown and 0 < len(grown) < 7


def test_a_group_that_is_slow_to_come_is_asked_for_once_and_then_cancelled():
    world = ElasticWorld("always", most=(1, 4), start_seconds=1000)
    world.serve(20, clients=8)
    world.serve(CANCEL_SECONDS + 10, clients=0)
    assert world.history == ["+decode-1", "-decode-1"]


@pytest.mark.parametrize("evicted", [{"decode-0"}, FIRST])
def test_evicted_groups_are_drained_and_replaced(evicted):
    world = ElasticWorld("always", most=(1, 1))
    world.serve(2, clients=2)
    world.evicted |= evicted
    world.serve(15, clients=2)
    assert sorted(world.history) == sorted(sign + name for sign in "+-" for name in evicted)
    assert [rank.state for rank in world.lifecycle.fleet] == [State.READY] * 2
    world.assert_no_stream_was_harmed()
