"""Damaged dispatches and room messages that decode must not crash a rank or pin its pages."""

import logging

import msgspec
import pytest

from engine_core.batch import SpanResult
from tests.simulation.faults import FaultyWorld, Layout
from tests.simulation.test_scenarios import ask, settle, start
from tests.support.cluster import make_request
from wire_protocol.dispatch import Dispatch
from wire_protocol.mailbox import decode, encode
from wire_protocol.outputs import Token
from wire_protocol.rooms import Commit, RoomMessage

ODD_VALUES = [None, 0, -1, 1, 2, 999, 2**63, 1e300, "", [], [0], [-1], [999] * 500, True]


def damaged(rng, value):
    if not isinstance(value, list) or not value or rng.random() < 0.2:
        return rng.choice(ODD_VALUES)
    at = rng.randrange(len(value))
    return [*value[:at], damaged(rng, value[at]), *value[at + 1 :]]


class NoisyWorld(FaultyWorld):
    noisy = True

    def send(self, sender, to, message):
        wanted = isinstance(message, RoomMessage | Dispatch)
        if wanted and self.noisy and self.rng.random() < 0.3:
            fields = damaged(self.rng, msgspec.msgpack.decode(encode(message)))
            try:
                message = decode(msgspec.msgpack.encode(fields))
            except msgspec.DecodeError:
                return
            self.seen["damaged"] += 1
        super().send(sender, to, message)

    def run_span(self, node, span):
        return SpanResult([Token(1)] * span.draws)

    def copy(self, node, copy):
        valid = all(0 <= page < self.page_count for page in copy.sources)
        transport = "simulated" if valid and self.can_read(node, copy.peer) else None
        self.after(
            0.002, lambda: self.visit(node, lambda: node.rank.end_copy(copy, transport, self.now))
        )


class Deaf:
    def on_prompt(self, report): ...
    def on_token(self, choice, token, finish): ...
    def on_error(self, error): ...


@pytest.mark.parametrize("seed", range(40))
def test_ranks_survive_damaged_messages(seed, caplog):
    caplog.set_level(logging.ERROR)
    world = NoisyWorld(seed, Layout(groups=(2, 1)))
    world.run(until=lambda: world.now > 0.8)

    def submit():
        prompt = world.openings[0] + world.random_tokens(20)
        request = make_request(prompt, 5, {"n": world.rng.choice([1, 2])})
        world.lifecycle.submit(request, Deaf(), world.now)

    for index in range(60):
        world.after(index / 4, submit)
    world.run(until=lambda: world.now > 17)
    world.noisy = False
    world.run(until=lambda: world.settled() or world.now > 120)
    assert world.settled() and world.seen["damaged"]


def test_a_commit_that_names_a_choice_twice_starts_it_once():
    class Stuttering(FaultyWorld):
        def send(self, sender, to, message):
            if isinstance(message, Commit):
                message = msgspec.structs.replace(message, first_tokens=message.first_tokens * 2)
            super().send(sender, to, message)

    world = start(Stuttering)
    client = ask(world)
    settle(world, 2)
    assert client.received == [20]
