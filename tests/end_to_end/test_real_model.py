"""Real clients against `twinpool serve` with the real model and its default options."""

import json
import re
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import jsonschema
import openai
import psutil
import pytest

from engine_core.loading.model_files import fetch_model
from tests.support import oracle
from tests.support.server import serve, wait_until
from tests.support.tiny_models import REAL_MODEL

TOLERANCE = 0.03
STORY = (
    "The lighthouse keeper wrote down the wind, the tide and every passing ship, and in the "
    "spring of 1874 the entries stop for nine days. Nobody in the village could say why, but"
)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lima"]}, "warm": {"type": "boolean"}},
    "required": ["city", "warm"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("weather", "map")
]
MANUAL = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
EXAMPLES = re.findall(r"^```(python|sh)\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def server():
    with serve(REAL_MODEL) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def chat(client, messages=QUESTION, **options):
    return client.chat.completions.create(
        model=REAL_MODEL, messages=messages, temperature=0, **options
    )


def test_a_chat_is_prefilled_by_one_actor_and_decoded_by_another(server, client):
    *chunks, last = chat(client, stream=True, max_tokens=12, stream_options={"include_usage": True})
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "Paris" in "".join(pieces) and len(pieces) > 3

    route, workers = chunks[-1].choices[0].route, {w["id"]: w for w in server.workers()}
    prefill, decode = workers[route["prefill_worker"]], workers[route["decode_worker"]]
    assert (prefill["role"], decode["role"]) == ("prefill", "decode")
    assert route["transferred_tokens"] == last.usage.prompt_tokens
    assert len({prefill["pid"], decode["pid"], server.process.pid}) == 3
    for worker in (prefill, decode):
        assert psutil.Process(worker["pid"]).cmdline()[0].startswith("ray::")


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [
        ("required", {"weather", "map"}),
        ({"type": "function", "function": {"name": "map"}}, {"map"}),
    ],
)
def test_a_forced_tool_call_streams_and_its_result_goes_back(client, tool_choice, names):
    options = {"tools": TOOLS, "tool_choice": tool_choice, "parallel_tool_calls": False}
    with client.chat.completions.stream(
        model=REAL_MODEL, messages=QUESTION, temperature=0, **options
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and call.function.name in names
    jsonschema.validate(json.loads(call.function.arguments), CITY)

    result = {"role": "tool", "tool_call_id": call.id, "content": "21 degrees"}
    called = {"role": "assistant", "tool_calls": [call.model_dump(include={"id", "type"})]}
    called["tool_calls"][0]["function"] = call.function.model_dump(include={"name", "arguments"})
    answer = chat(client, [*QUESTION, called, result], tools=TOOLS, max_tokens=2)
    assert answer.usage.prompt_tokens_details.cached_tokens > 100


@pytest.mark.parametrize("tools", [openai.omit, TOOLS])
def test_a_response_format_holds_even_when_whitespace_is_favoured(server, client, tools):
    (space,) = server.post("/tokenize", {"prompt": " " * 16})["tokens"]
    format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    options = {"response_format": format, "logit_bias": {space: 100}, "max_tokens": 80}
    (choice,) = chat(client, tools=tools, **options).choices
    calls = choice.message.tool_calls
    text = calls[0].function.arguments if calls else choice.message.content
    jsonschema.validate(json.loads(text), CITY)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions
@pytest.mark.parametrize("stream", [False, True])
def test_echoed_logprobs_equal_those_of_transformers(server, client, stream):
    """The second run finds the prompt cached, and must score it all the same."""
    options = {"echo": True, "logprobs": 2, "max_tokens": 4, "temperature": 0, "stream": stream}
    answer = client.completions.create(
        model=REAL_MODEL, prompt=STORY, extra_body={"return_token_ids": True}, **options
    )
    parts = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    ids = parts[0].prompt_token_ids + [id for part in parts for id in part.token_ids]
    first, *logprobs = [logprob for part in parts for logprob in part.logprobs.token_logprobs]
    _, *tops = [top for part in parts for top in part.logprobs.top_logprobs]

    rows = oracle.logprobs(fetch_model(REAL_MODEL), ids)[:-1]
    assert first is None and "".join(part.text for part in parts).startswith(STORY)
    assert logprobs == pytest.approx(rows[range(len(rows)), ids[1:]].tolist(), abs=TOLERANCE)
    best = [max(top.values()) for top in tops]
    assert best == pytest.approx(rows.max(-1).values.tolist(), abs=TOLERANCE)


def test_scoring_from_the_middle_of_a_cached_prompt(server):
    ids = server.post("/tokenize", {"prompt": STORY})["tokens"]
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
    server.post("/generate", body)
    meta = server.post("/generate", body | {"logprob_start_len": 20})["meta_info"]
    logprobs, scored, _ = zip(*meta["input_token_logprobs"], strict=True)
    rows = oracle.logprobs(fetch_model(REAL_MODEL), ids)[20:-1]
    assert (meta["cached_tokens"], list(scored), logprobs[0]) == (16, ids[20:], None)
    assert logprobs[1:] == pytest.approx(rows[range(len(rows)), ids[21:]].tolist(), abs=TOLERANCE)


def test_a_disconnect_frees_both_legs(server, client):
    endless = {"max_tokens": 4000, "stream": True, "extra_body": {"ignore_eos": True}}
    with chat(client, **endless) as decoding:
        for _ in range(3):
            next(decoding)
    server.wait_idle()

    body = {"text": STORY * 80, "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True}}
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as prefilling:
        prefilling.request("POST", "/generate", json.dumps(body))
        wait_until(lambda: any(worker["pages"]["held"] for worker in server.workers()))
    server.wait_idle()
    assert server.get("/rooms") == {"rooms": []}


@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_example_in_the_manual_runs(server, language, code, capsys):
    assert "http://127.0.0.1:8000" in code
    code = code.replace("http://127.0.0.1:8000", server.url)
    if language == "python":
        exec(code, {})
        assert capsys.readouterr().out.strip()
    else:
        strict = 'set -e; curl() { command curl --fail-with-body --noproxy "*" "$@"; }\n'
        ran = subprocess.run(["bash", "-c", strict + code], capture_output=True, text=True)
        assert ran.returncode == 0 and ran.stdout, ran.stdout + ran.stderr
