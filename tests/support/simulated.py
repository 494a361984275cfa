"""Deployments on the planner's simulated clock."""

import itertools
import random

from orchestrator.router.policy.targets import Targets
from orchestrator.router.policy.thresholds import SUSTAINED_SECONDS
from orchestrator.router.profile import Profile
from orchestrator.tools.planner.replay import Arrangement, Replay
from orchestrator.tools.workloads import Item
from wire_protocol.costs import Costs

CPU = Profile(costs=Costs(0.009, 0.00215, 0.0007, 9e-7, 1.8e-6, 3e-6, 48), kv_cache_tokens=65_536)
_ids = itertools.count(10**6)


def deployment(disaggregate="auto", prefill=1, decode=1, profile=CPU, **targets):
    return Replay(profile, Arrangement(disaggregate, prefill, decode), Targets(**targets), 16)


def sustain_load(world):
    """Makes the router act as it does after a long spell of full load."""
    stats, ranks = world.lifecycle.placer.load_stats, world.lifecycle.fleet.pool(None, None)
    stats._offered_seconds = SUSTAINED_SECONDS * len(ranks)
    stats._taken = stats._last_work = world.now
    stats.take(world.now)


def fresh(tokens):
    """A prompt that shares nothing with any other."""
    return [next(_ids)] * tokens


def finish(world):
    world.run(until=lambda: not world.lifecycle.jobs)


def route(client):
    return client.job.choices[0].route


def poisson(count, rate, prompts=(64, 400), outputs=(24, 48), seed=0):
    rng = random.Random(seed)
    times = itertools.accumulate(rng.expovariate(rate) for _ in range(count))
    return [Item(time, rng.randint(*prompts), rng.randint(*outputs)) for time in times]
