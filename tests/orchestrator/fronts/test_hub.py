"""A hub in this process, where its patience can be cut short, with real fronts."""

import socket

import psutil
import pytest

from orchestrator.api.http.listener import listen
from orchestrator.backends.twinpool.channel import MailboxChannel
from orchestrator.fronts import hub
from orchestrator.router.policy.targets import Targets
from orchestrator.router.router import Router
from tests.support.loops import background_loop, blocking, run_threadsafe
from tests.support.scripted_pools import eventually, model_folder, scripted_service
from wire_protocol.config.settings import RouterOptions


@pytest.fixture
def fronts(monkeypatch):
    """Their address, and the state of each."""
    for name, seconds in (("PING_SECONDS", 0.02), ("SLOW_SECONDS", 0.1), ("EXIT_SECONDS", 0.1)):
        monkeypatch.setattr(hub, name, seconds)
    settings = RouterOptions(port=0, routers=2)
    listener, sizes = listen(settings), {"context_length": 16, "expected_ranks": 2}
    router = Router(
        MailboxChannel("127.0.0.1", b"s"), disaggregate="auto", targets=Targets(), **sizes
    )
    service = scripted_service()

    async def make_hub():
        return hub.Hub(router, service, model_folder(), listener, settings)

    with listener.sock, background_loop() as loop:
        ours = run_threadsafe(loop, make_hub())
        with blocking(ours.open(), loop):
            run_threadsafe(loop, ours.until_up())
            states = router.monitor.metrics.fronts.states
            yield listener.sock.getsockname(), states
            pids = [state.pid for state in states if state.pid]
    assert not any(map(psutil.pid_exists, pids))  # not even a frozen one


def is_served(address):
    with socket.create_connection(address) as client:
        client.settimeout(0.3)
        client.sendall(b"GET /health HTTP/1.0\r\nHost: localhost\r\n\r\n")
        try:
            return client.recv(100).startswith(b"HTTP/1.0 200")
        except TimeoutError:
            return False


def test_a_frozen_front_gets_no_new_connections_and_is_replaced(fronts, monkeypatch):
    address, states = fronts
    first, second = (psutil.Process(state.pid) for state in states)
    first.suspend()
    eventually(lambda: all(is_served(address) for _ in range(4)))
    second.suspend()
    first.resume()
    eventually(lambda: all(is_served(address) for _ in range(4)))
    assert [state.restarts for state in states] == [0, 0]

    with monkeypatch.context() as patch:
        patch.setattr(hub, "HUNG_SECONDS", 0)  # the second is not pinged again until it answers
        eventually(lambda: not first.is_running())
    eventually(lambda: states[0].restarts and is_served(address))
