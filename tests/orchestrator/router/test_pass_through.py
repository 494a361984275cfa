import contextlib
import random

import pytest

from orchestrator.backends.base import ListedWorker
from orchestrator.backends.proxy.channel import HttpChannel, HttpWorkerInfo
from orchestrator.router.lifecycle import Lifecycle
from orchestrator.router.pass_through import reserve
from orchestrator.router.policy.load import Load
from orchestrator.router.policy.pins import Pins
from orchestrator.router.policy.targets import Targets
from wire_protocol.errors import RequestError
from wire_protocol.ranks import Role


@pytest.mark.parametrize("seed", range(5))
def test_requests_keep_to_live_ranks_and_pins_and_leave_no_load(seed):
    rng, channel = random.Random(seed), HttpChannel()
    lifecycle = Lifecycle("always", Targets(), channel.send, rng)
    fleet = lifecycle.fleet

    def on_hangup(address):
        lifecycle.on_death(next(rank for rank in fleet if rank.address == address), 0)

    channel.open(lambda beat: lifecycle.on_heartbeat(beat, 0), on_hangup)
    workers = [ListedWorker(f"{role}-{n}", role, "", "") for role in Role for n in range(2)]
    info, running = HttpWorkerInfo([{}], dp_size=2), []
    for worker in workers:
        channel.update(fleet, worker, info)
    for _ in range(300):
        if rng.random() < 0.1:
            channel.update(fleet, rng.choice(workers), rng.choice([info, None]))
        if running and rng.random() < 0.6:
            running.pop(rng.randrange(len(running))).close()
        pins, whole = Pins(*rng.choices([None, 0, 1], k=2)), rng.random() < 0.2
        prompt = rng.choice([b"a", b"b"]) * rng.randrange(3000)
        reserving = reserve(lifecycle.placer, prompt, pins, whole, 0)
        if not fleet.pool(Role.DECODE, None) or not (whole or fleet.pool(Role.PREFILL, None)):
            with pytest.raises(RequestError, match="worker is up"), reserving:
                pass
            continue
        fewest = min(rank.load.streams for rank in fleet.pool(Role.DECODE, pins.decode))
        running.append(contextlib.ExitStack())
        prefill, decode, end_prefill = running[-1].enter_context(reserving)
        assert decode.matches(Role.DECODE, pins.decode) and decode.load.streams == fewest + 1
        prefill_pin = pins.in_prefill_pool(fleet)
        assert prefill is decode if whole else prefill.matches(Role.PREFILL, prefill_pin)
        if rng.random() < 0.5:
            end_prefill()
    for request in running:
        request.close()
    assert all(rank.load == Load() for rank in fleet)
