"""What one key can see of another's, and who may call a route."""

import pytest
from aiohttp import web
from daisi.exceptions import DaisiError

from orchestrator.api import http_app as app
from orchestrator.api.core.sessions import Sessions
from orchestrator.router import router
from tests.support.live import live_endpoint
from tests.support.rpc import Chat, daisi_client, scripted_grpc
from tests.support.scripted_pools import eventually, http_endpoint
from tests.support.tiny_models import make_tiny_model
from wire_protocol.config import limits

A, B, ROOT = ({"Authorization": f"Bearer {key}"} for key in ("a", "b", "root"))


@pytest.fixture
def keyed(endpoint):
    with http_endpoint(endpoint.service, ("a", "b"), "root") as keyed:
        yield keyed


def test_the_prefix_cache_and_open_requests_are_each_tenants_own(tmp_path, monkeypatch):
    body = {"input_ids": list(range(5, 60)), "sampling_params": {"max_new_tokens": 2}}
    with live_endpoint(make_tiny_model("llama", tmp_path), keys=("a", "b")) as endpoint:
        answers = [endpoint.call("/generate", body, key).json for key in (A, A, B, B)]
        cached = [answer["meta_info"]["cached_tokens"] > 0 for answer in answers]
        assert cached == [False, True, False, True]

        monkeypatch.setattr(router, "MAX_OPEN_REQUESTS", 2)
        two = body | {"input_ids": [[5], [6]]}
        with monkeypatch.context() as paused:
            paused.setattr(endpoint.pools.lifecycle.admission, "admits", lambda *_: False)
            paused.setattr(endpoint.pools.lifecycle.admission, "releases", lambda *_: False)
            waiting = endpoint.send("/generate", two, A)
            eventually(lambda: len(endpoint.pools.monitor.open_records) == 2)
            assert endpoint.call("/generate", body, A).status == 429
            admitted = endpoint.send("/generate", body, B)
            eventually(lambda: len(endpoint.pools.monitor.open_records) == 3)
            waiting.close()
        assert admitted.getresponse().status == 200
        admitted.close()


def test_only_its_own_key_or_the_admin_key_aborts_a_request(keyed):
    for key in (A, ROOT):
        keyed.pools.reset()
        keyed.say("Hello there", pause_after=1)
        running = keyed.send("/generate", {"text": "Hi", "rid": "r"}, A)
        eventually(lambda: keyed.pools.handles)
        for body in ({"rid": "r"}, {"abort_all": True}):
            assert keyed.call("/abort_request", body, B).json == {"aborted": 0}
        assert keyed.call("/abort_request", {"rid": "r"}, key).json == {"aborted": 1}
        running.close()


def test_a_session_is_unknown_to_another_key_which_keeps_its_share(keyed, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SESSIONS", 2)
    monkeypatch.setattr(keyed.service, "sessions", Sessions())
    named = {"session_id": "s"}
    opened = [keyed.call("/open_session", body, A).status for body in (named, {}, {})]
    assert opened == [200, 200, 429]
    keyed.call("/generate", {"text": "PIN", "rid": "r", "session_params": {"id": "s"}}, A)
    assert keyed.call("/close_session", named, B).json == {"closed": False}
    assert keyed.call("/open_session", named, B).status == 200
    later = {"text": "?", "session_params": {"id": "s", "rid": "r"}}
    assert [keyed.call("/generate", later, key).status for key in (B, ROOT, A)] == [400, 400, 200]


def test_a_daisi_conversation_is_unknown_to_another_key(endpoint):
    with (
        scripted_grpc(endpoint.service, api_key=("a", "b")) as port,
        daisi_client(port, "a") as a,
        daisi_client(port, "b") as b,
    ):
        own, other = Chat(a), Chat(b)
        own.say()
        other.say()
        first, second = (handle.request.tenant for handle in endpoint.pools.handles)
        assert "" != first != second
        other.ids = own.ids
        with pytest.raises(DaisiError, match="SessionId is unknown"):
            other.stats()


def test_a_route_that_names_no_audience_needs_the_admin_key(endpoint, monkeypatch):
    async def new(_):
        return web.Response()

    def with_new_route(*args, original=app.service_app):
        built = original(*args)
        built.router.add_get("/new", new)
        return built

    monkeypatch.setattr(app, "service_app", with_new_route)
    with http_endpoint(endpoint.service, "a", "root") as keyed:
        assert [keyed.call("/new", None, key).status for key in ({}, A, ROOT)] == [401, 401, 200]
        assert [keyed.call("/none", None, key).status for key in ({}, A)] == [401, 404]


@pytest.mark.parametrize("key", [None, "a"])
def test_only_an_allowed_origin_gets_cors_headers(endpoint, key):
    page, header = {"Origin": "https://app.example"}, "Access-Control-Allow-Origin"
    with http_endpoint(endpoint.service, key, origins=(page["Origin"],)) as served:
        connection = served.send("/health")
        connection.getresponse().read()
        asked = page | {"Access-Control-Request-Headers": "authorization"}
        connection.request("OPTIONS", "/v1/completions", headers=asked)
        preflight = connection.getresponse()
        connection.close()
        assert preflight.status == 204
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
        for body, status in (({"prompt": "a", "stream": True}, 200), ({}, 400)):
            answer = served.call("/v1/completions", body, page | A)
            assert (answer.status, answer.headers[header]) == (status, page["Origin"])
        assert served.call("/flush_cache", {}, page | A).status == 403
        stranger = served.call("/v1/models", None, {"Origin": "https://site.example"})
        assert stranger.status in (401, 403) and header not in stranger.headers


def test_a_replys_logprobs_are_bounded_over_all_its_choices(endpoint, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OUTPUT_LOGPROBS", 20)
    endpoint.say([5, 6, 7])
    body = {"prompt": "a", "logprobs": 2, "max_tokens": 3}
    assert endpoint.call("/v1/completions", body | {"n": 3}).status == 200
    many = body | {"prompt": ["a", "b"], "n": 2}
    refused = endpoint.call("/v1/completions", many)
    assert refused.status == 400 and "limit of 20 top" in refused.json["error"]["message"]
    assert "error" not in endpoint.call("/v1/completions", many | {"stream": True}).events[-1]
    monkeypatch.setattr(limits, "MAX_STREAMED_LOGPROBS", 20)
    assert "error" in endpoint.call("/v1/completions", many | {"stream": True}).events[-1]
