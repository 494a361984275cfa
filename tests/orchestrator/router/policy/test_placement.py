import random
from collections import Counter

import pytest
from msgspec.structs import replace

from orchestrator.router.fleet import Fleet
from orchestrator.router.policy.load import QueuedPrompt
from orchestrator.router.policy.placement import Demand
from orchestrator.router.policy.placer import Placer
from orchestrator.router.policy.prefix_index import PrefixIndex
from orchestrator.router.policy.targets import Targets
from tests.support.simulated import deployment, finish, fresh, poisson, route
from wire_protocol.ranks import Link, Role
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput


def linked_fleet(groups, dp_size, roles=tuple(Role)):
    """The groups take these roles in turn."""
    fleet, beat = Fleet(Targets()), next(iter(deployment().lifecycle.fleet)).beat
    links = {f"{group}.{n}": Link("simulated") for group in range(groups) for n in range(dp_size)}
    for name in links:
        group, dp_rank = map(int, name.split("."))
        fields = {"group": str(group), "dp_rank": dp_rank, "role": roles[group % len(roles)]}
        fleet.hear(
            replace(beat, peer=replace(beat.peer, incarnation=name), links=links, **fields), 0
        )
    return fleet


@pytest.mark.parametrize(
    ("disaggregate", "roles"), [("auto", [*Role]), ("always", [*Role]), ("auto", [Role.DECODE])]
)
@pytest.mark.parametrize("groups", [2, 24])
def test_pins_win_over_any_load_and_any_cache(disaggregate, roles, groups):
    rng, fleet, keys = random.Random(1), linked_fleet(groups, 3, roles), [b"a", b"b", b"c"]
    placer = Placer(fleet, disaggregate, rng)
    for _ in range(150):
        for rank in fleet:
            rank.load.streams = rng.choice([0, 3, 40])
            rank.load.prompts = [QueuedPrompt((0, 9), 2.0, 9)] * rng.randrange(3)
            fleet.prefixes.update(rank, dict.fromkeys(keys, rng.random() < 0.2))
        decode_pin, prefill_pin = rng.choice([(0, None), (2, None), (1, 2), (None, 1)])
        request = TokenizedGenerateReqInput(
            sampling_params=SamplingParams(max_new_tokens=rng.choice([2, 100])),
            data_parallel_rank=decode_pin,
            disagg_prefill_dp_rank=prefill_pin,
        )
        placement = placer.place(Demand(request, 60, keys, 1, 0, 1.5), 0)
        assert decode_pin in (None, placement.decode.dp_rank)
        assert placement.prefill.dp_rank == (decode_pin if prefill_pin is None else prefill_pin)


@pytest.mark.parametrize("output", [2, 100])
@pytest.mark.parametrize("prompt", [1, 128, 2000])
def test_a_lone_request_is_handed_off(prompt, output):
    world = deployment()
    client = world.submit(fresh(prompt), output)
    finish(world)
    assert client.met and route(client).transferred_tokens == prompt


def test_an_idle_prefill_rank_gets_the_prompt_however_slow_it_once_seemed():
    fleet = linked_fleet(2, 1)
    (reader,) = fleet.pool(Role.PREFILL, None)
    reader.beat.costs = replace(reader.beat.costs, token=5 * reader.beat.costs.token)
    request = TokenizedGenerateReqInput(sampling_params=SamplingParams(max_new_tokens=100))
    placement = Placer(fleet, "auto", random.Random(0)).place(Demand(request, 60, [], 1, 0, 9), 0)
    assert placement.prefill is reader and placement.decode is not reader


@pytest.mark.parametrize(("disaggregate", "handoffs"), [("always", 24), ("never", 0)])
def test_the_fixed_modes_hold_under_load(disaggregate, handoffs):
    world = deployment(disaggregate)
    clients = [world.submit(fresh(200), 2 + n) for n in range(24)]
    finish(world)
    assert sum(route(client).bootstrap_room is not None for client in clients) == handoffs


@pytest.mark.parametrize("disaggregate", ["auto", "always", "never"])
def test_a_later_turn_goes_to_its_history_or_pulls_it(disaggregate):
    world, opening = deployment(disaggregate, 3, 3), fresh(320)
    first = world.submit(opening, 200)
    finish(world)
    later = world.submit(opening + first.job.choices[0].tokens + fresh(20), 8)
    finish(world)
    assert later.job.record.cached_tokens >= 512  # more than any prefill rank has computed


