import contextlib
import itertools
import random

import pytest

from orchestrator.backends.base import ListedWorker
from orchestrator.backends.proxy.channel import HttpChannel
from orchestrator.backends.proxy.worker import HttpWorkerInfo
from orchestrator.router.lifecycle import Lifecycle
from orchestrator.router.pass_through import reserve
from orchestrator.router.policy.load import Load
from orchestrator.router.policy.pins import Pins
from orchestrator.router.policy.targets import Targets
from orchestrator.router.traits import EngineTraits
from wire_protocol.errors import RequestError
from wire_protocol.ranks import Link, Role


@pytest.mark.parametrize("seed", range(6))
def test_requests_keep_to_live_ranks_and_pins_and_leave_no_load(seed):
    traits = EngineTraits(does_both_phases=bool(seed % 2), pulls_any_kv=False)
    rng, channel = random.Random(seed), HttpChannel(traits, flush=None)
    lifecycle = Lifecycle("auto", Targets(), channel.send, rng, traits=traits)
    fleet = lifecycle.fleet

    def on_hangup(address):
        lifecycle.on_death(next(rank for rank in fleet if rank.address == address), 0)

    def update(worker, info):
        channel.update(fleet, worker, info)
        if info:
            channel.set_up(fleet, channel.workers[worker.id], None)
        for prefill, decode in itertools.product(channel.workers.values(), repeat=2):
            if (prefill.listed.role, decode.listed.role) == (Role.PREFILL, Role.DECODE):
                channel.link(prefill, decode, Link("engine"))

    channel.open(lambda beat: lifecycle.on_heartbeat(beat, 0), on_hangup)
    workers = [ListedWorker(f"{role}-{n}", role, "", "") for role in Role for n in range(2)]
    info, running = HttpWorkerInfo([{}], dp_size=2), []
    for worker in workers:
        update(worker, info)
    for _ in range(300):
        if rng.random() < 0.1:
            update(rng.choice(workers), rng.choice([info, None]))
        if running and rng.random() < 0.6:
            running.pop(rng.randrange(len(running))).close()
        pins = Pins(*rng.choices([None, 0, 1], k=2))
        whole = traits.does_both_phases and rng.random() < 0.2
        prompt = rng.choice([b"a", b"b"]) * rng.randrange(3000)
        reserving = reserve(lifecycle.placer, prompt, pins, whole, 0)
        up = [role for role in Role if fleet.pool(role, None)]
        if not up or (
            len(up) == 1 and (not traits.does_both_phases or (pins.need_handoff and not whole))
        ):
            with pytest.raises(RequestError, match="worker is up"), reserving:
                pass
            continue
        prefill_role, decode_role = up[0], up[-1]
        fewest = min(rank.load.streams for rank in fleet.pool(decode_role, pins.decode))
        running.append(contextlib.ExitStack())
        prefill, decode, end_prefill = running[-1].enter_context(reserving)
        assert decode.matches(decode_role, pins.decode)
        assert decode.load.streams == fewest + 1 or len(up) == 1
        prefill_pin = pins.in_prefill_pool(fleet)
        assert prefill is decode if whole else prefill.matches(prefill_role, prefill_pin)
        if rng.random() < 0.5:
            end_prefill()
    for request in running:
        request.close()
    assert all(rank.load == Load() for rank in fleet)
