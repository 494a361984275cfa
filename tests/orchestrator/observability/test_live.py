"""Metrics and request ids, with real ranks behind the HTTP app."""

import re
import time

import pytest

from bootstrap.transports.links import Links
from engine_core.config.model import ModelConfig
from engine_core.runner.model_runner import Runner
from tests.support.live import live_endpoint
from tests.support.observed import samples
from tests.support.scripted_pools import eventually
from wire_protocol.ranks import Link

PROMPT = "a private prompt that is long enough to fill a few pages of the cache"
ASK = {"prompt": PROMPT, "max_tokens": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def endpoint(model):
    with live_endpoint(model) as endpoint:
        yield endpoint


@pytest.fixture
def rise(endpoint):
    """How far a series has risen since the test began."""
    before = samples(endpoint.call("/metrics").body)

    def rise(name, *labels):
        key = (f"twinpool_{name}", *labels)
        return samples(endpoint.call("/metrics").body).get(key, 0) - before.get(key, 0)

    return rise


def test_metrics_agree_with_what_clients_were_told(endpoint, rise, model):
    answers = [endpoint.post("/v1/completions", ASK | {"n": n}) for n in (1, 2)]
    usages = [answer["usage"] for answer in answers]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    moved = sum(answer["choices"][0]["route"]["transferred_tokens"] for answer in answers)
    transport = answers[0]["choices"][0]["route"]["transport"]

    assert rise("requests_total", "completed") == rise("ttft_seconds_count") == 2
    assert rise("prompt_tokens_total") == sum(usage["prompt_tokens"] for usage in usages)
    assert rise("cached_prompt_tokens_total") == cached > 0
    assert (rise("output_tokens_total"), rise("token_gap_seconds_count")) == (15, 12)
    assert rise("handoff_seconds_count") == 2
    token_bytes = ModelConfig.load(model).kv_bytes_per_token
    assert rise("handoff_bytes_total", transport) == token_bytes * moved > 0
    assert sum(rise("target_results_total", result, "ttft") for result in ("met", "missed")) == 2
    latest = endpoint.call("/overview").json["requests"][0]
    assert latest["id"] == answers[1]["id"]
    assert [p["name"] for p in latest["phases"]] == ["queue", "prefill", "transfer", "decode"]


def test_nothing_that_a_client_chose_becomes_a_label(endpoint, rise):
    endpoint.post("/v1/completions", ASK | {"request_id": "private-id"})
    endpoint.call("/private-path")
    endpoint.call("/workers/private-name/resume", {})
    assert rise("http_responses_total", "other", "404") == 1
    assert rise("http_responses_total", "/workers/{id}/resume", "404") == 1
    assert b"private" not in endpoint.call("/metrics").body
    assert b"private prompt" not in endpoint.call("/overview").body


def test_created_time_moves_no_metric(endpoint, rise):
    sampling = {"max_new_tokens": 1}
    body = {"text": "hi", "sampling_params": sampling, "created_time": time.time() - 200}
    assert endpoint.post("/generate", body)["meta_info"]["e2e_latency"] > 199
    assert rise("ttft_seconds_count") == 1 and rise("ttft_seconds_sum") < 199


def test_a_stop_string_completes_and_a_client_that_leaves_cancels(endpoint, rise, monkeypatch):
    greedy = ASK | {
        "temperature": 0,
        "logit_bias": {str(endpoint.service.config.vocab_size // 4): 100},
    }
    text = endpoint.post("/v1/completions", greedy)["choices"][0]["text"]
    stopped = endpoint.post("/v1/completions", greedy | {"stop": text[0]})
    assert stopped["choices"][0]["finish_reason"] == "stop"
    run = Runner.run  # slowed, so that the stream cannot end first
    monkeypatch.setattr(Runner, "run", lambda *step: time.sleep(0.02) or run(*step))
    connection = endpoint.send("/v1/completions", ASK | {"max_tokens": 1900, "stream": True})
    connection.getresponse().close()
    connection.close()
    eventually(lambda: rise("requests_total", "cancelled") == 1)
    assert (rise("requests_total", "completed"), rise("open_requests")) == (2, 0)


def test_a_refusal_counts_once(endpoint, rise, monkeypatch):
    monkeypatch.setattr("orchestrator.router.router.MAX_OPEN_REQUESTS", 0)
    answer = endpoint.call("/v1/completions", ASK, {"X-Request-Id": "refused-1"})
    assert (answer.status, answer.headers["X-Request-Id"]) == (429, "refused-1")
    assert rise("requests_total", "refused") == 1
    latest = endpoint.call("/overview").json["requests"][0]
    assert (latest["id"], latest["outcome"]) == ("refused-1", "refused")


@pytest.mark.parametrize("offered", [None, "", "two words", "x" * 129, "<b>", "caf\xe9"])
def test_an_id_that_is_unsafe_to_log_is_replaced(endpoint, offered):
    headers = {} if offered is None else {"X-Request-Id": offered}
    answer = endpoint.call("/v1/completions", ASK | {"stream": True}, headers)
    assert re.fullmatch("[0-9a-f]{24}", answer.headers["X-Request-Id"])
    assert answer.events[0]["id"] == "cmpl-" + answer.headers["X-Request-Id"]


def test_a_batch_and_a_repeated_id_do_not_collide(endpoint):
    body = {"text": ["a", "b"], "sampling_params": {"max_new_tokens": 20, "ignore_eos": True}}
    for connection in [
        endpoint.send("/generate", body, {"X-Request-Id": "same"}) for _ in range(2)
    ]:
        answer = connection.getresponse().read()
        connection.close()
        assert re.findall(rb'"id":"([^"]*)"', answer) == [b"same", b"same-1"]
        assert answer.count(b'"completion_tokens":20') == 2


def test_one_id_finds_a_failure_in_the_router_and_the_worker(endpoint, rise, caplog, monkeypatch):
    monkeypatch.setattr(Runner, "run", lambda *_: 1 / 0)
    answer = endpoint.call("/v1/completions", ASK | {"request_id": "mine"})
    assert (answer.status, rise("requests_total", "failed")) == (500, 1)
    for name in ("mine", answer.headers["X-Request-Id"]):
        assert loggers_of(caplog, name) == {"engine_core", "orchestrator"}


def test_one_id_finds_a_recovery_in_the_router_and_the_worker(endpoint, rise, caplog, monkeypatch):
    monkeypatch.setattr(Links, "copy", lambda *_: Link(None, "the cable is cut"))
    answer = endpoint.call(
        "/v1/completions", ASK | {"cache_salt": "new"}, {"X-Request-Id": "trace-7"}
    )
    assert answer.json["id"] == "cmpl-trace-7"
    assert rise("recoveries_total") == answer.json["choices"][0]["route"]["attempts"] - 1 > 0
    assert loggers_of(caplog, "cmpl-trace-7") == {"decode_worker", "orchestrator"}
    assert "private" not in caplog.text


def loggers_of(caplog, text):
    return {line.name.partition(".")[0] for line in caplog.records if text in line.getMessage()}