def test_an_idle_decode_rank_continues_its_own_conversation():
    world, opening = deployment(), fresh(400)
    first = world.submit(opening, 40)
    finish(world)
    later = world.submit(opening + first.job.choices[0].tokens + fresh(20), 8)
    finish(world)
    assert route(later).prefill_worker == route(first).decode_worker
    assert later.job.record.cached_tokens == 439  # with the last, partly filled page


def test_a_later_turn_passes_a_new_conversation():
    world, history = deployment("always"), fresh(640)
    world.submit(history, 2)
    finish(world)
    opening, later = world.submit(fresh(400), 2), world.submit(history + fresh(20), 2)
    finish(world)
    assert later.ttft < opening.ttft / 3


def test_a_hot_prefix_spreads_without_being_computed_again():
    world, prefix = deployment("always", 4, 4), fresh(640)
    world.submit(prefix, 2)
    finish(world)
    clients = [world.submit(prefix + fresh(60), 2) for _ in range(16)]
    finish(world)
    readers = Counter(route(client).prefill_worker for client in clients)
    assert len(readers) == 4 and max(readers.values()) <= 5
    assert {client.job.record.cached_tokens for client in clients} == {640}


@pytest.mark.parametrize(
    ("prompts", "outputs", "rate"), [((300, 500), (24, 32), 1.7), ((16, 32), (100, 140), 3.4)]
)
def test_auto_uses_the_worker_that_a_fixed_split_leaves_idle(prompts, outputs, rate):
    items = poisson(50, rate, prompts, outputs)
    assert deployment("auto").play(items) > 0.85 > 0.75 > deployment("always").play(items)


def test_a_long_prompt_is_kept_out_of_steps_that_it_would_make_late():
    world = deployment("never", gap=0.03)
    talkers = [world.submit(fresh(16), 300) for _ in range(6)]
    world.after(1.0, lambda: world.submit(fresh(6000), 2))
    finish(world)
    assert all(talker.met for talker in talkers) and world.sent == 7


@pytest.mark.parametrize(("priority", "fits"), [(0, False), (-1, True)])
def test_only_a_higher_priority_may_make_another_prompt_late(priority, fits):
    fleet = linked_fleet(2, 1)
    next(iter(fleet)).load.add_prompt(QueuedPrompt((0, 5.0), seconds=4.5, deadline=5.0))
    params = SamplingParams(max_new_tokens=50)
    request = TokenizedGenerateReqInput(sampling_params=params, priority=priority)
    placer = Placer(fleet, "always", random.Random(0))
    assert placer.place(Demand(request, 128, [], 1, 0, 1.5), 0).fits == fits


def test_the_index_follows_evictions_and_deaths():
    index, keys = PrefixIndex(), [b"a", b"b", b"c"]
    index.update("one", dict.fromkeys(keys, True))
    index.update("two", {b"a": True, b"b": True})
    assert index.deepest(keys) == (3, {"one": None}) and index.depth("two", keys, 3) == 2
    index.update("one", {b"c": False})
    index.forget("two")
    assert index.deepest(keys) == (2, {"one": None}) and index.deepest([b"x"]) == (0, {})


def test_peer_lists_name_only_the_links_to_make_or_drop():
    fleet = linked_fleet(2, 2)
    first, second, *_ = fleet
    assert not any(peer_list.probe or peer_list.gone for _, peer_list in fleet.peer_lists())
    fleet.hear(replace(first.beat, links=first.beat.links | {"0.1": Link(None, "broken")}), 0)
    assert [peer_list.probe for _, peer_list in fleet.peer_lists()] == [[second.peer], [], [], []]
    fleet.set_dead(second, 0)
    assert [(peer_list.probe, peer_list.gone) for _, peer_list in fleet.peer_lists()] == [
        ([], ["0.1"])
    ] * 3


def test_heartbeats_carry_links_only_until_the_router_has_them(monkeypatch):
    world, beats = deployment("auto", 2, 2), []
    fleet, hear = world.lifecycle.fleet, world.lifecycle.fleet.hear
    monkeypatch.setattr(fleet, "hear", lambda beat, now: beats.append(beat) or hear(beat, now))
    world.run(until=lambda: len(beats) == 12)
    assert not any(beat.links for beat in beats[-4:])
    first, *others = fleet
    fleet.set_dead(first, world.now)
    fleet.forget(first.group)
    world.run(until=lambda: len(beats) == 40)
    (again,) = fleet.groups[first.group.id].ranks.values()
    assert again is not first and all(map(again.can_pull, others))


def test_a_short_answer_is_handed_off_to_a_busy_rank_like_any_other():
    world = deployment()
    world.submit(fresh(16), 300)
    client = world.submit(fresh(100), 8)
    finish(world)
    assert route(client).transferred_tokens == 100
