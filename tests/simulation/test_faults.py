import inspect
import logging
import sys
import textwrap

import pytest

from bootstrap.receiver import Receiver
from bootstrap.source import Source
from engine_core.kv_cache.page_pool import PagePool
from orchestrator.router.commands import Commands
from orchestrator.router.fleet import Fleet
from orchestrator.router.lifecycle import Lifecycle
from orchestrator.router.policy.admission import Admission
from orchestrator.router.policy.strategies import packed
from tests.simulation.faults import simulate, simulate_many
from wire_protocol.outputs import Cause
from worker_host.heartbeat import HeartbeatSender
from worker_host.rank import Rank

SEEDS = 400


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR)


def spy(monkeypatch, owner, name):
    """The results of each call."""
    method, results = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args: results.append(method(*args)) or results[-1])
    return results


def test_every_promise_holds_under_faults(monkeypatch):
    placed = spy(monkeypatch, packed, "place")
    crowded = spy(monkeypatch, Admission, "_crowds_out")
    seen = simulate_many(0, SEEDS)
    paths = [*Cause, "FetchCommit", "reused a tail", "cancelled", "lookup hit", "model hit"]
    paths += ["slid", "reserved in part"]
    assert all(seen[path] for path in paths), "the faults no longer reach every path"
    assert seen["gave up"] < seen["finished"] / 1000
    assert any(crowded) and any(each and each.prefill is not each.decode for each in placed)


def test_a_seed_replays_exactly():
    assert simulate(7) == simulate(7)


BUGS = {
    "an abort frees pages under a copy": [
        (Receiver._advance, "self.pages.hold(targets)", "pass"),
        (Receiver.on_copied, "self.pages.release(copy.targets)", "pass"),
    ],
    "an abort frees pages under a step": [
        (Rank._drop, "self._steps[-1].held += sequence.pages", "self.pages.release(sequence.pages)")
    ],
    "a step that follows a wrong guess is not moved back": [
        (Rank._end_span, "following.start, following.end =", "_ =")
    ],
    "a half-written page is announced": [
        (Source.announce, "sequence.computed //", "(sequence.computed + 15) //")
    ],
    "pulled pages are cached before the commit": [
        (
            Receiver.pull,
            "self._advance(room, now)",
            "self.pages.advance(sequence, len(sequence.tokens)); self._advance(room, now)",
        )
    ],
    "forks write to a shared page": [(PagePool._is_private, "return self", "return True or self")],
    "the KV of a wrong guess is kept": [
        (Rank._on_tokens, "sequence, len(sequence.tokens))", "sequence, len(sequence.tokens) + 1)")
    ],
    "a window lets go of a page too soon": [
        (PagePool._slide, "first_seen(group, end)", "first_seen(group, end + 1)")
    ],
    "a window keeps its pages": [(PagePool.advance, "self._slide(sequence, start, end)", "pass")],
    "a fetched window is not moved into place": [
        (Receiver._on_commit, "pages.arrive", "pages.advance")
    ],
    "a prefix is reused without its window": [
        (PagePool.lookup, "depth = groups.with_whole_windows", "_ = groups.with_whole_windows")
    ],
    "the first token is delivered twice": [
        (Lifecycle._on_token, "report.position == len(choice.tokens)", "True")
    ],
    "a lost abort is never repeated": [
        (Lifecycle._reconcile, "self._send(rank.address, Abort(rid))", "pass")
    ],
    "a lost command counts as obeyed": [
        (Commands.on_heartbeat, "call.id in rank.beat.acks", "True")
    ],
    "a repeated command is obeyed again": [
        (HeartbeatSender.acknowledge, "return is_new", "return True")
    ],
    "a rank that returns is not asked for its cache": [
        (Fleet.set_dead, "rank.died, rank.cache_serial = now, 0", "rank.died = now")
    ],
    "a gap in the cache events goes unnoticed": [
        (Fleet.hear_output, "!= rank.cache_serial + 1", "<= rank.cache_serial")
    ],
}
# Few seeds show these, so the search starts at one that did. A stale entry only makes it longer.
FIRST_SEEDS = {"a lost abort is never repeated": 377}


def plant(monkeypatch, method, right, wrong):
    source = textwrap.dedent(inspect.getsource(method))
    assert right in source
    module, defined = sys.modules[method.__module__], {}
    exec(source.replace(right, wrong), vars(module), defined)
    owner = getattr(module, method.__qualname__.split(".")[0])
    monkeypatch.setattr(owner, method.__name__, defined[method.__name__])


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    for edit in BUGS[bug]:
        plant(monkeypatch, *edit)
    with pytest.raises((AssertionError, LookupError, ValueError)):  # it may run off its pages first
        simulate_many(FIRST_SEEDS.get(bug, 0), SEEDS)
