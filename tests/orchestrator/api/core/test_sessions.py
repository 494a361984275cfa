"""Sessions over scripted pools, which show the prompt that each turn comes to."""

import random

import pytest

from orchestrator.api.core.sessions import Sessions
from tests.support.scripted_pools import EOS, Answer, eventually, ids_of
from wire_protocol.config import limits


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(endpoint, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SESSIONS", 3)
    clock = Clock()
    monkeypatch.setattr(endpoint.service, "sessions", Sessions(clock))
    endpoint.say([50, 51])
    assert endpoint.call("/open_session", {"session_id": "s", "capacity_of_str_len": 9}).json == "s"
    return clock


pytestmark = pytest.mark.usefixtures("clock")


def turn(name, ids, **session):
    return {"rid": name, "input_ids": ids, "session_params": {"id": "s"} | session}


def prompt_of(endpoint, body):
    answer = endpoint.call("/generate", body)
    assert answer.status == 200, answer.body
    return endpoint.pools.last.input_ids


def refusal_of(endpoint, body, path="/generate"):
    answer = endpoint.call(path, body)
    return answer.status, answer.json["error"]["param"]


def test_any_tree_of_turns_matches_a_plain_model(endpoint):
    rng, histories, parents = random.Random(0), {None: []}, {}

    def descends(rid, ancestor):
        return rid is not None and (parents[rid] == ancestor or descends(parents[rid], ancestor))

    for number in range(300):
        rid, parent = str(number), rng.choice(list(histories))
        history, new = histories[parent], rng.choices(range(100, 200), k=rng.randint(1, 3))
        offset = rng.choice([None, rng.randint(-len(history), len(history))])
        replace = rng.random() < 0.15
        expected = history[: offset or None] + new
        body = turn(rid, new, rid=parent, offset=offset, replace=replace)
        assert prompt_of(endpoint, body) == expected
        for gone in [old for old in histories if replace and descends(old, parent)]:
            del histories[gone]
            assert refusal_of(endpoint, turn("x", [1], rid=gone)) == (400, "session_params.rid")
        histories[rid], parents[rid] = [*expected, 50, 51, EOS], parent


def test_text_or_nothing_may_continue_a_turn(endpoint):
    history = [*prompt_of(endpoint, turn("a", [7])), 50, 51, EOS]
    assert prompt_of(endpoint, turn("b", None, rid="a") | {"text": "Hi"}) == history + ids_of("Hi")
    assert prompt_of(endpoint, turn("c", None, rid="a") | {"text": ""}) == history


def test_only_replace_may_follow_a_running_turn_and_it_aborts_it(endpoint):
    endpoint.say([50, 51], pause_after=1)
    connection = endpoint.send("/generate", turn("a", [7]) | {"stream": True})
    response = connection.getresponse()
    endpoint.say([60])
    assert refusal_of(endpoint, turn("b", [8], rid="a")) == (400, "session_params.rid")
    assert prompt_of(endpoint, turn("b", [8], rid="a", replace=True)) == [7, 50, 8]
    last = Answer(200, None, response.read()).events[-1]
    connection.close()
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    assert prompt_of(endpoint, turn("c", [9], rid="b")) == [7, 50, 8, 60, EOS, 9]


def test_a_turn_that_never_ran_changes_nothing(endpoint):
    prompt_of(endpoint, turn("a", [7]))
    endpoint.pools.capacity = 0
    assert endpoint.call("/generate", turn("b", [8], replace=True)).status == 429
    endpoint.pools.capacity = None
    endpoint.say([50], pause_after=0)
    connection = endpoint.send("/generate", turn("b", [8], rid="a"))
    eventually(lambda: len(endpoint.pools.handles) == 2)
    connection.close()
    eventually(lambda: endpoint.pools.handles[1].cancelled)
    endpoint.say([50])
    assert prompt_of(endpoint, turn("b", [8], rid="a")) == [7, 50, 51, EOS, 8]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (turn("b", [8], id="other"), "session_params.id"),
        (turn("b", [8], id=None, rid="a"), "session_params.id"),
        (turn("b", [8], rid="a", offset=5), "session_params.offset"),
        (turn("a", [8]), "rid"),
        (turn("b", [8]) | {"sampling_params": {"n": 2}}, "sampling_params.n"),
        (turn("b", None) | {"input_embeds": [[0.0] * 576]}, "session_params"),
        (turn("b", [8] * 8188, rid="a"), "input_ids"),
    ],
)
def test_refusals(endpoint, body, field):
    prompt_of(endpoint, turn("a", [7]))
    assert refusal_of(endpoint, body) == (400, field)
    assert not any(handle.running for handle in endpoint.pools.handles)


def test_sessions_close_and_expire_unless_used(endpoint, clock):
    assert refusal_of(endpoint, {"session_id": "s"}, "/open_session") == (400, "session_id")
    idle = endpoint.call("/open_session", {}).json
    for rid in "ab":
        clock.now += limits.SESSION_IDLE_SECONDS * 0.6
        prompt_of(endpoint, turn(rid, [7]))
    assert endpoint.call("/close_session", {"session_id": idle}).json == {"closed": False}
    assert endpoint.call("/close_session", {"session_id": "s"}).json == {"closed": True}
    assert refusal_of(endpoint, turn("c", [7])) == (400, "session_params.id")


def test_sessions_are_bounded(endpoint, monkeypatch):
    assert [endpoint.call("/open_session", {}).status for _ in range(3)] == [200, 200, 429]
    monkeypatch.setattr(limits, "MAX_SESSION_TOKENS", 2000)
    monkeypatch.setattr(limits, "MAX_SESSION_TURNS", 2)
    prompt_of(endpoint, turn("a", [7] * 1000))
    full = endpoint.call("/generate", turn("b", [7] * 1000))
    assert (full.status, full.headers["Retry-After"]) == (429, "1")
    prompt_of(endpoint, turn("b", [7], rid="a"))
    assert refusal_of(endpoint, turn("c", [7])) == (400, "session_params.id")
    assert prompt_of(endpoint, turn("c", [8] * 1500, replace=True)) == [8] * 1500
