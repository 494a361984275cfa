import pytest
from msgspec.structs import replace

from orchestrator.router.policy.targets import Targets
from orchestrator.tools.planner.replay import Arrangement
from orchestrator.tools.planner.search import (
    PRECISION,
    Study,
    Task,
    excerpt,
    goodput,
    next_rate,
    sweep,
)
from orchestrator.tools.planner.streams import Coasting
from orchestrator.tools.workloads import Item
from tests.support.simulated import CPU, deployment, finish, fresh, poisson


def test_a_lone_request_takes_what_the_costs_say():
    world, costs = deployment("never"), CPU.costs
    client = world.submit(fresh(480), 101)
    finish(world)
    assert client.ttft == pytest.approx(costs.lone_prompt(0, 480), rel=0.01)
    decoding = client.last_token - client.sent - client.ttft
    assert decoding == pytest.approx(100 * (costs.step + costs.streams(1, 530.5)))


def test_idle_cores_are_borrowed_within_a_host():
    def ttft(ranks_per_host, prompts):
        world = deployment(profile=replace(CPU, cores=1, ranks_per_host=ranks_per_host))
        clients = [world.submit(fresh(960), 1) for _ in range(prompts)]
        finish(world)
        return max(client.ttft for client in clients)

    assert ttft(1, 1) / ttft(2, 1) == pytest.approx(CPU.costs.speedup(2), rel=0.01)
    assert ttft(1, 2) / ttft(2, 2) == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("arrangement", [("always", 1, 1), ("never", 1, 0)])
def test_coasting_changes_no_token_time(arrangement, monkeypatch):
    def play():
        world, clients = deployment(*arrangement), []
        world.judged_by = Targets(gap=0.03)
        for item in poisson(12, 1.0, outputs=(30, 90)):
            prompt, output = fresh(item.input_tokens), item.output_tokens
            world.after(item.arrival, lambda p=prompt, o=output: clients.append(world.submit(p, o)))
        world.run(until=lambda: len(clients) == 12 and not world.lifecycle.jobs)
        return [(round(c.ttft, 6), round(c.last_token, 6), c.slow_gaps) for c in clients]

    coasted = play()
    monkeypatch.setattr(Coasting, "add", lambda *_: None)
    assert coasted == play() and any(slow_gaps for *_, slow_gaps in coasted)


def test_streams_that_are_preempted_still_end():
    world = deployment("never", profile=replace(CPU, kv_cache_tokens=512))
    clients = [world.submit(fresh(40), 300) for _ in range(8)]
    finish(world)
    assert sum(client.job.record.preemptions for client in clients)
    assert {len(client.job.choices[0].tokens) for client in clients} == {300}


@pytest.mark.parametrize("limit", [0.0, 0.07, 1.0, 1.1, 40.0])
def test_the_search_closes_in_from_below(limit):
    curve = {}
    while rate := next_rate(curve, guess=1.0):
        curve[rate] = 0.9 if rate <= limit else 0.89
    assert limit / PRECISION <= goodput(curve) <= limit and len(curve) < 16


@pytest.mark.parametrize(("workers", "best"), [(2, 1), (8, 7), (64, 45), (100, 2)])
def test_the_sweep_finds_the_best_split_without_trying_all(workers, best):
    def measure(tasks):
        return [{1000 - abs(task.arrangement.prefill - best): 1.0} for task in tasks]

    names = [arrangement.name for arrangement in sweep(workers, lambda _: 1.0, measure)]
    assert names[:2] == ["auto", "colocated"] and f"{best}P{workers - best}D" in names
    assert len(names) == workers + 1 if workers <= 8 else len(names) < 20


def test_a_short_trace_repeats_without_sharing_prefixes():
    study = Study([Item(0, 600, 2, (1, 2)), Item(1, 600, 2, (1, 3))], CPU, Targets(ttft=1.0), 2)
    items = study.paced(rate=4)
    assert [item.arrival for item in items] == [n / 4 for n in range(80)]
    assert items[0].blocks[0] == items[1].blocks[0] != items[2].blocks[0]
    assert study.curve(Task(Arrangement("auto", 1, 1), 1.0)) == {}  # too slow even when idle


@pytest.mark.parametrize("rate", [1, 7, 31, 63, 180])
def test_a_replay_keeps_the_mix_of_a_trace_that_shifts(rate):
    trace = [Item(n, 10 if n < 500 else 20, 2) for n in range(1000)]
    items = Study(trace, CPU, Targets(ttft=1.0), 40).paced(rate)
    assert 2 * sum(item.input_tokens == 10 for item in items) == len(items) >= max(40, 15 * rate)


def test_an_excerpt_spans_the_trace_at_its_own_pace():
    items = excerpt([Item(n / 2, 1, n) for n in range(1000)], 100)
    assert [item.arrival for item in items] == [n / 2 for n in range(100)]
    assert (items[0].output_tokens, items[-1].output_tokens) == (0, 999)
