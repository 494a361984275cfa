"""Tenants and batches under overload, on the simulated clock."""

import pytest
from msgspec.structs import replace

from tests.support.simulated import deployment, fresh, poisson


def shared(tenant_count=2, **options):
    world = deployment(**options)
    world.lifecycle.tenant_count = tenant_count
    return world


def send(world, prompt=100, output=30, **fields):
    """Submits as `Service` would, with the fields that it sets."""
    submit = world.lifecycle.submit
    world.lifecycle.submit = lambda request, *rest: submit(replace(request, **fields), *rest)
    try:
        return world.submit(fresh(prompt), output)
    finally:
        del world.lifecycle.submit


def started(clients):
    return sum(client.job.record.dispatched is not None for client in clients)


def run_for(world, seconds):
    end = world.now + seconds
    world.run(until=lambda: world.now > end)


@pytest.mark.parametrize(
    ("flood", "newcomer"),
    [
        ({"batch": 1}, {}),
        ({"tenant": "a"}, {"tenant": "b"}),
        ({"tenant": "a", "priority": -9}, {"tenant": "b", "priority": 9}),
    ],
)
@pytest.mark.parametrize(("prompt", "output"), [(8, 200), (400, 8)])
def test_a_flood_does_not_keep_another_client_waiting(flood, newcomer, prompt, output):
    world = shared()
    clients = [send(world, prompt, output, **flood) for _ in range(200)]
    run_for(world, 3)
    before, client = started(clients), send(world, prompt, output, **newcomer)
    world.run(until=lambda: started([client]))
    assert started(clients) - before <= 2 and before < 100


def test_tenants_share_by_work_and_not_by_count():
    world = shared()
    small = [send(world, 100, 8, tenant="a") for _ in range(200)]
    large = [send(world, 400, 8, tenant="b") for _ in range(200)]
    run_for(world, 20)
    assert 2.5 < started(small) / started(large) < 5


def test_a_large_request_does_not_give_way_to_another_tenants_small_ones():
    world, large = shared(), []
    for item in poisson(400, 12.0):
        world.after(item.arrival, lambda: send(world, 100, 8, tenant="a"))
    world.after(5, lambda: large.append(send(world, 900, 8, tenant="b")))
    world.run(until=lambda: large and large[0].job.choices[0].tokens)
    assert world.now < 20


def test_lone_requests_do_not_starve_a_batch():
    world = shared(1)
    batch = [send(world, 200, 8, batch=1) for _ in range(100)]
    for item in poisson(40, 2.0):
        world.after(item.arrival, lambda: send(world, 200, 8))
    run_for(world, 2)
    before = started(batch)
    run_for(world, 18)
    assert started(batch) > before + 5


def test_priority_orders_a_tenants_own_requests_and_the_ranks_get_no_claims():
    world = shared()
    clients = [send(world, 400, tenant="a") for _ in range(30)]
    urgent = send(world, 400, tenant="a", priority=-1, created_time=1.0, received_time=2.0)
    before = started(clients)
    world.run(until=lambda: started([urgent]))
    sent = urgent.job.choices[0].attempt.request
    assert (started(clients), sent.priority, sent.created_time) == (before, 0, 2.0)
